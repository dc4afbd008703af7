"""Holds the calls that differ between Linux, macOS and Windows."""

import os
import sys
import tempfile
from typing import IO

from orchestrator.core.errors import SpecError

PR_SET_CHILD_SUBREAPER = 36  # from Linux's prctl.h

# The options of glibc's mallopt, from its malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8

KEPT_BYTES = 2**30  # of freed memory that a worker holds on to
THREAD_HEAP_BYTES = 2**26  # the size of one of glibc's heaps for a thread


def refuse_windows() -> None:
    """Raise SpecError on Windows, before an import fails with a message that helps nobody."""
    if sys.platform == "win32":
        raise SpecError(
            "sweep does not run on Windows itself. Use WSL: run `wsl --install`, and install sweep in there."
        )


def adopt_orphans() -> None:
    """On Linux, make the orphans of this process's children its own children, so that it can find and end them."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse.

    By default it hands each large tensor back to the kernel, and the next step then faults it in again, page by page.
    """
    _tune_malloc(M_MMAP_THRESHOLD, THREAD_HEAP_BYTES // 2)  # an older glibc takes this, and ignores the next value
    _tune_malloc(M_MMAP_THRESHOLD, KEPT_BYTES // 4)
    _tune_malloc(M_TRIM_THRESHOLD, KEPT_BYTES)
    _tune_malloc(M_TOP_PAD, THREAD_HEAP_BYTES)


def share_one_heap() -> None:
    """Have all threads allocate from the main heap. Call this before any thread exists.

    A trial runs on a thread, and a thread's own heaps cannot hold a tensor over 64 MiB.
    """
    _tune_malloc(M_ARENA_MAX, 1)


def _tune_malloc(option: int, value: int) -> None:
    """Set an option of glibc's malloc, unless the user has tuned malloc through the environment."""
    is_tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform != "linux" or is_tuned_by_user:
        return
    import ctypes

    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # other C libraries have none
    if mallopt:
        mallopt(option, value)


def shared_file() -> tuple[IO[bytes], str]:
    """Return an open temporary file, and the path by which other processes can open it.

    On Linux the file has no name on disk, so a killed process leaves nothing behind.
    """
    if sys.platform == "linux":
        unnamed = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        return unnamed, f"/proc/{os.getpid()}/fd/{unnamed.fileno()}"
    named = tempfile.NamedTemporaryFile("a+b", prefix="sweep-")  # noqa: SIM115
    return named, named.name


def fsync(descriptor: int) -> None:
    """Force a file's data onto the disk. On macOS a plain fsync would leave it in the drive's own cache."""
    import fcntl

    full_sync = getattr(fcntl, "F_FULLFSYNC", None)
    if full_sync:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError:  # a network disk does not support it
            pass
    os.fsync(descriptor)
