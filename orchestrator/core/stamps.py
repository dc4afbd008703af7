"""Tells cheaply whether a file has changed, without reading it."""

import os
from typing import NamedTuple


class FileStamp(NamedTuple):
    """Facts about a file that change when it is written to or replaced."""

    inode: int
    size: int
    modified_ns: int


def file_stamp(path: str | os.PathLike[str]) -> FileStamp:
    """Return the file's present stamp. Raises OSError if the file cannot be reached."""
    status = os.stat(path)
    return FileStamp(inode=status.st_ino, size=status.st_size, modified_ns=status.st_mtime_ns)
