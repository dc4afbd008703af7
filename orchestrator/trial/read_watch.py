"""Tells from access times whether a program has read some files, in whatever language or process it does so."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

MAX_WATCHED_FILES = 64


class ReadWatch:
    """Watches the newest of some files. They are held open, since a program may replace one that it has read."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._was_read: bool | None = None

    def watch(self, folder: Path, files: Iterable[str | Path]) -> None:
        """Mark the newest of these files, which lie in `folder`, as unread. Empty files are passed over."""
        if not _disk_records_reads(folder):
            return
        modified_times = {}
        for path in files:
            with contextlib.suppress(OSError):  # it is a broken link, or has just been removed
                status = os.stat(path)
                if status.st_size:
                    modified_times[path] = status.st_mtime_ns
        newest_first = sorted(modified_times, key=lambda path: modified_times[path], reverse=True)
        for path in newest_first[:MAX_WATCHED_FILES]:
            with contextlib.suppress(OSError):
                self._descriptors.append(os.open(path, os.O_RDONLY))
        self.forget_reads()
        if self._descriptors:
            self._was_read = False

    def was_read(self) -> bool | None:
        """Tell whether any watched file has been read. Return None if that cannot be told."""
        if any(_is_marked_read(descriptor) for descriptor in self._descriptors):
            self._was_read = True
            self.close()
        return self._was_read

    def forget_reads(self) -> None:
        """Mark the files as unread again, so that the caller's own reads are not taken for the program's."""
        for descriptor in self._descriptors:
            _mark_unread(descriptor)

    def close(self) -> None:
        """Close the watched files."""
        while self._descriptors:
            os.close(self._descriptors.pop())


def _disk_records_reads(folder: Path) -> bool:
    """Tell whether a read renews a file's access time when that is older than its content, as it does on most disks."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b".")
        descriptor = probe.fileno()
        _mark_unread(descriptor)
        if _is_marked_read(descriptor):
            return False
        os.pread(descriptor, 1, 0)
        return _is_marked_read(descriptor)


def _mark_unread(descriptor: int) -> None:
    """Set a file's access time to zero, which the next read replaces."""
    with contextlib.suppress(OSError):
        os.utime(descriptor, ns=(0, os.fstat(descriptor).st_mtime_ns))


def _is_marked_read(descriptor: int) -> bool:
    """Tell whether a file has been read since `_mark_unread` set its access time to zero."""
    return os.fstat(descriptor).st_atime_ns != 0
