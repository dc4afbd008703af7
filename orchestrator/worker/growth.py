"""Notices a worker whose memory grows from trial to trial, beyond what it keeps on purpose."""

import math

import psutil

from orchestrator.trial.worker_cache import memory_in_use

MOST_GROWTH, LEAST_RISES = 2**29, 3  # libraries that warm up grow too, but only once or twice
RISE = 2**20
URGENT_SHARE = 0.1  # of the machine's memory


class Growth:
    def __init__(self) -> None:
        self._first: int | None = None
        self._latest = self._highest = self._rises = 0
        self._peak = -math.inf

    def note(self, kept: int) -> None:
        """Between trials, once the last one's objects are freed."""
        # Freed memory is handed back, and later faulted in again, only where a new peak needs explaining.
        if (held := memory_in_use() - kept) > self._peak + RISE:
            self._peak, self._latest = held, memory_in_use(trim=True) - kept
        else:
            self._latest = min(self._latest, held)
        if self._first is None:
            self._first = self._highest = self._latest
        elif self._latest > self._highest + RISE:
            self._highest, self._rises = self._latest, self._rises + 1

    def is_too_much(self) -> bool:
        if self._first is None or (grown := self._latest - self._first) < MOST_GROWTH:
            return False
        return self._rises >= LEAST_RISES or grown > URGENT_SHARE * psutil.virtual_memory().total
