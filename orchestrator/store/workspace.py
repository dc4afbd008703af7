"""Gives a worker the folders that a trial writes to, and gets their files into the store."""

import concurrent.futures
import contextlib
import functools
import json
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from orchestrator.core.permissions import follow_umask
from orchestrator.core.values import digest
from orchestrator.store import mirror
from orchestrator.store.backends.disk import disk_errors, files_under
from orchestrator.store.migrations import format1_checkpoints
from orchestrator.store.sweeps import OUTPUT_SNAPSHOT, SweepStore

SPARE_DISK_BYTES = 2**30  # queued uploads leave this much free, beside room for the next checkpoint
POLL_INTERVAL = 0.1


class Workspace:
    """A worker's side of the store, for one attempt at one trial or at one of its evaluations.

    With a store in a folder it works in place. With S3 it works in a scratch folder that the ranks of a node share,
    and uploads on a thread unless `background` is false.

    Attributes:
        remote: Whether the store is on S3.
        root: The folder of the trial or the evaluation in the store, or the scratch folder.
        is_transferring: Whether files are on their way to or from S3.
        on_outputs: A hook that is given `outputs` when that is first asked for.
    """

    def __init__(
        self, store: SweepStore, trial: str, attempt_id: str, background: bool = True, evaluation: str | None = None
    ) -> None:
        self.store = store
        self.files = store.files
        self.trial = trial
        self._folder = store.attempt_folder(trial, evaluation)
        self._is_evaluation = evaluation is not None
        folder_in_store = self.files.local(self._folder)
        self.remote = folder_in_store is None
        self._scratch_prefix = f"sweep-{trial}-{digest([store.address, evaluation] if evaluation else store.address)}"
        self._scratch = Path(tempfile.gettempdir(), f"{self._scratch_prefix}-{attempt_id}")
        self.root = folder_in_store or self._scratch
        self.is_transferring = False
        self.on_outputs: Callable[[Path], object] = lambda folder: None
        self._upload_thread = concurrent.futures.ThreadPoolExecutor(1) if self.remote and background else None
        self._pending_uploads: deque[concurrent.futures.Future[None]] = deque()
        self._mirror = mirror.Mirror(self.files, self.root, self._folder)
        self._is_mirroring = False
        self._is_first_attempt = False
        self._has_artifacts = False

    def begin(self, start: int, mirrors: bool) -> None:
        """Begin the trial's attempt number `start`, counted from 1.

        `mirrors` is true for one rank on each node. With a store on S3, that rank removes the scratch folders of
        earlier attempts, and starts a thread that uploads the logs and outputs at intervals.
        """
        self._is_first_attempt = start == 1 or self._is_evaluation  # an evaluation takes over nothing
        self._is_mirroring = mirrors and self.remote
        may_find_scratch = self._is_evaluation or (self.remote and start > 1)
        if mirrors and may_find_scratch:  # killed workers may have left their scratch folders
            for scratch in self._scratch.parent.glob(f"{self._scratch_prefix}-*"):
                if scratch != self._scratch:
                    _remove_scratch_folder(scratch)
        if self._is_mirroring:
            self._mirror.start()

    def clear_evaluation(self) -> None:
        """Delete all that earlier attempts at this evaluation have left in the store."""
        assert self._is_evaluation
        self._transfer(lambda: self.files.delete(self._folder))

    def copy_of_weights(self, trial: str, name: str) -> Path:
        """Return a new copy of a checkpoint, as an export lays it out. It lies outside the store, until `close`."""
        copy = self._scratch / "weights"
        with disk_errors(self._scratch):
            self._scratch.mkdir(0o700, exist_ok=True)
        self._transfer(lambda: self.files.download(self.store.checkpoint(trial, name), copy))
        remove_private_files(copy)
        return copy

    @functools.cached_property
    def outputs(self) -> Path:
        """The folder for the trial's own files, with all that its earlier attempts left there."""
        if self.remote:
            with FileLock(self._make_folder("") / ".outputs.lock"), disk_errors(self.root):
                if not (self.root / mirror.FETCHED_FILE).exists():
                    self._fetch_outputs()
        folder = self._make_folder("outputs")
        self.on_outputs(folder)
        return folder

    @property
    def were_outputs_asked_for(self) -> bool:
        """Whether this attempt has used `outputs`. Asking that property would create the folder."""
        return "outputs" in vars(self)

    def log_file(self, name: str, start: int) -> Path:
        """Return the local path of a log. S3 cannot append, so there the attempt's number `start` is in the name."""
        file_name = f"{name}.{start}.log" if self.remote else f"{name}.log"
        return self._make_folder("logs") / file_name

    def checkpoint(self, trial: str, name: str) -> Path:
        """Return a local folder with the checkpoint that this attempt starts from, which may be another trial's.

        On S3, the first rank of a node to ask downloads it. An attempt has room for only one such download.
        """
        stored_folder = self.store.checkpoint(trial, name)
        local_folder = self.files.local(stored_folder)
        if local_folder:
            return local_folder
        copy = self.root / "resume"
        with FileLock(self._make_folder("") / ".resume.lock"):
            if not copy.exists():
                draft = self.root / ".resume"
                self._transfer(lambda: self.files.download(stored_folder, draft))
                draft.rename(copy)
        return copy

    def staging(self, name: str, rank: int) -> Path:
        """Return a folder in which one rank writes its files of a checkpoint, for `publish`."""
        return self._make_folder(f"checkpoints/.{name}.rank-{rank}")

    def publish(self, name: str, staged: Path, skip: set[str], done: Callable[[], object]) -> None:
        """Move the staged files, less those named in `skip`, into a checkpoint. Call `done` once they are stored.

        `staged` comes from `staging`, and is removed afterwards. With an upload thread this returns before the upload,
        and `done` is called on that thread.
        """
        folder = f"{self._folder}/checkpoints/{name}"
        staged_files = files_under(staged)

        def upload() -> None:
            if not self.remote:  # a checkpoint without files needs its folder too
                self._make_folder(f"checkpoints/{name}")
            sources = {f"{folder}/{inner}": path for inner, path in staged_files.items() if inner not in skip}
            self.files.upload(sources, move=True)
            shutil.rmtree(staged, ignore_errors=True)
            if self._is_mirroring:  # so that a resume finds the outputs at least as new as the checkpoint
                self._mirror.update(logs=False)
            done()

        self._schedule_upload(upload, _total_size(staged_files.values()), waits_for_earlier=True)

    def add_artifact(self, path: Path, name: str, done: Callable[[], object]) -> None:
        """Store a file or a folder as an artifact, and call `done` once it is stored. `name` may have folders in it.

        With an upload thread this returns before the upload, and `done` is called on that thread.
        """
        self._has_artifacts = True
        source = path
        scratch = None
        if self._upload_thread:  # send a copy, since the trial may change or delete the original in the meantime
            with disk_errors(self.root):
                scratch = Path(tempfile.mkdtemp(dir=self._make_folder("artifacts")))
                source = scratch / "copy"
                _copy_file_or_folder(path, source)
        stored_name = f"{self._folder}/artifacts/{name}"
        if source.is_file():
            sources = {stored_name: source}
        else:
            sources = {f"{stored_name}/{inner}": file for inner, file in files_under(source).items()}

        def upload() -> None:
            self.files.upload(sources)
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)
            done()

        self._schedule_upload(upload, _total_size(sources.values()), waits_for_earlier=False)

    def has_artifacts(self) -> bool:
        """Tell whether this attempt or an earlier one has added an artifact."""
        if not self._has_artifacts and not self._is_first_attempt:
            self._has_artifacts = bool(self.files.list(self.store.trial_folder(self.trial, "artifacts")))
        return self._has_artifacts

    def copy_checkpoint(self, name: str, sources: dict[str, str]) -> None:
        """Make a checkpoint from stored files of another trial. `sources` maps each file's name in it to its source."""
        folder = self.store.checkpoint(self.trial, name)
        copies = {f"{folder}/{inner}": source for inner, source in sources.items()}
        self._transfer(lambda: self.files.copy(copies))

    def drain(self, until: Callable[[], bool] = lambda: False) -> None:
        """Wait for the pending uploads, or until `until` returns True. If one failed, cancel the rest and raise."""
        while self._pending_uploads:
            oldest = self._pending_uploads[0]
            if not oldest.done() and until():
                return
            if not concurrent.futures.wait([oldest], POLL_INTERVAL).done:
                continue
            self._pending_uploads.popleft()
            error = oldest.exception()
            if error:
                self._cancel_uploads()
                raise error

    def stop_mirroring(self) -> None:
        """Stop sending the logs and outputs at intervals."""
        self._mirror.stop()

    def close(self) -> None:
        """Upload the last changes, and remove the scratch folder. One rank of a node calls this once all have ended.

        In a store in a folder, the trial's own files get the permissions of the user's umask instead.
        """
        self._mirror.stop()
        if not self.remote:
            follow_umask(self.root / "outputs")
            if self._is_evaluation:
                _remove_scratch_folder(self._scratch)
        if self.remote and self.root.exists():
            self._transfer(lambda: self._mirror.update(at_rest=True))
            _remove_scratch_folder(self.root)

    def _make_folder(self, name: str) -> Path:
        """Return a folder beneath the root, which is created if need be."""
        folder = self.root / name
        root_mode = 0o700 if self.remote else 0o777  # a scratch folder lies among those of other users
        with disk_errors(folder):
            self.root.mkdir(root_mode, parents=True, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _fetch_outputs(self) -> None:
        """Download the outputs of earlier attempts, and then tell the mirror which files the store already has."""
        if not self._is_first_attempt:
            self.files.download(self.store.trial_folder(self.trial, "outputs"), self.root / "outputs")
        draft = self.root / ".draft"
        draft.write_text(json.dumps(mirror.file_stamps(self.root, "outputs")))
        draft.rename(self.root / mirror.FETCHED_FILE)

    def _schedule_upload(self, upload: Callable[[], None], size: int, waits_for_earlier: bool) -> None:
        """Hand an upload of `size` bytes to the thread, or run it at once if there is no thread.

        With `waits_for_earlier` this first waits for the pending uploads, unless the store is down. It also waits for
        them while the disk is short of room, since a queued upload keeps its files there. An earlier upload's error may
        be raised here.
        """
        if not self._upload_thread:
            self._transfer(upload)
            return

        def may_queue() -> bool:
            if waits_for_earlier and not self.files.failing:
                return False
            return shutil.disk_usage(self.root).free > 2 * size + SPARE_DISK_BYTES

        self.drain(until=may_queue)
        self._pending_uploads.append(self._upload_thread.submit(self._transfer, upload))

    def _cancel_uploads(self) -> None:
        """Cancel the pending uploads, and wait for any that has already begun."""
        running = [upload for upload in self._pending_uploads if not upload.cancel()]
        self._pending_uploads.clear()
        concurrent.futures.wait(running)

    def _transfer(self, action: Callable[[], object]) -> None:
        """Run an upload or a download, with `is_transferring` set meanwhile."""
        self.is_transferring = self.remote
        try:
            action()
        finally:
            self.is_transferring = False


def remove_private_files(checkpoint: Path) -> None:
    """Remove from a copy of a checkpoint the files that only the sweep needs."""
    (checkpoint / format1_checkpoints.UNREPORTED_FILE).unlink(missing_ok=True)
    shutil.rmtree(checkpoint / OUTPUT_SNAPSHOT, ignore_errors=True)


def _total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _copy_file_or_folder(source: Path, target: Path) -> None:
    """Copy a file, or every file beneath a folder, to a path that does not exist yet."""
    files = files_under(source) if source.is_dir() else {"": source}
    for inner, file in files.items():
        (target / inner).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target / inner)


def _remove_scratch_folder(folder: Path) -> None:
    """Remove a folder, which is renamed first so that all its files vanish at once.

    Otherwise a mirror that still runs would take the files for ones that the trial has deleted.
    """
    with contextlib.suppress(OSError):
        renamed = folder.rename(f"{folder}-gone")
        shutil.rmtree(renamed, ignore_errors=True)
