"""Asks Linux whether a range of this process's memory has been written to, without reading that memory.

The range is write-protected through `userfaultfd` in its asynchronous mode. The kernel then lifts the protection of a
page by itself at the first write, whoever makes it, and `PAGEMAP_SCAN` lists the pages that have lost theirs. This
needs Linux 6.7 and no privileges. The names of the constants are those of the kernel's headers.
"""

import ctypes
import fcntl
import os
import platform
import struct
import sys

USERFAULTFD_SYSCALLS = {"x86_64": 323, "aarch64": 282}
UFFD_USER_MODE_ONLY = 1
UFFD_API = 0xAA
UFFD_FEATURE_WP_UNPOPULATED = 1 << 13
UFFD_FEATURE_WP_ASYNC = 1 << 15
UFFDIO_API = 0xC018AA3F
UFFDIO_REGISTER = 0xC020AA00
UFFDIO_REGISTER_MODE_WP = 2
UFFDIO_WRITEPROTECT = 0xC018AA06
UFFDIO_WRITEPROTECT_MODE_WP = 1
PAGEMAP_SCAN = 0xC0606610
PM_SCAN_CHECK_WPASYNC = 2
PAGE_IS_WRITTEN = 2


class _ScanArguments(ctypes.Structure):
    """The kernel's `struct pm_scan_arg`."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            *("size", "flags", "start", "end", "walk_end", "vec", "vec_len", "max_pages"),
            *("category_inverted", "category_mask", "category_anyof_mask", "return_mask"),
        )
    ]


class WriteWatch:
    """Notices writes to whole pages of memory. Where the system does not offer that, `protect` returns False."""

    def __init__(self) -> None:
        self._process_id = os.getpid()
        try:
            self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
            self._userfaultfd: int | None = _open_userfaultfd()
        except OSError:
            self._userfaultfd = None

    def protect(self, pages: range) -> bool:
        """Begin to watch these addresses, and forget earlier writes to them. Return whether they are now watched."""
        # In a forked child, the descriptors still refer to the parent's memory.
        if self._userfaultfd is None or os.getpid() != self._process_id:
            return False
        try:
            if _is_shared(pages):  # another process could write to it unseen
                return False
            registration = struct.pack("4Q", pages.start, len(pages), UFFDIO_REGISTER_MODE_WP, 0)
            fcntl.ioctl(self._userfaultfd, UFFDIO_REGISTER, registration)
            protection = struct.pack("3Q", pages.start, len(pages), UFFDIO_WRITEPROTECT_MODE_WP)
            fcntl.ioctl(self._userfaultfd, UFFDIO_WRITEPROTECT, protection)
        except OSError:
            return False
        return True

    def is_untouched(self, pages: range) -> bool:
        """Tell whether it is certain that nothing has written to these addresses since they were protected."""
        if os.getpid() != self._process_id:
            return False
        first_written_region = (ctypes.c_uint64 * 3)()
        arguments = _ScanArguments(
            size=ctypes.sizeof(_ScanArguments),
            flags=PM_SCAN_CHECK_WPASYNC,  # the scan fails if the memory was given back and mapped again
            start=pages.start,
            end=pages.stop,
            vec=ctypes.addressof(first_written_region),
            vec_len=1,
            max_pages=1,
            category_mask=PAGE_IS_WRITTEN,
            return_mask=PAGE_IS_WRITTEN,
        )
        try:
            written_regions = fcntl.ioctl(self._pagemap, PAGEMAP_SCAN, arguments)
        except OSError:
            return False
        return written_regions == 0 and arguments.walk_end == pages.stop


def _open_userfaultfd() -> int:
    """Return a descriptor for asynchronous write protection. Raise OSError if the system has none or denies it."""
    syscall_number = USERFAULTFD_SYSCALLS.get(platform.machine())
    if sys.platform != "linux" or syscall_number is None:
        raise OSError("This system has no userfaultfd.")
    descriptor: int = ctypes.CDLL(None).syscall(syscall_number, os.O_CLOEXEC | UFFD_USER_MODE_ONLY)
    if descriptor < 0:
        raise OSError("This process may not use userfaultfd.")
    features = UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED
    try:
        fcntl.ioctl(descriptor, UFFDIO_API, struct.pack("3Q", UFFD_API, features, 0))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _is_shared(pages: range) -> bool:
    """Tell whether any of these addresses lies in a mapping that is shared with other processes or with a device."""
    with open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            addresses, permissions, _ = line.split(maxsplit=2)
            if permissions.endswith(b"s"):
                start, stop = (int(address, 16) for address in addresses.split(b"-"))
                if start < pages.stop and pages.start < stop:
                    return True
    return False
