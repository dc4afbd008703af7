"""Lets a recipe tell how large a trial is before it has run, for estimates, budgets and scaling laws."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from orchestrator.core.trial_record import TrialRecord

Lookup = Callable[[str], Any]  # gives the value of a dotted key, which has not been validated yet


class Sibling(NamedTuple):
    """A trial that has run, from which another trial's size can be worked out."""

    config: Mapping[str, Any]  # by dotted key
    metrics: Mapping[str, float]


class SizeModel:
    """Works out a trial's size from its keys. Each method returns None where the keys do not tell, as all do here.

    `values` is always a whole configuration, by dotted key.
    """

    def parameters(self, lookup: Lookup, sibling: Sibling | None) -> float | None:
        """Return the number of parameters that the trial will report."""
        return None

    def tokens(self, lookup: Lookup) -> float | None:
        """Return the number of tokens that the trial will have trained on at its end."""
        return None

    def workload(self, values: Mapping[str, Any]) -> Hashable:
        """Return a value that is equal for trials whose run times can be estimated from each other."""
        return None

    def steps(self, values: Mapping[str, Any], sibling: TrialRecord) -> tuple[int, int] | None:
        """Return the step at which the trial stops, and the number of steps that its schedule is laid out for.

        The first is smaller if the trial has a hard stop. `sibling` is a trial that has run, and so has measured the
        steps in an epoch and the tokens in a step.
        """
        return None

    def work(self, values: Mapping[str, Any], sibling: TrialRecord) -> float | None:
        """Return a number that is proportional to the FLOPs of a whole run, among trials of the sibling's workload."""
        return None
