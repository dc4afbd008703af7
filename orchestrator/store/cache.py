"""The cache that all sweeps of a store share. An entry exists once its manifest does."""

import contextlib
import json
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from orchestrator.core.errors import SpecError
from orchestrator.core.values import digest
from orchestrator.store.backends.files import Files, disk_errors, files_under
from orchestrator.store.claim import Claim
from orchestrator.store.digests import machine_cache

ROOT = ".cache"


class SharedCache:
    def __init__(self, files: Files, folder: str | None = None) -> None:
        """A store in a folder is read in place, unless a working `folder` is named."""
        self.files = files
        self.in_place = folder is None and files.local() is not None
        self.copies = (Path(folder).expanduser() if folder else machine_cache()) / digest(files.address())

    def find(self, key: str) -> Path | None:
        """A local copy of a complete entry, or None."""
        manifest = self.files.read(f"{ROOT}/{key}/manifest.json")
        if manifest is None:
            return None
        version = json.loads(manifest)["folder"]
        if self.in_place:
            return self.files.local(f"{ROOT}/{key}/{version}")
        copy = self.copies / version
        if not copy.exists():
            with FileLock(self.copies / f"{version}.lock"), self._scratch() as scratch:
                if not copy.exists():
                    self.files.download(f"{ROOT}/{key}/{version}", scratch)
                    scratch.rename(copy)
        return copy

    def has(self, key: str) -> bool:
        return self.files.read(f"{ROOT}/{key}/manifest.json") is not None

    def entry(self, key: str, build: Callable[[Path], None]) -> Path:
        """The first caller lets `build` fill a folder, while the others wait."""
        if not self.has(key):
            with self._turn(key):
                if not self.has(key):
                    with self._scratch() as scratch:
                        build(scratch)
                        version = self.publish(key, files_under(scratch), move=self.in_place)
                        if not self.in_place:
                            scratch.rename(self.copies / version)
        found = self.find(key)
        assert found is not None
        return found

    def publish(
        self, key: str, sources: dict[str, Path], move: bool = False, check: Callable[[], object] = bool
    ) -> str:
        """Each builder fills a folder of its own, so that two of them cannot mix their files. `check` may raise."""
        version = uuid.uuid4().hex
        folder = f"{ROOT}/{key}/{version}"
        if path := self.files.local(folder):
            with disk_errors(path):
                path.mkdir(parents=True)
        self.files.upload({f"{folder}/{name}": path for name, path in sources.items()}, move)
        check()
        if not self.files.create(f"{ROOT}/{key}/manifest.json", json.dumps({"folder": version}).encode()):
            self.files.delete(folder)
        return version

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        parent = (self.files.local(ROOT) if self.in_place else None) or self.copies
        with disk_errors(parent):
            parent.mkdir(parents=True, exist_ok=True)
            scratch = Path(tempfile.mkdtemp(prefix=".building-", dir=parent))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    @contextlib.contextmanager
    def _turn(self, key: str) -> Iterator[None]:
        """A claim, so that a builder that dies holds nobody up for long."""
        while True:
            try:
                claim = Claim(self.files, f"{ROOT}/{key}/claims", quiet=True)
                break
            except SpecError:
                time.sleep(0.1)
        try:
            yield
        finally:
            claim.release()
