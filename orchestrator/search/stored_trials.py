"""Finds the stored trials that lie inside a spec's space, and tells which of them are done."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.replicates import Replicate
from orchestrator.core.scoring.objective import scoring_rules
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.scoring.repeats import abandoned_repeat_ids, repeats_outside_top
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.core.values import canonical_json, flatten
from orchestrator.search.stored_searches import StoredSearches
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Branches, Cell, Point
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec

SEARCH_STOPPED = "search_stopped"  # in the verdict of a trial that was still paused when its cell's search stopped


class Member(NamedTuple):
    """A stored trial that lies inside the spec, with the form that the spec gives it now."""

    record: TrialRecord
    spec: TrialSpec

    def as_planned(self) -> TrialRecord:
        """Return the record with today's params and group. It is a copy if those differ from the stored ones.

        An axis may have been added, or fixed to one value, since the trial ran, and another seed may now be the first.
        """
        has_same_params = repr(self.record.params) == repr(self.spec.params)  # unlike `==`, this tells 1 from 1.0
        if has_same_params and self.record.group == self.spec.group:
            return self.record
        return replace(self.record, params=self.spec.params, group=self.spec.group)


class _Location(NamedTuple):
    """A position in the spec's space."""

    cell: Cell
    point: Point


def prune_verdict(settings: Settings) -> dict[str, object]:
    """Return the settings to store with a pruned trial. The trial reopens when they change."""
    objectives = scoring_rules(settings.objective)
    scheduler = settings.scheduler.model_dump(exclude_defaults=True, exclude={"name"})
    if settings.scheduler.name != "none":
        scheduler = {"name": settings.scheduler.name, **scheduler}
    return {"scheduler": scheduler, "objective": objectives}


def budget_verdict(settings: Settings) -> dict[str, object]:
    """Return the settings to store with a trial that was pruned for want of budget, which include the budget."""
    return prune_verdict(settings) | {"budget": _budget_limits(settings)}


def _budget_limits(settings: Settings) -> list[float | None]:
    return [settings.limits.device_hours, settings.limits.cost]


def _was_pruned_under(trial: TrialRecord, settings: Settings) -> bool:
    """Tell whether a pruned trial was judged by the present scheduler and objective, whatever else ended it."""
    rules = {name: value for name, value in (trial.verdict or {}).items() if name not in ("budget", SEARCH_STOPPED)}
    return rules == prune_verdict(settings)


def has_more_budget(trial: TrialRecord, settings: Settings) -> bool:
    """Tell whether the trial was pruned for want of a budget that has been raised since, with all else unchanged."""
    if trial.state != "pruned" or "budget" not in (trial.verdict or ()):
        return False
    limit_pairs = zip(trial.verdict["budget"], _budget_limits(settings), strict=True)
    is_raised = any(old_limit and (new_limit or math.inf) > old_limit for old_limit, new_limit in limit_pairs)
    return is_raised and _was_pruned_under(trial, settings)


def was_left_by_stop(trial: TrialRecord, settings: Settings) -> bool:
    """Tell whether the trial was pruned only because its cell's search stopped, with all else unchanged."""
    return trial.state == "pruned" and SEARCH_STOPPED in (trial.verdict or ()) and _was_pruned_under(trial, settings)


def is_done(trial: TrialRecord, settings: Settings) -> bool:
    """Tell whether a run under these settings would leave the trial as it is.

    A pruned trial reopens under another scheduler or objective, or a larger budget. One that ran out of time reopens
    under a longer `limits.trial_time`. A failed trial is tried again, unless it once ran to its end and only lacks the
    present objective: it would report the same again, and lose the results that it has.

    Without a scheduler, an open-ended search runs only its first trials whole, however many another has screened.
    """
    if trial.ledger_status.state == "completed" or trial.pruned_itself:
        return True
    if trial.state == "pruned":
        if settings.is_open_ended and trial.place >= settings.most_configurations:
            return True
        return _was_pruned_under(trial, settings) and not has_more_budget(trial, settings)
    if trial.state == "cancelled" and trial.reason == "trial_time":
        time_limit = settings.limits.trial_time
        # Its verdict is the time limit under which it was cancelled.
        return time_limit is not None and time_limit <= trial.verdict
    return trial.state in ENDED


