"""Holds what is known of one run of a cached function, and tells whether running it again would give the same."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.trial import audit
from orchestrator.trial.randomness import RandomState
from orchestrator.trial.reads import Access, Collected
from orchestrator.worker.fingerprints.fingerprint import Fingerprint

MAX_FILES = 100  # more are a data set, which no trial rewrites and which would be slow to go through


class CallInputs(NamedTuple):
    """The value of each variable, and the stamp of each file, at the end of a call."""

    variables: dict[str, str | None]
    stamps: dict[str, str]

    @classmethod
    def of(cls, reads: Collected) -> "CallInputs":
        """Return the present state of what these reads name."""
        accesses = [read for read in reads if isinstance(read, Access)]
        names = [access.subject for access in accesses if access.kind == audit.ASKED]
        paths = [access.subject for access in accesses if access.kind == audit.OPENED]
        return cls(
            variables={name: os.environ.get(name) for name in names},
            stamps={path: _stamp(path) for path in paths} if len(paths) <= MAX_FILES else {},
        )

    def have_changed(self) -> bool:
        """Tell whether the call would now read anything else."""
        if any(os.environ.get(name) != value for name, value in self.variables.items()):
            return True
        return any(_stamp(path) != stamp for path, stamp in self.stamps.items())


def _stamp(path: str) -> str:
    try:
        return audit.stamp_of(os.stat(path))
    except OSError:
        return ""


@dataclass(eq=False, kw_only=True, slots=True)
class CachedCall:
    """What is known of one run of a cached function.

    Attributes:
        last_trial: The number of the last trial that used the value.
        is_reusable: Later trials may use the value.
        inner_calls: The cached calls within this one that drew random numbers or gave a value that can change. Each is
            mapped to whether that was the trial's first use of it.
        random_state_before: A hash of the random state before the call, if the call changed that state.
    """

    last_trial: int
    is_reusable: bool = False
    reads: Collected | None = None
    inputs: CallInputs | None = None
    inner_calls: "dict[CachedCall, bool]" = field(default_factory=dict)
    random_state_before: int | None = None
    random_state_after: RandomState | None = None


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class CachedEntry:
    """The value for one set of arguments. Only a value that can change has a fingerprint."""

    function_name: str
    call: CachedCall
    value: object = None
    fingerprint: Fingerprint | None = None
    is_from_import: bool = False

    def drop(self) -> None:
        """Let go of the value, so that the next call runs the function."""
        self.call.is_reusable = False
        self.call.last_trial = 0
        self.value = None
        self.fingerprint = None


def would_repeat(call: CachedCall, trial_number: int) -> bool:
    """Tell whether running an earlier trial's call now would give the same value and draw the same numbers."""
    if not call.is_reusable or (call.inputs and call.inputs.have_changed()):
        return False
    for inner, was_first_use in call.inner_calls.items():
        would_be_first_use = inner.last_trial != trial_number
        if not inner.is_reusable or (inner.random_state_after and would_be_first_use != was_first_use):
            return False
    return call.random_state_before is None or call.random_state_before == hash(RandomState.capture())
