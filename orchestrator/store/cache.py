"""Holds the cache that all sweeps of a store share.

Each builder of an entry fills a folder of its own, called a version, so that two builders cannot mix their files. The
entry exists once its manifest does, and the manifest names the version that counts.
"""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from orchestrator.core.errors import SpecError
from orchestrator.core.values import digest
from orchestrator.store.backends.disk import disk_errors, files_under
from orchestrator.store.backends.protocol import Files
from orchestrator.store.claim import Claim, last_slurm_job
from orchestrator.store.digests import machine_cache

ROOT = ".cache"
CLAIM_RETRY_SECONDS = 0.1
LOCK_FILE = "lock"  # in a temporary folder. Its process holds a lock on it for as long as it lives


class SharedCache:
    """Folders that are built once for a whole store, and found by a key.

    A store in a local folder is read in place, unless a working `folder` is named. Otherwise each machine keeps a copy
    of the entries that it uses.
    """

    def __init__(self, files: Files, folder: str | None = None) -> None:
        self.files = files
        self.in_place = folder is None and files.local() is not None
        working_folder = Path(folder).expanduser() if folder else machine_cache()
        self.copies = working_folder / digest(files.address())

    def find(self, key: str) -> Path | None:
        """Return a local folder with a complete entry's files, or None if there is no such entry.

        Unless the store is read in place, the entry is first downloaded if this machine has no copy.
        """
        manifest = self.files.read(_manifest_name(key))
        if manifest is None:
            return None
        version = json.loads(manifest)["folder"]
        stored_folder = f"{ROOT}/{key}/{version}"
        if self.in_place:
            return self.files.local(stored_folder)
        copy = self.copies / version
        if not copy.exists():
            with FileLock(self.copies / f"{version}.lock"), self._scratch_folder(key) as scratch:
                if not copy.exists():  # another process may have fetched it while this one waited for the lock
                    self.files.download(stored_folder, scratch)
                    scratch.rename(copy)
        return copy

    def has(self, key: str) -> bool:
        """Tell whether the store holds a complete entry for the key."""
        return self.files.read(_manifest_name(key)) is not None

    def keys_built_in_slurm_job(self, job_id: str) -> list[str]:
        """Return the keys of the entries that a Slurm job was the last to build, whether or not it finished them."""
        return [key for key in self.files.folders(ROOT) if last_slurm_job(self.files, _claims_folder(key)) == job_id]

    def entry(self, key: str, build: Callable[[Path], None]) -> Path:
        """Return a local folder with the entry's files. The first caller lets `build` fill it, while others wait."""
        if not self.has(key):
            with self._claimed(key):
                if not self.has(key):
                    self._build(key, build)
        folder = self.find(key)
        assert folder is not None
        return folder

    def publish(
        self, key: str, sources: dict[str, Path], move: bool = False, check: Callable[[], object] | None = None
    ) -> str:
        """Store local files as a new version of an entry, and return the version's name.

        If the entry already exists, the new version is deleted again, though its name is still returned. `sources` maps
        each name in the entry to its local file, which `move` allows to be moved. `check` is called once the files are
        stored, and may raise to keep the entry from appearing.
        """
        version = uuid.uuid4().hex
        folder = f"{ROOT}/{key}/{version}"
        local_folder = self.files.local(folder)
        if local_folder:  # an entry without files needs its folder too
            with disk_errors(local_folder):
                local_folder.mkdir(parents=True)
        self.files.upload({f"{folder}/{name}": path for name, path in sources.items()}, move)
        if check:
            check()
        is_first = self.files.create(_manifest_name(key), json.dumps({"folder": version}).encode())
        if not is_first:
            self.files.delete(folder)
        return version

    def _build(self, key: str, build: Callable[[Path], None]) -> None:
        """Build an entry and publish it. The built folder becomes this machine's copy, if it needs one."""
        with self._scratch_folder(key) as scratch:
            build(scratch)
            version = self.publish(key, files_under(scratch), move=self.in_place)
            if not self.in_place:
                scratch.rename(self.copies / version)
        self.files.delete(unfinished_folder(key))

    @contextlib.contextmanager
    def _scratch_folder(self, key: str) -> Iterator[Path]:
        """Yield a temporary folder on the file system where its content will stay, so that a rename can move that.

        The folders that killed processes have left for the same key are removed first.
        """
        cache_in_store = self.files.local(ROOT) if self.in_place else None
        parent = cache_in_store or self.copies
        prefix = f".building-{digest(key)}-"
        with disk_errors(parent):
            parent.mkdir(parents=True, exist_ok=True)
            for earlier in parent.glob(f"{prefix}*"):
                _remove_if_abandoned(earlier)
            temporary = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            scratch = temporary / "files"
            scratch.mkdir(mode=0o700)
            lock = os.open(temporary / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _try_to_lock(lock)
            yield scratch
        finally:
            os.close(lock)
            shutil.rmtree(temporary, ignore_errors=True)

    @contextlib.contextmanager
    def _claimed(self, key: str) -> Iterator[None]:
        """Wait for the sole right to build an entry, and keep that right during the block.

        The lock is a Claim, which lapses without heartbeats, so a builder that dies holds nobody up for long.
        """
        while True:
            try:
                claim = Claim(self.files, _claims_folder(key), quiet=True)
                break
            except SpecError:  # another builder is alive
                time.sleep(CLAIM_RETRY_SECONDS)
        try:
            yield
        finally:
            claim.release()


def unfinished_folder(key: str) -> str:
    """Return the folder in the store where a build may keep its work so far. It is removed once the entry exists."""
    return f"{ROOT}/{key}/unfinished"


def _remove_if_abandoned(temporary: Path) -> None:
    """Remove a temporary folder if its process has ended. One whose claim has lapsed may only be slow."""
    with contextlib.suppress(OSError):
        with open(temporary / LOCK_FILE, "r+b") as lock:
            is_abandoned = _try_to_lock(lock.fileno())
        if is_abandoned:
            shutil.rmtree(temporary)


def _try_to_lock(descriptor: int) -> bool:
    """Lock an open file, and tell whether that worked. It fails if another holds it, or the disk has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _claims_folder(key: str) -> str:
    return f"{ROOT}/{key}/claims"


def _manifest_name(key: str) -> str:
    return f"{ROOT}/{key}/manifest.json"
