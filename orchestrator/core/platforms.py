"""Where Linux, macOS and Windows differ."""

import os
import sys
import tempfile
from typing import IO, Any

from orchestrator.core.errors import SpecError

PR_SET_CHILD_SUBREAPER = 36
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 2**30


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
    """glibc hands each large tensor back to the kernel, and the next step then faults it in again, page by page.

    Those who have tuned malloc themselves keep their settings.
    """
    if sys.platform == "linux" and not {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys():
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            for size in (2**25, KEPT_BYTES // 4):  # the first is the most that an older glibc takes
                mallopt(M_MMAP_THRESHOLD, size)
            mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)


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