def stored_configurations(spec: Spec, history: History) -> list[list[TrialSpec]]:
    """Return the spec's configurations that have a stored trial, in the order in which they ran.

    Each is a list of its first replicate, whether that is stored or not, followed by its stored repeats.

    Under `seeds.top`, the unfinished repeats of configurations outside the top are left out.

    As side effects, the spec's trials take over the ids of stored trials (`Spec.defer_to`), and the stored trials take
    their states under the spec's objectives (`History.judge_by`). The list is empty while the spec waits for the
    results of a sweep that it needs, since its trials are not the real ones yet.
    """
    spec.defer_to(history)
    history.judge_by(spec.settings.objective)
    if spec.provisional:
        return []
    configurations = _find_configurations(spec, history)
    if not spec.replicates.repeats_only_the_best:
        return configurations
    records = [member.as_planned() for member in members(configurations, history)]
    abandoned_ids = abandoned_repeat_ids(records, spec.settings.objective, spec.replicates)
    return [[trial for trial in trials if trial.id not in abandoned_ids] for trials in configurations]


def _find_configurations(spec: Spec, history: History) -> list[list[TrialSpec]]:
    """Return each configuration's first replicate and stored repeats. A trial is rebuilt until its id matches."""
    configurations: dict[str, list[TrialSpec]] = {}
    grid_cells = _GridCellIndex(spec)
    searched_cells = _SearchedCellIndex(spec)
    for record in history.trials.values():
        planned = grid_cells.find(record)
        if planned and planned.first.id == record.id:
            configurations.setdefault(planned.first.group, [planned.first])
            continue
        locations = [_Location(cell=planned.cell, point={})] if planned else searched_cells.locations(record)
        for location in locations:
            rebuilt = _rebuild(spec, record, location)
            if rebuilt:
                trials = configurations.setdefault(rebuilt.first.group, [rebuilt.first])
                if rebuilt.trial is not rebuilt.first:
                    rebuilt.trial.place = trials[0].place
                    trials.append(rebuilt.trial)
                break
    return list(configurations.values())


def expected_total(spec: Spec, records: Sequence[TrialRecord], searches: StoredSearches) -> int:
    """Return how many trials the sweep will have in the end, given the stored ones that lie inside the spec.

    That is `spec.total`, but for open-ended searches. Under `seeds.top` the stored repeats of configurations outside
    the top add to it, and so do those that a race or the winners of further cells are owed by now.
    """
    total = spec.total_with(searches.total)
    if spec.replicates.repeats_only_the_best:
        objectives = spec.settings.objective
        owed_repeats = sum(count - 1 for count in rank(records, objectives, spec.replicates).owed.values())
        total += max(owed_repeats - spec.final_repeats, 0) + len(
            repeats_outside_top(records, objectives, spec.replicates)
        )
    return spec.settings.limits.cap_trials(total)


def members(configurations: list[list[TrialSpec]], history: History) -> list[Member]:
    """Return the trials of these configurations that are stored."""
    return [
        Member(record=history.trials[trial.id], spec=trial)
        for trials in configurations
        for trial in trials
        if trial.id in history.trials
    ]


class _Rebuilt(NamedTuple):
    trial: TrialSpec
    first: TrialSpec  # the first replicate of its configuration, which may be the trial itself


def _rebuild(spec: Spec, record: TrialRecord, location: _Location) -> _Rebuilt | None:
    """Build the spec's trial at a location, as the record's replicate. Return None unless it has that id."""
    is_first = not spec.replicates.position_of(record)
    replicate = None if is_first else spec.replicates.replicate_of(record)
    try:
        trial = spec.trial(location.cell, location.point, replicate, record.place)
        first = trial if is_first else spec.trial(location.cell, location.point, None, record.place)
    except SpecError:
        return None
    if trial and first and trial.id == record.id:
        trial.group = first.group  # also where a key refers to the seed, so that the two differ in more than that
        return _Rebuilt(trial=trial, first=first)
    return None


