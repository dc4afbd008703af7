"""Lists a folder's files with what shows that they have changed."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple


class FileStamp(NamedTuple):
    """What shows that a file has changed."""

    size: int
    modified_ns: int


Listing = dict[str, FileStamp]  # by the file's path


def list_files(root: Path, without: Collection[Path] = ()) -> Listing:
    """Return all files under a folder, except those in the subfolders `without`."""
    listing: Listing = {}
    left_out = {str(path) for path in without}
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if os.path.join(folder, name) not in left_out]
        for name in names:
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):  # it was renamed meanwhile
                status = os.stat(path)
                listing[path] = FileStamp(size=status.st_size, modified_ns=status.st_mtime_ns)
    return listing
