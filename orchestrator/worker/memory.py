"""Frees a finished trial's memory, and notices a worker whose memory grows from trial to trial all the same."""

import gc
import itertools
import math
import sys

import psutil

from orchestrator.trial.worker_cache import memory_in_use

LEAK_BYTES = 2**29  # over three equal stretches of trials. Libraries that warm up grow too, but only once or twice
STRETCHES = 3
LEVELLING_OFF = 0.9  # growth levels off if a stretch adds less than this share of what the one before it added
NOISE_BYTES = 2**20  # a smaller increase is no new peak
URGENT_SHARE = 0.1  # growth beyond this fraction of the machine's memory is too much, whatever its course


class GarbageCollector:
    """Frees a finished trial's tensors, without walking every imported module each time."""

    def __init__(self) -> None:
        self._modules_at_last_freeze = 0

    def collect(self, thorough: bool = False) -> None:
        """Collect garbage, and freeze the surviving objects if modules were imported since the last freeze.

        Later collections skip frozen objects (see `gc.freeze`). `thorough` unfreezes them first, so that they are
        collected too, and always freezes again.
        """
        if thorough:
            gc.unfreeze()
        gc.collect()
        if thorough or len(sys.modules) != self._modules_at_last_freeze:
            self._modules_at_last_freeze = len(sys.modules)
            gc.freeze()


class LeakDetector:
    """Follows the bytes that a worker holds between trials, beyond those that it caches on purpose."""

    def __init__(self) -> None:
        self._after_each_trial: list[int] = []
        self._untrimmed_peak = -math.inf

    def measure(self, cached_bytes: int) -> None:
        """Take a measurement. Call this between trials, once the last one's objects are freed.

        `cached_bytes` is the size of the worker's cache, which does not count. To trim is to hand freed memory back to
        the system, so that it does not count either.
        """
        untrimmed = memory_in_use() - cached_bytes
        # Memory that is handed back must later be faulted in again, so only a new peak is worth trimming for.
        if untrimmed > self._untrimmed_peak + NOISE_BYTES:
            self._untrimmed_peak = untrimmed
            held = memory_in_use(trim=True) - cached_bytes
        else:
            held = min(self._after_each_trial[-1], untrimmed)
        self._after_each_trial.append(held)

    def is_leaking(self) -> bool:
        """Tell whether the worker should be replaced, since its memory grows without levelling off, or is too much.

        Growth that levels off is a library's cache, such as cuDNN's plan for each shape. A new worker would only fill
        that again. Stretches of 1, 2, 4 and more trials are looked at, so that fast and slow leaks are both found.
        """
        held = self._after_each_trial
        if not held:
            return False
        if held[-1] - held[0] > max(URGENT_SHARE * psutil.virtual_memory().total, LEAK_BYTES):
            return True
        stretch = 1
        while STRETCHES * stretch < len(held):
            if _grows_steadily(held[-1 - STRETCHES * stretch :: stretch]):
                return True
            stretch *= 2
        return False


def _grows_steadily(held: list[int]) -> bool:
    """Tell whether each step between these measurements adds its part of a leak, and the last about as much as ever."""
    rises = [later - earlier for earlier, later in itertools.pairwise(held)]
    return min(rises) >= LEAK_BYTES / STRETCHES and rises[-1] >= LEVELLING_OFF * rises[-2]
