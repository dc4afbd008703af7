"""The few operations that the store needs of a folder or a bucket."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from orchestrator.core import platforms
from orchestrator.core.errors import StoreError

DRAFT = ".draft-"
# Seconds. Trials go on through an OUTAGE. Then they pause, and wait with their checkpoints up to LONGEST_OUTAGE.
OUTAGE, LONGEST_OUTAGE = 660.0, 2400.0


class Files(Protocol):
    """Names are relative, with forward slashes. Every failure is a StoreError."""

    @property
    def failing(self) -> bool:
        """Whether a call is being tried again right now."""

    def address(self, name: str = "") -> str:
        """An absolute path or an s3:// address."""

    def local(self, name: str = "") -> Path | None:
        """The path, where the store is a folder."""

    def read(self, name: str, start: int = 0) -> bytes | None:
        """None when there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """A reader sees the old content or the new, never a part."""

    def create(self, name: str, data: bytes) -> bool:
        """Write only if the name is free. Of several callers, exactly one gets True."""

    def list(self, folder: str) -> dict[str, int]:
        """The size of every file beneath a folder, by its name within it."""

    def folders(self, folder: str) -> "set[str]":
        """The folders directly beneath one."""

    def delete(self, name: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def remove(self, names: Collection[str]) -> None:
        """The same for many files, in few requests."""

    def upload(self, sources: Mapping[str, Path], move: bool = False) -> None:
        """Store local files under these names. With `move`, the sources may be used up."""

    def download(self, folder: str, target: Path) -> None:
        """Copy all that lies beneath a folder."""

    def copy(self, sources: Mapping[str, str]) -> None:
        """Store the store's own files under these names. They may be linked, so neither may be written to again."""

    def rename(self, folder: str, target: str) -> None:
        """Move a folder. If this is cut short, every file is in at least one of the two places."""


def open_files(location: str, threads: int | None = None, patience: float | None = None) -> Files:
    """`patience` is for how many seconds a call is tried again while a bucket is down."""
    if location.startswith("s3://"):
        from orchestrator.store.backends.s3 import S3Files

        return S3Files(location, threads, patience)
    return LocalFiles(Path(location))


def files_under(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


@contextlib.contextmanager
def disk_errors(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"The store cannot use {path}: {error.strerror or error}.") from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        platforms.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalFiles:
    failing = False

    def __init__(self, root: Path) -> None:
        self.root = root

    def address(self, name: str = "") -> str:
        return str(self.root / name)

    def local(self, name: str = "") -> Path:
        return self.root / name

    def read(self, name: str, start: int = 0) -> bytes | None:
        with (
            disk_errors(self.root / name),
            contextlib.suppress(FileNotFoundError),
            open(self.root / name, "rb") as file,
        ):
            file.seek(start)
            return file.read()
        return None

    @contextlib.contextmanager
    def _draft(self, name: str, data: bytes) -> Iterator[Path]:
        draft = (self.root / name).with_name(DRAFT + uuid.uuid4().hex)
        with disk_errors(self.root / name):
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                _sync(draft)
                yield draft
            finally:
                draft.unlink(missing_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with self._draft(name, data) as draft:
            draft.replace(self.root / name)
            _sync(draft.parent)  # what it replaces may be deleted next

    def create(self, name: str, data: bytes) -> bool:
        with self._draft(name, data) as draft, contextlib.suppress(FileExistsError):
            try:
                os.link(draft, self.root / name)
            except FileExistsError:
                raise
            except OSError:  # a file system without hard links
                (self.root / name).touch(exist_ok=False)
                draft.replace(self.root / name)
            return True
        return False

    def list(self, folder: str) -> dict[str, int]:
        sizes = {}
        for name, path in files_under(self.root / folder).items():
            with contextlib.suppress(FileNotFoundError):
                if not path.name.startswith(DRAFT):
                    sizes[name] = path.stat().st_size
        return sizes

    def folders(self, folder: str) -> set[str]:
        return {path.name for path in (self.root / folder).glob("*") if path.is_dir()}

    def delete(self, name: str) -> None:
        path = self.root / name
        with disk_errors(path), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            self.delete(name)

    def upload(self, sources: Mapping[str, Path], move: bool = False) -> None:
        for name, source in sources.items():
            target = self.root / name
            with disk_errors(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                if move and not source.is_symlink():
                    shutil.move(source, target)
                else:
                    shutil.copy(source, target)
                _sync(target)  # the ledger is about to say that it is there

    def download(self, folder: str, target: Path) -> None:
        with disk_errors(target):
            target.mkdir(parents=True, exist_ok=True)
            if (self.root / folder).is_dir():
                shutil.copytree(self.root / folder, target, dirs_exist_ok=True)

    def copy(self, sources: Mapping[str, str]) -> None:
        for name, source in sources.items():
            try:
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(self.root / source, self.root / name)
            except OSError:  # a file system without hard links
                self.upload({name: self.root / source})

    def rename(self, folder: str, target: str) -> None:
        with disk_errors(self.root / folder), contextlib.suppress(FileNotFoundError):
            (self.root / target).parent.mkdir(parents=True, exist_ok=True)
            (self.root / folder).rename(self.root / target)
