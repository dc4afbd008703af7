"""Defines the few operations that the store needs of a folder or a bucket."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

OUTAGE = 660.0  # seconds for which trials go on while the store is down. Then they pause
LONGEST_OUTAGE = 2400.0  # seconds for which they wait with their checkpoints before they give up


class Files(Protocol):
    """The files of one store. Names are relative, with forward slashes, and every failure is a StoreError.

    Storing or downloading a file under a name that exists replaces that file, and changes no other.
    """

    @property
    def failing(self) -> bool:
        """Whether a call has failed and is being retried right now."""

    def address(self, name: str = "") -> str:
        """Return the name as an absolute path or an s3:// address."""

    def local(self, name: str = "") -> Path | None:
        """Return the name's path if the store is a folder, and None otherwise."""

    def read(self, name: str, start: int = 0) -> bytes | None:
        """Return a file's content from the byte `start` on, or None if there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """Write a file atomically. A reader sees the old content or the new, never a part."""

    def create(self, name: str, data: bytes) -> bool:
        """Write a file only if the name is free, and tell whether it was. Of several callers, exactly one gets True."""

    def list(self, folder: str) -> dict[str, int]:
        """Return the size of every file beneath a folder, by its name within that folder."""

    def folders(self, folder: str) -> set[str]:
        """Return the names of the folders directly beneath a folder."""

    def delete(self, name: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def remove(self, names: Collection[str]) -> None:
        """Remove many files in few requests. Files that are not there are skipped."""

    def upload(self, sources: Mapping[str, Path], move: bool = False) -> None:
        """Store local files. `sources` maps each name in the store to its local file.

        With `move`, the local files may be gone afterwards.
        """

    def download(self, folder: str, target: Path) -> None:
        """Copy all files beneath a folder into a local folder."""

    def copy(self, sources: Mapping[str, str]) -> None:
        """Copy files within the store. `sources` maps each new name to the name of the file to copy.

        The two may be hard links to one file, so neither may be changed in place afterwards.
        """

    def rename(self, folder: str, target: str) -> None:
        """Move a folder. If this is cut short, every file is in at least one of the two places."""
