"""Keeps a store's files in a local folder.

Files may be hard links to each other, so an existing file is never opened for writing. Every write fills a draft
beside its target, and the draft then takes the target's name.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from orchestrator.core import platforms
from orchestrator.core.permissions import follow_umask
from orchestrator.store.backends.disk import disk_errors, files_under

DRAFT_PREFIX = ".draft-"
DRAFT_PATTERN = DRAFT_PREFIX + "[0-9a-f]" * 32


class LocalFiles:
    """The `Files` in a local folder."""

    failing = False  # nothing is retried

    def __init__(self, root: Path) -> None:
        self.root = root

    def address(self, name: str = "") -> str:
        return str(self.root / name)

    def local(self, name: str = "") -> Path:
        return self.root / name

    def read(self, name: str, start: int = 0) -> bytes | None:
        path = self.root / name
        with disk_errors(path):
            try:
                with open(path, "rb") as file:
                    file.seek(start)
                    return file.read()
            except FileNotFoundError:
                return None

    def write(self, name: str, data: bytes) -> None:
        target = self.root / name
        with disk_errors(target):
            with _replacing(target) as draft:
                draft.write_bytes(data)
                _sync(draft)
            _sync(target.parent)  # the caller may go on to delete the files that this one supersedes

    def create(self, name: str, data: bytes) -> bool:
        """Write a file only if the name is free, and tell whether it was."""
        target = self.root / name
        with disk_errors(target), _draft_beside(target) as draft:
            draft.write_bytes(data)
            _sync(draft)
            try:
                _publish_exclusively(draft, target)
            except FileExistsError:
                return False
            return True

    def list(self, folder: str) -> dict[str, int]:
        sizes = {}
        for name, path in files_under(self.root / folder).items():
            if path.name.startswith(DRAFT_PREFIX):
                continue
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = path.stat().st_size
        return sizes

    def folders(self, folder: str) -> set[str]:
        return {path.name for path in (self.root / folder).glob("*") if path.is_dir()}

    def delete(self, name: str) -> None:
        path = self.root / name
        with disk_errors(path), contextlib.suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            self.delete(name)

    def upload(self, sources: Mapping[str, Path], move: bool = False) -> None:
        """Store each local file under the name that maps to it. With `move`, it is moved rather than copied.

        If a folder already has that name, the file goes into that folder, as with `cp`. That happens when an artifact
        is given the name of an earlier one that was a folder.
        """
        for name, source in sources.items():
            target = self.root / name
            with disk_errors(target):
                if target.is_dir():
                    target = target / source.name
                with _replacing(target) as draft:
                    # Moving a symbolic link would store the link, and the store needs the content.
                    if move and not source.is_symlink():
                        shutil.move(source, draft)
                    else:
                        shutil.copy(source, draft)
                    follow_umask(draft)
                _sync(target)  # the ledger is about to say that the file is there

    def download(self, folder: str, target: Path) -> None:
        source = self.root / folder
        with disk_errors(target):
            target.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                drafts = shutil.ignore_patterns(DRAFT_PATTERN)
                shutil.copytree(source, target, ignore=drafts, copy_function=_copy_over, dirs_exist_ok=True)
                follow_umask(target)

    def copy(self, sources: Mapping[str, str]) -> None:
        for name, source in sources.items():
            try:
                with _replacing(self.root / name) as draft:
                    os.link(self.root / source, draft)
            except OSError:  # a file system without hard links
                self.upload({name: self.root / source})

    def rename(self, folder: str, target: str) -> None:
        with disk_errors(self.root / folder), contextlib.suppress(FileNotFoundError):
            (self.root / target).parent.mkdir(parents=True, exist_ok=True)
            (self.root / folder).rename(self.root / target)


@contextlib.contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """Yield an unused path in the target's folder, and afterwards delete any file that is left there."""
    draft = target.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield a path for the caller to create a file at. Unless the caller raises, that file then replaces the target."""
    with _draft_beside(target) as draft:
        yield draft
        draft.replace(target)


def _copy_over(source: str, target: str) -> None:
    """Copy a file with its metadata, and replace the target if it exists."""
    with _replacing(Path(target)) as draft:
        shutil.copy2(source, draft)


def _publish_exclusively(draft: Path, target: Path) -> None:
    """Give a draft the target's name, or raise FileExistsError if that name is taken."""
    try:
        os.link(draft, target)
    except FileExistsError:
        raise
    except OSError:  # a file system without hard links
        target.touch(exist_ok=False)
        draft.replace(target)


def _sync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        platforms.fsync(descriptor)
    finally:
        os.close(descriptor)
