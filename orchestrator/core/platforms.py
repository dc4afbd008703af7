"""Where Linux, macOS and Windows differ."""

import os
import sys
import tempfile
from typing import IO, Any

from orchestrator.core.errors import SpecError

PR_SET_CHILD_SUBREAPER = 36
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8
KEPT_BYTES, THREAD_HEAP = 2**30, 2**26


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise SpecError(
            "sweep does not run on Windows itself. Use WSL: run `wsl --install`, and install sweep in there."
        )


def adopt_orphans() -> None:
    """On Linux, a child's orphans become this process's children, so that they can be found and ended."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step then faults it in again, page by page."""
    _tune_malloc(M_MMAP_THRESHOLD, THREAD_HEAP // 2)  # the most that an older glibc takes
    _tune_malloc(M_MMAP_THRESHOLD, KEPT_BYTES // 4)
    _tune_malloc(M_TRIM_THRESHOLD, KEPT_BYTES)
    _tune_malloc(M_TOP_PAD, THREAD_HEAP)


def share_one_heap() -> None:
    """Before any thread exists. A trial runs on a thread, whose own heaps hold no tensor over 64 MiB."""
    _tune_malloc(M_ARENA_MAX, 1)


def _tune_malloc(option: int, value: int) -> None:
    """Those who have tuned it themselves keep their settings."""
    if sys.platform == "linux" and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(option, value)


def shared_file() -> tuple[IO[bytes], str]:
    """A temporary file, and its path for other processes. On Linux it has no name, so a killed process leaves none."""
    if sys.platform == "linux":
        file: Any = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"
    file = tempfile.NamedTemporaryFile("a+b", prefix="sweep-")  # noqa: SIM115
    return file, file.name


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache."""
    import fcntl

    if full := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError:  # a network disk has none
            pass
    os.fsync(descriptor)
