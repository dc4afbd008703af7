"""Finds the axes whose values all gave identical curves, so that none of those values has won."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from orchestrator.core.scoring.curve import have_identical_curves
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.stored_axes import Dimension
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json


def tied_axes(
    records: Iterable[TrialRecord], axes: Sequence[Dimension], objectives: Sequence[Objective]
) -> dict[str, list[Any]]:
    """Return the values of each tied axis, by its key.

    An axis is tied if the completed trials that differ only in it have identical curves, and each of its values is
    among those trials. A search of several axes has no such trials, so its axes are tied if all of them together are.
    """
    trials = _Trials([record for record in records if record.reports and not record.changes], axes, objectives)
    keys = list(dict.fromkeys(axis.key for axis in axes if axis.varies))
    values = {key: trials.values_of(key) for key in keys}
    varied = [key for key in keys if len(values[key]) > 1]
    tied = [key for key in varied if trials.are_tied_in([key])]
    searched = list(dict.fromkeys(axis.key for axis in axes if axis.key in varied and not axis.makes_cells))
    if len(searched) > 1 and trials.are_tied_in(searched):
        tied = [key for key in varied if key in tied or key in searched]
    return {key: values[key] for key in tied}


def keys_set_by(keys: Collection[str], axes: Sequence[Dimension]) -> set[str]:
    """Return these keys of axes, with the keys that their variants set to one value."""
    fixed_by_variants = [
        axis.key for axis in axes if not axis.varies and any(parent.axis_key in keys for parent in axis.parents)
    ]
    return {*keys, *fixed_by_variants}


class _Trials:
    """The trials of a sweep that have reported, for comparing those that differ only in some keys."""

    def __init__(self, records: list[TrialRecord], axes: Sequence[Dimension], objectives: Sequence[Objective]) -> None:
        self._records = records
        self._axes = axes
        self._objectives = objectives
        self._value_texts = {
            record.id: {key: exact_json(value) for key, value in record.params.items()} for record in records
        }

    def values_of(self, key: str) -> list[Any]:
        """Return the distinct values that the trials have for a key."""
        by_text = {
            self._value_texts[record.id][key]: record.params[key] for record in self._records if key in record.params
        }
        return list(by_text.values())

    def are_tied_in(self, keys: Collection[str]) -> bool:
        """Tell whether trials that differ only in these keys ran alike, and whether that shows for all their values."""
        ignored = keys_set_by(keys, self._axes)
        first_by_rest: dict[Hashable, TrialRecord] = {}
        compared: set[Hashable] = set()
        tried: set[Hashable] = set()
        for record in self._records:
            values = self._values(record, keys)
            tried |= values
            if not values or record.state not in ("completed", "diverged"):
                continue
            rest = frozenset(item for item in self._value_texts[record.id].items() if item[0] not in ignored)
            first = first_by_rest.setdefault((rest, None if "seed" in ignored else record.seed), record)
            if first is record or first.state == record.state == "diverged":
                continue
            if not have_identical_curves(first, record, self._objectives):
                return False
            compared |= values | self._values(first, keys)
        return compared == tried

    def _values(self, record: TrialRecord, keys: Collection[str]) -> set[Hashable]:
        texts = self._value_texts[record.id]
        return {(key, texts[key]) for key in keys if key in texts}
