"""Gives files the permissions that the user's umask would, whatever the tool that wrote or copied them has chosen."""

import contextlib
import os
import stat
from pathlib import Path

STATUS_FILE = "/proc/self/status"


def current_umask() -> int:
    """Return this process's umask."""
    with contextlib.suppress(OSError), open(STATUS_FILE, "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.split()[1], 8)
    # Elsewhere it can be read only by setting it, and another thread may create a file meanwhile.
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def follow_umask(path: Path) -> None:
    """Give a file, or a folder and all beneath it, the permissions of a new one. A program stays executable.

    Links are left alone, since they share their permissions with a file that may lie anywhere. So is whatever cannot be
    changed, as on a disk without permissions.
    """
    _follow(path, current_umask())


def _follow(path: Path, umask: int) -> None:
    with contextlib.suppress(OSError):
        status = path.lstat()
        is_folder = stat.S_ISDIR(status.st_mode)
        is_own_file = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if not is_folder and not is_own_file:
            return
        is_executable = is_folder or status.st_mode & stat.S_IXUSR
        mode = (0o777 if is_executable else 0o666) & ~umask
        if is_folder:
            mode |= status.st_mode & stat.S_ISGID  # by which a shared folder hands its group on
        if mode != stat.S_IMODE(status.st_mode):
            path.chmod(mode)
        if is_folder:
            for child in path.iterdir():
                _follow(child, umask)
