"""Frees a finished trial's memory, and notices a worker whose memory grows from trial to trial all the same."""

import gc
import math
import sys

import psutil

from orchestrator.trial.worker_cache import memory_in_use

MAX_GROWTH_BYTES = 2**29
MIN_RISES = 3  # libraries that warm up grow too, but only once or twice
NOISE_BYTES = 2**20  # a smaller increase is not a rise
URGENT_SHARE = 0.1  # growth beyond this fraction of the machine's memory is a leak, however few the rises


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
        self._after_first_trial: int | None = None
        self._latest = 0
        self._at_last_rise = 0
        self._rises = 0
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
            self._latest = memory_in_use(trim=True) - cached_bytes
        else:
            self._latest = min(self._latest, untrimmed)
        if self._after_first_trial is None:
            self._after_first_trial = self._latest
            self._at_last_rise = self._latest
        elif self._latest > self._at_last_rise + NOISE_BYTES:
            self._at_last_rise = self._latest
            self._rises += 1

    def is_leaking(self) -> bool:
        """Tell whether memory has grown so much since the first trial that the worker should be replaced."""
        if self._after_first_trial is None:
            return False
        growth = self._latest - self._after_first_trial
        if growth < MAX_GROWTH_BYTES:
            return False
        return self._rises >= MIN_RISES or growth > URGENT_SHARE * psutil.virtual_memory().total
