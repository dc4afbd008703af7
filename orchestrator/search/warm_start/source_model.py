"""A model of another search's results, in that search's own axes and by rank, so that its scale does not matter."""

import contextlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import canonical_json, flatten, is_number, to_plain
from orchestrator.search.models import curves
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array, Columns, Values
from orchestrator.spec.axes import Choice, Interval, Searched
from orchestrator.spec.space import Cell, Point, at_random, key_of
from orchestrator.spec.trials import TrialSpec

LEADERS = 4
LEAST_GROUP = 4  # trials, on average, for the source's own cells to be ranked apart


class Source:
    def __init__(self, values: list[Values], scores: Array, whole: bool, firsts: Mapping[Cell, TrialSpec]) -> None:
        self.whole = whole  # whether any of its trials ran to the end
        self._columns, self._firsts = Columns(values), firsts
        self._best = [values[at] for at in scores.argsort(kind="stable")[:LEADERS]]
        self._fixed: dict[Cell, Values] = {}
        rows, kept = self._columns.rows(values), gp.thinned(scores)
        self._tried = {row.tobytes(): score for row, score in zip(rows, scores, strict=True)}
        data = gp.Inputs(rows[kept], numpy.ones((len(kept), 1)))
        settings = gp.fit_hyperparameters(data, scores[kept], gp.LEVEL)
        self._model = gp.GaussianProcess(data, scores[kept], settings, gp.LEVEL)

    def _beside(self, cell: Cell) -> Values:
        """For what it varied and this cell does not search: the cell's value if that was tried, else the nearest."""
        if cell not in self._fixed:
            first = self._firsts.get(cell)
            ours = flatten(first.shown()) | first.written if first else {}
            found = {key: self._columns.nearest(key, ours.get(key), x) for key, x in self._best[0].items()}
            self._fixed[cell] = found
        return self._fixed[cell]

    def predict(self, places: Sequence[tuple[Cell, Values]]) -> Array:
        """Normal scores, of which lower is better. Zero where it knows nothing."""
        rows = self._columns.rows([{**self._beside(cell), **values} for cell, values in places])
        means = self._model.mean(gp.Inputs(rows, numpy.ones((len(rows), 1))))
        return numpy.array([self._tried.get(row.tobytes(), mean) for row, mean in zip(rows, means, strict=True)])

    def leaders(self, cell: Cell) -> list[Point]:
        """Its best, each as near as the cell's axes allow."""
        return [_nearest_point(cell, values, random.Random(at)) for at, values in enumerate(self._best)]


def _nearest_point(cell: Cell, values: Values, generator: random.Random) -> Point:
    def pick(name: str, axis: Searched) -> Any:
        value = values.get(key_of(name), ...)
        if isinstance(axis, Choice):
            with contextlib.suppress(KeyError, TypeError):
                return axis.positions[canonical_json(value)]
            if is_number(value) and all(is_number(option.value) for option in axis.options):
                return min(range(len(axis.options)), key=lambda at: abs(axis.options[at].value - value))
        elif is_number(value) and isinstance(axis, Interval) and abs(value) < 1e300:
            return axis.nearest(value)
        elif axis.position(value) is not None:
            return value
        return at_random(generator)(name, axis)

    return cell.draw(pick)


def searched_values(cell: Cell, point: Point) -> Values:
    axes = cell.dimensions()
    return {
        key_of(name): to_plain(axis.options[x].value) if isinstance(axis := axes[name], Choice) else x
        for name, x in point.items()
    }


def fit(records: Sequence[TrialRecord], objective: Objective, firsts: Mapping[Cell, TrialSpec]) -> Source | None:
    """None unless it has results that differ, on an axis that is searched here."""
    scored = [x for x in (score_trial(record, [objective]) for record in records) if not x.was_mutated]
    scored = [x for x in scored if x.trial.state == "diverged" or (x.losses and x.trial.state != "failed")]
    searched = {key_of(name) for cell in firsts for name in cell.dimensions()}
    values: list[Values] = [item.trial.written for item in scored]
    if not searched.intersection(Columns(values).keys):
        return None
    losses = numpy.array([x.losses[0] if x.losses and not x.tier else numpy.inf for x in scored])
    starts = [[point.losses[0] for point in LearningCurve([objective], x.trial.reports[:9]).points] for x in scored]
    if not (stuck := numpy.array(curves.stuck(starts, losses.tolist())))[losses.argmin()]:
        losses[stuck] = numpy.inf
    groups: dict[str, list[int]] = {}
    for at, own in enumerate(values):
        groups.setdefault(canonical_json({key: x for key, x in own.items() if key not in searched}), []).append(at)
    scores = gp.normal_scores(losses)
    for members in groups.values() if len(values) >= LEAST_GROUP * len(groups) else ():
        scores[members] = gp.normal_scores(losses[members])
    whole = any(item.trial.state == "completed" for item in scored)
    return Source(values, scores, whole, firsts) if scores.any() else None
