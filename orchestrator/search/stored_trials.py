"""Which stored trials lie inside a spec's space, and which of those are done."""

import math
from collections.abc import Iterator
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.core.values import canonical_json, flatten
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Branches, Cell, Point
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


def prune_verdict(settings: Settings) -> Any:
    """What a prune was decided under. The trial reopens when this changes."""
    objectives = [objective.model_dump(exclude={"target"}, exclude_defaults=True) for objective in settings.objective]
    return {"scheduler": settings.scheduler.model_dump(exclude_defaults=True), "objective": objectives}


def budget_verdict(settings: Settings) -> Any:
    """The same, where a larger budget might have let it go on."""
    return prune_verdict(settings) | {"budget": [settings.limits.device_hours, settings.limits.cost]}


def has_more_budget(trial: TrialRecord, settings: Settings) -> bool:
    """Whether it was pruned for want of a budget that has been raised since, and for nothing else."""
    if trial.state != "pruned" or "budget" not in (trial.verdict or ()):
        return False
    now = budget_verdict(settings)
    raised = any(
        old and (new or math.inf) > old for old, new in zip(trial.verdict["budget"], now["budget"], strict=True)
    )
    return raised and trial.verdict | {"budget": now["budget"]} == now


def is_done(trial: TrialRecord, settings: Settings) -> bool:
    if trial.state == "pruned":
        rules = {name: value for name, value in (trial.verdict or {}).items() if name != "budget"}
        return rules == prune_verdict(settings) and not has_more_budget(trial, settings)
    if trial.state == "cancelled" and trial.reason == "trial_time":
        return settings.limits.trial_time is not None and settings.limits.trial_time <= trial.verdict
    return trial.state in ENDED


def stored_configurations(spec: Spec, history: History) -> list[list[TrialSpec]]:
    """Those with a stored trial, in the order in which they ran: each as its first seed, and its stored repeats."""
    spec.defer_to(history)
    found: dict[str, list[TrialSpec]] = {}
    grid = {x.first.group: x for x in spec.cells if not x.cell.searched}
    finder = _CellFinder(spec)
    for record in () if spec.provisional else history.trials.values():
        planned = grid.get(record.group)
        if planned and planned.first.id == record.id:
            found.setdefault(record.group, [planned.first])
            continue
        seed = record.seed if record.seed in spec.seeds else None
        for cell, point in [(planned.cell, {})] if planned else finder.options(record):
            try:
                trial = spec.trial(cell, point, seed, record.place)
                first = trial if seed is None or seed == spec.seeds[0] else spec.trial(cell, point, None, record.place)
            except SpecError:
                continue
            if trial and first and trial.id == record.id:
                trials = found.setdefault(first.group, [first])
                if trial is not first:
                    trial.place = trials[0].place
                    trials.append(trial)
                break
    return list(found.values())


def members(configurations: list[list[TrialSpec]], history: History) -> list[tuple[TrialRecord, TrialSpec]]:
    return [(history.trials[x.id], x) for trials in configurations for x in trials if x.id in history.trials]


class _CellFinder:
    """Narrows the searched cells by their grid values. The id has the last word."""

    def __init__(self, spec: Spec) -> None:
        self.index: dict[tuple[str, ...], dict[str, list[TrialSpec]]] = {}
        for first in (planned.first for planned in spec.cells if planned.cell.searched):
            cell, params = first.cell, first.params
            # Only plain values of active keys: a path or a reference may be spelled in another way by now.
            keys = tuple(
                x for x in params if x in cell.fixed and x not in cell.labels and first.written[x] == params[x]
            )
            keys = tuple(key for key in keys if type(params[key]) in (int, float, bool))
            keys = () if any(isinstance(axis, Branches) for axis in cell.searched.values()) else keys
            self.index.setdefault(keys, {}).setdefault(canonical_json([params[x] for x in keys]), []).append(first)

    def options(self, record: TrialRecord) -> Iterator[tuple[Cell, Point]]:
        values = {**flatten(record.config), **record.written} if self.index else {}
        for keys, by_values in self.index.items():
            firsts = by_values.get(canonical_json([values.get(key) for key in keys]), [])
            for first in sorted(firsts, key=lambda x: sum(values.get(k) != v.value for k, v in x.cell.fixed.items())):
                cell = first.cell
                if (point := cell.find(values, lambda name, axis, start=first.point: start[name])) is not None:  # type: ignore[misc]
                    yield cell, point
                for key, axis in cell.searched.items():  # a variant may have been renamed
                    for option in axis.choice.options if isinstance(axis, Branches) else ():
                        if other := cell.find({**values, key: option.value}):
                            yield cell, other
