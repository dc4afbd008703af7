"""A worker's side of the store, for one attempt at one trial."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from orchestrator.store.files import disk_errors, files_under
from orchestrator.store.sweeps import SweepStore


class Workspace:
    """In a folder it works in place. On S3 it works in a scratch folder that the ranks of a node share."""

    def __init__(self, store: SweepStore, trial: str, attempt_id: str, background: bool = True) -> None:
        self.store, self.files, self.trial = store, store.files, trial
        in_place = self.files.local(store.trial_folder(trial))
        self.remote = in_place is None
        self.root = in_place or Path(tempfile.gettempdir(), f"sweep-{trial}-{attempt_id}")
        self._uploads = ThreadPoolExecutor(1) if self.remote and background else None
        self._pending: Future[None] | None = None

    def _made(self, name: str) -> Path:
        with disk_errors(self.root / name):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def _fetched(self, folder: str, name: str) -> Path:
        with FileLock(self._made("") / f".{name}.lock"):
            if not (self.root / name).exists():
                self.files.download(folder, self.root / name)
        return self.root / name

    @functools.cached_property
    def outputs(self) -> Path:
        folder = self.store.trial_folder(self.trial, "outputs")
        return self._fetched(folder, "outputs") if self.remote else self._made("outputs")

    def log_file(self, name: str, start: int) -> Path:
        """S3 cannot append, so there each attempt has a file of its own."""
        return self._made("logs") / (f"{name}.{start}.log" if self.remote else f"{name}.log")

    def checkpoint(self, trial: str, name: str) -> Path:
        folder = self.store.checkpoint(trial, name)
        return self.files.local(folder) or self._fetched(folder, "resume")

    def staging(self, name: str, rank: int) -> Path:
        return self._made(f"checkpoints/.{name}.rank-{rank}")

    def publish(self, name: str, staged: Path, skip: set[str], done: Callable[[], object]) -> None:
        """Add this rank's files to the checkpoint, and then call `done`. At most one upload is in flight."""
        folder = self.store.checkpoint(self.trial, name)

        def upload() -> None:
            if not self.remote:
                self._made(f"checkpoints/{name}")
            sources = {f"{folder}/{inner}": path for inner, path in files_under(staged).items() if inner not in skip}
            self.files.upload(sources, move=True)
            shutil.rmtree(staged, ignore_errors=True)
            done()

        self.drain()
        if self._uploads:
            self._pending = self._uploads.submit(upload)
        else:
            upload()

    def drain(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def add_artifact(self, path: Path, name: str) -> str:
        """`name` may have folders in it. Gives its first part."""
        sources = {f"{name}/{x}": file for x, file in files_under(path).items()} if path.is_dir() else {name: path}
        self.files.upload({self.store.trial_folder(self.trial, "artifacts", x): file for x, file in sources.items()})
        return name.partition("/")[0]

    def close(self) -> None:
        """Once every rank has ended, by one rank on each node."""
        if self.remote and self.root.exists():
            for part in ("outputs", "logs"):
                sources = files_under(self.root / part).items()
                self.files.upload({self.store.trial_folder(self.trial, part, x): file for x, file in sources})
            shutil.rmtree(self.root, ignore_errors=True)
