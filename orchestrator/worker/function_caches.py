"""Lets the user's `functools.cache` and `lru_cache` stay filled between trials, so that no trial can tell.

On a new worker, a trial's first call with some arguments runs the function. So a value that an earlier trial left is
used only if running the function would give the same, and the trial is then credited with the call's reads and its
random draws. Otherwise the function runs again.
"""

import functools
import logging
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.trial.randomness import RandomState
from orchestrator.trial.reads import Reads
from orchestrator.worker.cached_calls import CachedCall, CachedEntry, CallInputs, would_repeat
from orchestrator.worker.fingerprints.fingerprint import SCALAR_TYPES, Fingerprint
from orchestrator.worker.fingerprints.libraries import LibraryGlobals
from orchestrator.worker.late_imports import LateImports
from orchestrator.worker.process_state import current_settings

# To follow a call takes longer than a quick function runs. So that ends once it has shown itself to be pure this often.
PURE_CALLS_TO_TRUST = 1000
QUICK_SECONDS = 0.001
DURING_IMPORT = -1  # stands for a trial's number while the user's file is being imported


@dataclass(slots=True)
class _Slot:
    """What the real cache holds. It cannot drop a single item, so an unusable entry is replaced within its slot."""

    entry: CachedEntry


class FunctionCaches:
    """All of the user's function caches that can outlive a trial. Making one patches `functools` permanently.

    Attributes:
        trial_number: Counts the trials from 1, and is DURING_IMPORT while the user's file is being imported.
        open_calls: The cached functions that are running now.
        watched_entries: The entries that later trials may use, and that have a fingerprint.
        valid_since: Only calls that this trial or a later one has used, or the import has made, can be used again.
        unreusable_names: The function of each entry that this trial made or changed, and that no later one can use.
    """

    def __init__(
        self, reads: Reads, libraries: LibraryGlobals, late_imports: LateImports, count_collectives: Callable[[], int]
    ) -> None:
        """`count_collectives` returns how many collective calls this rank has made with other ranks."""
        self.reads = reads
        self.libraries = libraries
        self.late_imports = late_imports
        self.count_collectives = count_collectives
        self.trial_number = DURING_IMPORT
        self.valid_since = 0
        self.open_calls: list[CachedCall] = []
        self.watched_entries: weakref.WeakSet[CachedEntry] = weakref.WeakSet()
        self.unreusable_names: list[str] = []
        self.real_lru_cache = functools.lru_cache
        functools.lru_cache = functools.wraps(self.real_lru_cache)(lambda *a, **k: self._lru_cache(*a, **k))  # type: ignore[assignment]
        # A recursive function now needs twice the frames for each level.
        sys.setrecursionlimit(2 * sys.getrecursionlimit())

    def _lru_cache(self, maxsize: Any = 128, typed: bool = False) -> Any:
        """Stand in for `functools.lru_cache`, which `functools.cache` calls too."""
        # A cache that a trial itself makes ends with it, or else it changes a global.
        if not self.late_imports.open_blocks or not self._is_called_by_user():
            return self.real_lru_cache(maxsize, typed)
        if callable(maxsize):  # it is used as a decorator without arguments
            return _FunctionCache(self, maxsize, self.real_lru_cache(typed=typed)).wrapper()
        real_decorator = self.real_lru_cache(maxsize, typed)
        return lambda function: _FunctionCache(self, function, real_decorator).wrapper()

    def _is_called_by_user(self) -> bool:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in (__name__, "functools"):
            frame = frame.f_back
        return self.libraries.is_users_file(frame.f_code.co_filename)

    def keep(self, entry: CachedEntry) -> None:
        """Let later trials use an entry, for as long as its value stays as it is now."""
        entry.call.is_reusable = True
        if not _is_scalar_or_tuple_of_them(entry.value):
            entry.fingerprint = Fingerprint([entry.value], self.libraries)
            self.watched_entries.add(entry)

    def drop_changed(self) -> bool:
        """Drop the values that have been changed in place. Return whether the import had cached one of them."""
        changed = [entry for entry in self.watched_entries if entry.fingerprint and entry.fingerprint.has_changed()]
        self._drop(changed)
        return any(entry.is_from_import for entry in changed)

    def drop_users_of(self, module_names: set[str]) -> None:
        """Drop the values that need a class or a function of one of these modules."""
        for entry in list(self.watched_entries):
            if entry.fingerprint and not entry.fingerprint.module_names.isdisjoint(module_names):
                self._drop([entry])

    def drop_all(self) -> None:
        """Drop all values that trials have cached."""
        self._drop([entry for entry in self.watched_entries if not entry.is_from_import])
        self.valid_since = self.trial_number + 1

    def _drop(self, entries: list[CachedEntry]) -> None:
        for entry in entries:
            entry.drop()
            self.watched_entries.discard(entry)
            self.unreusable_names.append(entry.function_name)


