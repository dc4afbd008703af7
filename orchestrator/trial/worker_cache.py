"""Holds the objects that a worker keeps for later trials, and measures the memory that they take."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, Protocol

import psutil

RECENT_TRIALS = 2  # an entry that one of the last so many trials has used is never evicted
MAX_IDLE_BYTES = 2**30  # the other entries are evicted once they pass either limit
MAX_IDLE_ENTRIES = 1000


def memory_in_use(trim: bool = False) -> int:
    """Return this process's private bytes, with its tensors on a GPU. `trim` first returns freed ones to the system."""
    if trim:
        malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
        if malloc_trim:
            malloc_trim(0)
    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0) + (device_memory_in_use() or 0))


def device_memory_in_use() -> int | None:
    """Return the bytes of this process's tensors on a GPU, or None if it has not used one."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.memory_allocated()) if torch and torch.cuda.is_initialized() else None


class CacheEntry(Protocol):
    """A built value, with whatever else is known of its build."""

    @property
    def value(self) -> object:
        """The object that trials are given."""


class ValueFingerprint(Protocol):
    """The state of a cached value when it was built, and the names of the modules that it needs."""

    module_names: set[str]

    def has_changed(self) -> bool:
        """Tell whether the value has been changed in place."""


class WorkerCache:
    """The objects behind `trial.cached`, by key.

    Attributes:
        gc_unfrozen: This trial has unfrozen the garbage collector's objects, so the worker must freeze them again.
        take_fingerprint: Is set for a user's function, whose values are dropped once a trial has changed them. It is
            given a key and its value.
        require_modules: Is called with the names of the modules that a value needs, whenever that is used.
        dropped_keys: The texts of the keys that this trial has made unusable.
    """

    def __init__(self) -> None:
        self.gc_unfrozen = False
        self.take_fingerprint: Callable[[Hashable, object], ValueFingerprint] | None = None
        self.require_modules: Callable[[set[str]], object] = lambda names: None
        self.dropped_keys: list[str] = []
        self._fingerprints: dict[Hashable, ValueFingerprint] = {}
        self._values: dict[Hashable, Any] = {}
        self._sizes: dict[Hashable, int] = {}  # as `memory_in_use` has measured them
        self._stated_sizes: dict[Hashable, int] = {}
        self._last_used_by: dict[Hashable, int] = {}
        self._trial_number = 0
        self._keys_on_device: set[Hashable] = set()
        self._model_settings: object = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def __setitem__(self, key: Hashable, entry: CacheEntry) -> None:
        self._values[key] = entry
        if self.take_fingerprint:
            self._fingerprints[key] = self.take_fingerprint(key, entry.value)
        self._last_used_by[key] = self._trial_number

    def __getitem__(self, key: Hashable) -> Any:
        self._last_used_by[key] = self._trial_number
        if key in self._fingerprints:
            self.require_modules(self._fingerprints[key].module_names)
        return self._values[key]

    def entries_by_age(self) -> list[tuple[Hashable, Any]]:
        """Return each key with its entry, the least recently used first. That does not count as a use."""
        return sorted(self._values.items(), key=lambda item: self._last_used_by[item[0]])

    def drop(self, keys: Collection[Hashable]) -> None:
        """Drop these entries, and free their memory at once."""
        for key in keys:
            self._remove(key)
        if keys:
            self.free_dropped()

    def mark_on_device(self, key: Hashable) -> None:
        """Note that an entry holds a model in a device's memory, which a trial with another model needs for itself."""
        self._keys_on_device.add(key)

    def free_device(self, except_for: Hashable = None) -> None:
        """Drop the entries that are marked as being on the device."""
        self.drop(self._keys_on_device - {except_for})

    def expect_model(self, settings: object) -> None:
        """Free the device before a trial, unless these settings of its model equal those of the previous trial."""
        if settings != self._model_settings:
            self.free_device()
        self._model_settings = settings

    def drop_changed(self) -> None:
        """Drop the values that have been changed in place."""
        self._drop_where(lambda fingerprint: fingerprint.has_changed())

    def drop_users_of(self, module_names: set[str]) -> None:
        """Drop the values that need a class or a function of one of these modules."""
        self._drop_where(lambda fingerprint: not fingerprint.module_names.isdisjoint(module_names))

    def drop_all(self) -> None:
        """Drop all values of a user's function."""
        self._drop_where(lambda fingerprint: True)

    def _drop_where(self, is_unusable: Callable[[ValueFingerprint], bool]) -> None:
        for key, fingerprint in list(self._fingerprints.items()):
            if is_unusable(fingerprint):
                self._remove(key)
                self.dropped_keys.append(repr(key))

    def _remove(self, key: Hashable) -> None:
        del self._values[key]
        del self._last_used_by[key]
        self._sizes.pop(key, None)
        self._stated_sizes.pop(key, None)
        self._fingerprints.pop(key, None)
        self._keys_on_device.discard(key)

    @property
    def total_bytes(self) -> int:
        """The memory that all entries take."""
        return sum(self._size(key) for key in self._values)

    @property
    def private_bytes(self) -> int:
        """The part of `total_bytes` that `memory_in_use` counts."""
        return sum(self._sizes.get(key, 0) for key in self._values)

    def state_size(self, key: Hashable, size: int) -> None:
        """Note that an entry takes at least so many bytes. Measuring misses those that are mapped from files."""
        self._stated_sizes[key] = size

    def _size(self, key: Hashable) -> int:
        return max(self._sizes.get(key, 0), self._stated_sizes.get(key, 0))

    @contextlib.contextmanager
    def measuring(self, key: Hashable) -> Iterator[None]:
        """Record the memory that the block adds to the process as the key's size, less any entries built within it."""
        before = self._memory_outside_cache()
        yield
        self._sizes[key] = max(self._memory_outside_cache() - before, 0)

    def _memory_outside_cache(self) -> int:
        return memory_in_use(trim=True) - self.private_bytes

    def free_dropped(self) -> None:
        """Free at once what has been taken out of a cached object.

        That includes reference cycles that were frozen after an earlier trial, such as bitsandbytes' layers.
        """
        gc.unfreeze()
        gc.collect()
        self.gc_unfrozen = True

    def clear(self) -> None:
        """Drop every entry, and free its memory."""
        self._values = {}
        self._fingerprints = {}
        self._sizes = {}
        self._stated_sizes = {}
        self._last_used_by = {}
        self._keys_on_device = set()
        self.free_dropped()

    @property
    def is_crowded(self) -> bool:
        """Whether the entries that recent trials have not used are many or large enough to be evicted."""
        idle_keys = self._idle_keys()
        idle_bytes = sum(self._size(key) for key in idle_keys)
        return len(idle_keys) > MAX_IDLE_ENTRIES or idle_bytes > MAX_IDLE_BYTES

    def next_trial(self, evict: bool) -> None:
        """Move on to the worker's next trial. With `evict`, first drop the entries that recent trials have not used."""
        if evict:
            for key in self._idle_keys():
                self._remove(key)
        self._trial_number += 1
        self.dropped_keys = []
        self.gc_unfrozen = False

    def _idle_keys(self) -> list[Hashable]:
        """Return the keys that none of the last RECENT_TRIALS trials has used."""
        return [key for key, number in self._last_used_by.items() if number <= self._trial_number - RECENT_TRIALS]
