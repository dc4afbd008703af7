"""Takes checksums of memory, on the host and on devices."""

import ctypes
import functools
import mmap
import threading
from typing import TYPE_CHECKING

import xxhash

from orchestrator.worker.fingerprints.write_watch import WriteWatch

if TYPE_CHECKING:
    import torch

MIN_WATCHED_BYTES = 2**20  # less is read about as quickly as the kernel is asked
MAX_WATCHED_RANGES = 4096  # each splits a mapping, and a process may have only so many
WORDS_PER_CHUNK = 2**20  # bounds the memory that a checksum takes on a device


class HostChecksums:
    """Takes checksums of this process's memory, and does not read a large range again while nothing writes to it."""

    def __init__(self) -> None:
        self._watch = WriteWatch()
        self._watched: dict[range, int] = {}  # the checksum of each range of pages, as it was when it was protected
        self._lock = threading.Lock()

    def checksum(self, address: int, size: int) -> tuple[int, ...]:
        """Return a value that changes with the content of these bytes. The caller must keep them allocated."""
        if size < MIN_WATCHED_BYTES:
            return (read_checksum(address, size),)
        # The partial pages at both ends also hold other objects, so they are always read.
        end = address + size
        pages = range(address + -address % mmap.PAGESIZE, end - end % mmap.PAGESIZE)
        head = read_checksum(address, pages.start - address)
        tail = read_checksum(pages.stop, end - pages.stop)
        return head, self._checksum_of_pages(pages), tail

    def _checksum_of_pages(self, pages: range) -> int:
        if not self._lock.acquire(blocking=False):  # a forked child would wait for ever
            return read_checksum(pages.start, len(pages))
        try:
            if pages in self._watched and self._watch.is_untouched(pages):
                return self._watched[pages]
            self._forget_written(pages)
            # The pages are protected before they are read, so that no write can fall between the two.
            is_watched = len(self._watched) < MAX_WATCHED_RANGES and self._watch.protect(pages)
            checksum = read_checksum(pages.start, len(pages))
            if is_watched:
                self._watched[pages] = checksum
            return checksum
        finally:
            self._lock.release()

    def _forget_written(self, pages: range) -> None:
        """Forget the written ranges that overlap these pages, since protecting the pages again would hide the write."""
        for other in list(self._watched):
            overlaps = other.start < pages.stop and pages.start < other.stop
            if overlaps and not self._watch.is_untouched(other):
                del self._watched[other]


@functools.cache
def host_checksums() -> HostChecksums:
    """Return this process's one HostChecksums. Two would hide writes from each other."""
    return HostChecksums()


def read_checksum(address: int, size: int) -> int:
    """Read these bytes of this process's memory, and return their checksum."""
    if not size:
        return 0
    return xxhash.xxh3_64_intdigest(_memory_view(address, size, _READ_ONLY))


_READ_ONLY = 0x100  # PyBUF_READ
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def device_checksum(data: "torch.Tensor") -> tuple[int, ...]:
    """Return a checksum of a flat tensor of bytes, which is computed on the tensor's own device.

    Each chunk gives the sum of its 32-bit words, each times a random 64-bit weight. Integers wrap around and add up
    alike in any order, so the result is exact.
    """
    import torch

    whole_words_end = len(data) - len(data) % 4
    words = data[:whole_words_end].view(torch.int32)
    weights = _weights(data.device)
    chunks = [*words.split(WORDS_PER_CHUNK), data[whole_words_end:]]
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in chunks]
    return tuple(torch.stack(sums).tolist())


@functools.cache
def _weights(device: "torch.device") -> "torch.Tensor":
    import torch

    generator = torch.Generator("cpu").manual_seed(0)
    halves = torch.randint(2**62, (WORDS_PER_CHUNK,), generator=generator, dtype=torch.int64, device="cpu")
    return (2 * halves + 1).to(device)
