"""Which stored trials lie inside a spec's space, and which of those are done."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.history import ENDED, TRIAL_TIME, History, TrialRecord
from orchestrator.core.values import canonical, flatten
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Branches, Point
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


@dataclass(slots=True)
class Candidate:
    """One configuration, as the trial of its first seed."""

    cell: int
    point: Point
    trial: TrialSpec
    place: int = 0
    repeats: list[TrialSpec] = field(default_factory=list)  # those that the store has


def prune_verdict(settings: Settings) -> Any:
    """What a prune was decided under. The trial reopens when this changes."""
    objectives = [objective.model_dump(exclude={"target"}, exclude_defaults=True) for objective in settings.objective]
    return {"scheduler": settings.scheduler.model_dump(exclude_defaults=True), "objective": objectives}


def is_done(trial: TrialRecord, settings: Settings) -> bool:
    if trial.state == "pruned":
        return bool(trial.verdict == prune_verdict(settings))
    if trial.state == "cancelled" and trial.reason == TRIAL_TIME:
        return settings.limits.trial_time is not None and settings.limits.trial_time <= trial.verdict
    return trial.state in ENDED


def stored_configurations(spec: Spec, history: History) -> list[Candidate]:
    """The configurations that have a stored trial, in the order in which they first ran."""
    found: dict[str, Candidate] = {}
    by_group = {x.first.group: index for index, x in enumerate(spec.cells) if not x.cell.searched}
    finder = _CellFinder(spec)
    for record in history.trials.values():
        if record.group in by_group:
            planned = spec.cells[by_group[record.group]]
            options: Iterator[tuple[int, Point]] = iter([(by_group[record.group], {})])
            if planned.first.id == record.id:
                found.setdefault(record.group, Candidate(by_group[record.group], {}, planned.first))
                continue
        else:
            options = finder.options(record)
        seed = record.seed if record.seed in spec.seeds else None
        for index, point in options:
            cell = spec.cells[index].cell
            try:
                trial = spec.trial(cell, point, seed, record.place)
                first = trial if seed is None or seed == spec.seeds[0] else spec.trial(cell, point)
            except SpecError:
                continue
            if trial and first and trial.id == record.id:
                candidate = found.setdefault(first.group, Candidate(index, point, first, record.place))
                candidate.repeats += [trial] if trial is not first else []
                break
    return list(found.values())


def members(spec: Spec, history: History) -> list[tuple[TrialRecord, TrialSpec]]:
    trials = (
        trial for candidate in stored_configurations(spec, history) for trial in (candidate.trial, *candidate.repeats)
    )
    return [(history.trials[trial.id], trial) for trial in trials if trial.id in history.trials]


class _CellFinder:
    """Narrows the searched cells by their grid values. The id has the last word."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.index: dict[tuple[str, ...], dict[str, list[int]]] = {}
        for number, planned in enumerate(spec.cells):
            if planned.cell.searched:
                # Only plain values of active keys: a path or a reference may be spelled in another way by now.
                first = planned.first
                keys = tuple(
                    key
                    for key, value in first.params.items()
                    if key in planned.cell.fixed
                    and key not in planned.cell.labels
                    and type(value) in (int, float, bool)
                )
                keys = () if any(isinstance(axis, Branches) for axis in planned.cell.searched.values()) else keys
                keys = tuple(key for key in keys if first.written[key] == first.params[key])
                self.index.setdefault(keys, {}).setdefault(canonical([first.params[x] for x in keys]), []).append(
                    number
                )

    def options(self, record: TrialRecord) -> Iterator[tuple[int, Point]]:
        values = {**flatten(record.config), **record.written} if self.index else {}
        for keys, cells in self.index.items():
            numbers = cells.get(canonical([values.get(key) for key in keys]), [])
            for number in sorted(numbers, key=lambda x: self._differences(x, values)):
                planned = self.spec.cells[number]
                start = planned.starts[0]
                point = planned.cell.find(values, lambda name, axis, start=start: start[name])  # type: ignore[misc]
                if point is not None:
                    yield number, point
                for key, axis in planned.cell.searched.items():  # a variant may have been renamed
                    for option in axis.choice.options if isinstance(axis, Branches) else ():
                        if other := planned.cell.find({**values, key: option.value}):
                            yield number, other

    def _differences(self, number: int, values: dict[str, Any]) -> int:
        return sum(values.get(key) != setting.value for key, setting in self.spec.cells[number].cell.fixed.items())
