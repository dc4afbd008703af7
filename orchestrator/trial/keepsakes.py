"""What a worker keeps for later trials, and how much memory that takes."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import psutil

RECENT = 2  # trials. What one of the last so many has used is never let go
MOST_BYTES, MOST_ENTRIES = 2**30, 1000  # of the rest


def memory_in_use(trim: bool = False) -> int:
    """This process's own bytes, with its tensors on a GPU. `trim` first hands freed ones back to the system."""
    if trim and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
    usage, torch = psutil.Process().memory_info(), sys.modules.get("torch")
    on_device = torch.cuda.memory_allocated() if torch and torch.cuda.is_initialized() else 0
    return int(usage.rss - getattr(usage, "shared", 0) + on_device)


class Keepsakes:
    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._weights: dict[Hashable, int] = {}
        self._used: dict[Hashable, int] = {}  # by which trial, last
        self._trial = 0
        self.thawed = False  # in this trial, so the worker has the collector's frozen objects to freeze again

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self._values[key], self._used[key] = value, self._trial

    def __getitem__(self, key: Hashable) -> Any:
        self._used[key] = self._trial
        return self._values[key]

    @property
    def weight(self) -> int:
        return sum(self._weights.get(key, 0) for key in self._values)

    @contextlib.contextmanager
    def weighing(self, key: Hashable) -> Iterator[None]:
        """An object weighs what its build added to the process, less what other builds within it did."""
        before = memory_in_use(trim=True) - self.weight
        yield
        self._weights[key] = max(memory_in_use(trim=True) - self.weight - before, 0)

    def free_dropped(self) -> None:
        """At once, also what holds reference cycles and was frozen after an earlier trial, as bitsandbytes' layers."""
        gc.unfreeze()
        gc.collect()
        self.thawed = True

    def clear(self) -> None:
        self._values, self._weights, self._used = {}, {}, {}
        self.free_dropped()

    def _idle(self) -> list[Hashable]:
        return [key for key, trial in self._used.items() if trial <= self._trial - RECENT]

    @property
    def is_crowded(self) -> bool:
        return len(idle := self._idle()) > MOST_ENTRIES or sum(self._weights.get(key, 0) for key in idle) > MOST_BYTES

    def next_trial(self, evict: bool) -> None:
        for key in self._idle() if evict else ():
            del self._values[key], self._used[key]
            self._weights.pop(key, None)
        self._trial, self.thawed = self._trial + 1, False