class _FunctionCache:
    """One cached function. The real `lru_cache` finds and evicts its entries."""

    def __init__(self, caches: FunctionCaches, function: Callable[..., object], real_decorator: Any) -> None:
        self._caches = caches
        self._function = function
        self._name = str(getattr(function, "__qualname__", type(function)))
        self._slot_for = real_decorator(self._new_slot)
        self._reruns = 0  # the real cache has counted these as hits
        self._settings_checked_in = 0  # the number of a trial
        self._is_pure = True  # no call has read or drawn anything, or rested on a value that can change
        self._followed_calls = 0
        self._followed_seconds = 0.0

    def wrapper(self) -> Callable[..., object]:
        """Return the function that takes the place of the user's. As a real function, it binds and pickles alike."""
        caches = self._caches

        def cached_function(*args: object, **kwargs: object) -> object:
            slot: _Slot = self._slot_for(*args, **kwargs)
            entry = slot.entry
            is_settled = entry.call.last_trial == caches.trial_number and not caches.late_imports.open_blocks
            if is_settled or self._reuse(entry):
                return entry.value
            self._reruns += 1
            entry.drop()
            slot.entry = self._new_slot(*args, **kwargs).entry
            return slot.entry.value

        functools.update_wrapper(cached_function, self._function)
        vars(cached_function).update(
            cache_info=self.cache_info,
            cache_clear=self.cache_clear,
            cache_parameters=self._slot_for.cache_parameters,
            _torchdynamo_inline=self._function,  # torch.compile looks through a real cache too
        )
        return cached_function

    def cache_info(self) -> object:
        """Return the numbers of hits and misses, as a real cache does."""
        info = self._slot_for.cache_info()
        return info._replace(hits=info.hits - self._reruns, misses=info.misses + self._reruns)

    def cache_clear(self) -> None:
        """Empty the cache and its statistics."""
        self._slot_for.cache_clear()
        self._reruns = 0

    def _new_slot(self, /, *args: object, **kwargs: object) -> _Slot:
        """Run the function, and return a slot with its value."""
        caches = self._caches
        call = CachedCall(last_trial=caches.trial_number)
        entry = CachedEntry(function_name=self._name, call=call, is_from_import=caches.trial_number == DURING_IMPORT)
        is_quick = self._followed_seconds < QUICK_SECONDS * self._followed_calls
        if self._is_pure and is_quick and self._followed_calls >= PURE_CALLS_TO_TRUST:
            reads_before = len(caches.reads.seen)
            entry.value = self._function(*args, **kwargs)
            call.reads = set(caches.reads.seen[reads_before:]) or None
            caches.keep(entry)
        else:
            checks_settings = self._settings_checked_in != caches.trial_number  # that takes milliseconds
            self._settings_checked_in = caches.trial_number
            following = _Following(caches, entry, checks_settings)
            with caches.reads.collecting() as seen, caches.late_imports.noticing_imports(), following:
                started = time.perf_counter()
                entry.value = self._function(*args, **kwargs)
                self._followed_seconds += time.perf_counter() - started
            self._followed_calls += 1
            call.reads = seen or None
            if seen and not entry.is_from_import and not following.has_made_collective_call():
                call.inputs = CallInputs.of(seen)
        if call.reads or call.random_state_after or call.inner_calls:
            self._is_pure = False
        _tell_outer_calls(caches, entry, is_first_use=True)
        return _Slot(entry)

    def _reuse(self, entry: CachedEntry) -> bool:
        """Give this trial all that running the function would have given it. Return False if that cannot be done."""
        caches = self._caches
        call = entry.call
        is_first_use = call.last_trial != caches.trial_number
        if is_first_use:
            was_dropped = call.last_trial < caches.valid_since and not entry.is_from_import
            if was_dropped or not would_repeat(call, caches.trial_number):
                return False
            if call.random_state_after:
                call.random_state_after.restore()
            for used in (call, *call.inner_calls):
                used.last_trial = caches.trial_number
        if call.reads:
            caches.reads.replay(call.reads)
        if entry.fingerprint:
            caches.late_imports.bring_back(entry.fingerprint.module_names)
        _tell_outer_calls(caches, entry, is_first_use)
        return True


class _Following:
    """A `with` block around one run of a cached function, which works out whether later trials may use its value."""

    def __init__(self, caches: FunctionCaches, entry: CachedEntry, checks_settings: bool) -> None:
        self._caches = caches
        self._entry = entry
        self._random_state = RandomState.capture()
        self._settings = current_settings() if checks_settings else None
        self._module_count = len(sys.modules)
        self._collectives = caches.count_collectives()

    def __enter__(self) -> None:
        self._caches.open_calls.append(self._entry.call)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        caches = self._caches
        entry = self._entry
        caches.open_calls.remove(entry.call)
        if error_type:
            return
        # A new worker would have what the import has cached too, so no trial has to repeat those calls.
        if not entry.is_from_import:
            random_state = RandomState.capture()
            if random_state != self._random_state:
                entry.call.random_state_before = hash(self._random_state)
                entry.call.random_state_after = random_state
            if self._must_run_in_each_trial():
                caches.unreusable_names.append(entry.function_name)
                return
        caches.keep(entry)

    def has_made_collective_call(self) -> bool:
        """Tell whether other ranks took part. One rank alone must then never decide to run the call again."""
        return self._caches.count_collectives() != self._collectives

    def _must_run_in_each_trial(self) -> bool:
        """Tell whether the call has an effect that is undone after the trial, or that all ranks must have together."""
        value = self._entry.value
        if value is None or isinstance(value, logging.Logger):  # it was called to set something up
            return True
        if self._entry.call.random_state_after and self.has_made_collective_call():
            return True
        has_imported = len(sys.modules) != self._module_count  # libraries change settings when they are imported
        return self._settings is not None and not has_imported and current_settings() != self._settings


def _is_scalar_or_tuple_of_them(value: object) -> bool:
    items = value if type(value) is tuple else (value,)
    return SCALAR_TYPES.issuperset(map(type, items))


def _tell_outer_calls(caches: FunctionCaches, entry: CachedEntry, is_first_use: bool) -> None:
    """Note in the cached calls that are running now that they rest on this entry."""
    call = entry.call
    is_notable = call.random_state_after or (entry.fingerprint and not entry.fingerprint.is_constant)
    for outer in caches.open_calls[-1:]:
        for inner, was_first_use in call.inner_calls.items():
            outer.inner_calls.setdefault(inner, was_first_use and is_first_use)
        if is_notable:
            outer.inner_calls.setdefault(call, is_first_use)