class _GridCellIndex:
    """Finds the cell without a searched axis that a stored trial may lie in."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._cells = [planned for planned in spec.cells if not planned.cell.searched]
        self._by_first_id = {planned.first.id: planned for planned in self._cells}
        self._by_group = {planned.first.group: planned for planned in self._cells}
        self._by_repeat_id: dict[Replicate, dict[str, PlannedCell]] = {}  # for each replicate that has been looked up

    def find(self, record: TrialRecord) -> PlannedCell | None:
        """Return the record's cell, or None if it lies in none.

        A repeat is normally found by its group. If a key refers to the seed, its stored group may be another than
        today's, and only its id finds it.
        """
        planned = self._by_first_id.get(record.id) or self._by_group.get(record.group)
        if planned or not self._spec.replicates.position_of(record):
            return planned
        replicate = self._spec.replicates.replicate_of(record)
        if replicate not in self._by_repeat_id:
            self._by_repeat_id[replicate] = self._index_repeats(replicate)
        return self._by_repeat_id[replicate].get(record.id)

    def _index_repeats(self, replicate: Replicate) -> dict[str, PlannedCell]:
        """Return the cells by the id of their trial of this replicate."""
        cells = {}
        for planned in self._cells:
            with contextlib.suppress(SpecError):
                repeat = self._spec.trial(planned.cell, {}, replicate)
                if repeat:
                    cells[repeat.id] = planned
        return cells


class _SearchedCellIndex:
    """Finds the searched cells that a stored trial may lie in, by their grid values. Only the id can confirm one."""

    def __init__(self, spec: Spec) -> None:
        # The first trial of each cell, by the keys that tell it apart and then by the JSON of its values for them.
        self._first_trials: dict[tuple[str, ...], dict[str, list[TrialSpec]]] = {}
        for planned in spec.cells:
            if planned.cell.searched:
                keys = _identifying_keys(planned.first)
                values_json = canonical_json([planned.first.params[key] for key in keys])
                self._first_trials.setdefault(keys, {}).setdefault(values_json, []).append(planned.first)

    def locations(self, record: TrialRecord) -> Iterator[_Location]:
        """Yield the cells and points that the record may stand for, with the cells that match it best first."""
        if not self._first_trials:
            return
        values = flatten(record.config) | record.written

        def differing_grid_values(first: TrialSpec) -> int:
            return sum(values.get(key) != setting.value for key, setting in first.cell.fixed.items())

        for keys, by_values in self._first_trials.items():
            matching = by_values.get(canonical_json([values.get(key) for key in keys]), [])
            for first in sorted(matching, key=differing_grid_values):
                yield from _locations_in_cell(first, values)


def _identifying_keys(first: TrialSpec) -> tuple[str, ...]:
    """Return the grid keys whose values any stored trial of this trial's cell must have too.

    Only plain numbers and booleans count, since a path or a reference may be spelled in another way by now. Where
    variants are searched no key counts, since the keys that are active differ between the cell's trials.
    """
    cell = first.cell
    if any(isinstance(axis, Branches) for axis in cell.searched.values()):
        return ()
    keys = []
    for key, value in first.params.items():
        is_grid_value = key in cell.fixed and key not in cell.labels
        if is_grid_value and first.written[key] == value and type(value) in (int, float, bool):
            keys.append(key)
    return tuple(keys)


def _locations_in_cell(first: TrialSpec, values: Mapping[str, Any]) -> Iterator[_Location]:
    """Yield the points with these values in the cell of `first`, whose own point fills in any missing value."""
    cell = first.cell
    point = cell.find(values, lambda name, axis: first.point[name])
    if point is not None:
        yield _Location(cell=cell, point=point)
    # A variant may have been renamed, so each is tried in place of the stored one.
    for key, axis in cell.searched.items():
        if not isinstance(axis, Branches):
            continue
        for option in axis.choice.options:
            point = cell.find({**values, key: option.value})
            if point:
                yield _Location(cell=cell, point=point)
