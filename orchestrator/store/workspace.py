"""A worker's side of the store, for one attempt at one trial."""

import concurrent.futures
import contextlib
import functools
import json
import shutil
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from orchestrator.core.values import digest
from orchestrator.store import mirror
from orchestrator.store.backends.files import disk_errors, files_under
from orchestrator.store.sweeps import SweepStore

SPARE_DISK = 2**30  # bytes that uploads which wait for the store leave free, beside room for the next checkpoint


def _remove(root: Path) -> None:
    """All at once, or a mirror that still runs would take its files for ones that the trial has deleted."""
    with contextlib.suppress(OSError):
        shutil.rmtree(root.rename(f"{root}-gone"), ignore_errors=True)


class Workspace:
    """In a folder it works in place. On S3 it works in a scratch folder that the ranks of a node share."""

    def __init__(self, store: SweepStore, trial: str, attempt_id: str, background: bool = True) -> None:
        self.store, self.files, self.trial = store, store.files, trial
        in_place = self.files.local(store.trial_folder(trial))
        self.remote = in_place is None
        self._prefix = f"sweep-{trial}-{digest(store.address)}"
        self.root = in_place or Path(tempfile.gettempdir(), f"{self._prefix}-{attempt_id}")
        self._uploads = concurrent.futures.ThreadPoolExecutor(1) if self.remote and background else None
        self._pending = deque[concurrent.futures.Future[None]]()
        self._mirror = mirror.Mirror(self.files, self.root, store.trial_folder(trial))
        self._mirrors, self._is_first, self.is_transferring = False, False, False
        self._has_artifacts = False

    def begin(self, start: int, mirrors: bool) -> None:
        """`start` counts the trial's attempts. One rank on each node `mirrors` the logs and outputs."""
        self._is_first, self._mirrors = start == 1, mirrors and self.remote
        if self._mirrors:
            for left in () if self._is_first else self.root.parent.glob(f"{self._prefix}-*"):  # by killed workers
                if left != self.root:
                    _remove(left)
            self._mirror.start()

    def _made(self, name: str) -> Path:
        with disk_errors(self.root / name):
            self.root.mkdir(0o700 if self.remote else 0o777, parents=True, exist_ok=True)
            (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    @functools.cached_property
    def outputs(self) -> Path:
        if self.remote:
            with FileLock(self._made("") / ".outputs.lock"), disk_errors(self.root):
                if not (self.root / mirror.FETCHED).exists():
                    if not self._is_first:
                        self.files.download(self.store.trial_folder(self.trial, "outputs"), self.root / "outputs")
                    (draft := self.root / ".draft").write_text(json.dumps(mirror.stamps(self.root, "outputs")))
                    draft.rename(self.root / mirror.FETCHED)
        return self._made("outputs")

    def log_file(self, name: str, start: int) -> Path:
        """S3 cannot append, so there each attempt has a file of its own."""
        return self._made("logs") / (f"{name}.{start}.log" if self.remote else f"{name}.log")

    def checkpoint(self, trial: str, name: str) -> Path:
        if in_place := self.files.local(folder := self.store.checkpoint(trial, name)):
            return in_place
        with FileLock(self._made("") / ".resume.lock"):
            if not (self.root / "resume").exists():
                self._transfer(lambda: self.files.download(folder, self.root / ".resume"))
                (self.root / ".resume").rename(self.root / "resume")
        return self.root / "resume"

    def staging(self, name: str, rank: int) -> Path:
        return self._made(f"checkpoints/.{name}.rank-{rank}")

    def publish(self, name: str, staged: Path, skip: set[str], done: Callable[[], object]) -> None:
        """Add this rank's files to the checkpoint, and then call `done`."""
        folder, files = self.store.checkpoint(self.trial, name), files_under(staged)

        def upload() -> None:
            if not self.remote:
                self._made(f"checkpoints/{name}")
            self.files.upload({f"{folder}/{inner}": x for inner, x in files.items() if inner not in skip}, move=True)
            shutil.rmtree(staged, ignore_errors=True)
            if self._mirrors:  # so that a resume finds the outputs at least as new as the checkpoint
                self._mirror.update(logs=False)
            done()

        self._in_turn(upload, sum(path.stat().st_size for path in files.values()))

    def add_artifact(self, path: Path, name: str, done: Callable[[], object]) -> None:
        """`name` may have folders in it."""
        scratch, self._has_artifacts = None, True
        if self._uploads:  # the trial may change or delete it before it is sent
            with disk_errors(self.root):
                scratch = Path(tempfile.mkdtemp(dir=self._made("artifacts")))
                for inner, file in (files_under(path) if path.is_dir() else {"": path}).items():
                    (scratch / "copy" / inner).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, scratch / "copy" / inner)
                path = scratch / "copy"
        sources = {name: path} if path.is_file() else {f"{name}/{x}": file for x, file in files_under(path).items()}

        def upload() -> None:
            self.files.upload(
                {self.store.trial_folder(self.trial, "artifacts", x): file for x, file in sources.items()}
            )
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)
            done()

        self._in_turn(upload, sum(file.stat().st_size for file in sources.values()), waits=False)

    def has_artifacts(self) -> bool:
        self._has_artifacts = self._has_artifacts or bool(
            not self._is_first and self.files.list(self.store.trial_folder(self.trial, "artifacts"))
        )
        return self._has_artifacts

    def take_over(self, name: str, sources: dict[str, str]) -> None:
        """Make a checkpoint from files of another trial's."""
        folder = self.store.checkpoint(self.trial, name)
        self._transfer(lambda: self.files.copy({f"{folder}/{inner}": x for inner, x in sources.items()}))

    def _in_turn(self, upload: Callable[[], None], size: int, waits: bool = True) -> None:
        """A checkpoint waits for the uploads before it, unless the store is down. Then they queue on the disk."""
        if not self._uploads:
            return self._transfer(upload)

        def may_queue() -> bool:
            return (self.files.failing or not waits) and shutil.disk_usage(self.root).free > 2 * size + SPARE_DISK

        self.drain(until=may_queue)
        return self._pending.append(self._uploads.submit(self._transfer, upload))

    def _transfer(self, action: Callable[[], object]) -> None:
        self.is_transferring = self.remote
        try:
            action()
        finally:
            self.is_transferring = False

    def drain(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._pending and (self._pending[0].done() or not until()):
            if concurrent.futures.wait([self._pending[0]], 0.1).done and (error := self._pending.popleft().exception()):
                later = [future for future in self._pending if not future.cancel()]
                self._pending.clear()
                concurrent.futures.wait(later)
                raise error

    def stop_mirroring(self) -> None:
        self._mirror.stop()

    def close(self) -> None:
        """Once every rank has ended, by one rank on each node."""
        self._mirror.stop()
        if self.remote and self.root.exists():
            self._transfer(lambda: self._mirror.update(at_rest=True))
            _remove(self.root)
