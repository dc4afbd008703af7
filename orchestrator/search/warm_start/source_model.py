"""Models another search's results, in that search's own axes and by rank, so that its scale does not matter."""

import contextlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.standing import ScoredTrial, Tier, score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import canonical_json, flatten, is_number, to_plain
from orchestrator.search.models import curves
from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array, Columns, Values, is_usable_number
from orchestrator.spec.axes import Choice, Interval, Searched
from orchestrator.spec.space import Cell, Point, at_random, key_of
from orchestrator.spec.trials import TrialSpec

LEADER_COUNT = 4
MIN_TRIALS_PER_GROUP = 4  # on average, for the source's own cells to be ranked apart
EARLY_REPORTS = 9  # of a trial, that are read to see whether it is stuck


class SourceModel:
    """Predicts how a source, which is an earlier sweep or another cell, would rank this search's points.

    Attributes:
        has_completed_run: Whether any of the source's trials ran to its end.
    """

    def __init__(
        self, values: Sequence[Values], scores: Array, has_completed_run: bool, first_trials: Mapping[Cell, TrialSpec]
    ) -> None:
        """Fit the model to the params (`values`) and the normal scores of the source's trials.

        `first_trials` has the first trial of each searched cell of this sweep, for the values that the cell fixes.
        """
        self.has_completed_run = has_completed_run
        self._first_trials = first_trials
        self._columns = Columns(values)
        self._best_values = [values[index] for index in scores.argsort(kind="stable")[:LEADER_COUNT]]
        self._base_values_by_cell: dict[Cell, Values] = {}

        rows = self._columns.rows(values)
        self._score_by_row = {row.tobytes(): score for row, score in zip(rows, scores, strict=True)}
        kept = gp.subsample(scores)
        data = _with_intercept(rows[kept])
        prior = [gp.INTERCEPT_PRIOR]
        hyperparameters = gp.fit_hyperparameters(data, scores[kept], prior)
        self._model = gp.GaussianProcess(data, scores[kept], hyperparameters, prior)

    def predict(self, points: Sequence[tuple[Cell, Values]]) -> Array:
        """Return a normal score for each cell with its searched values. Lower is better, and zero is unknown.

        A point that the source has tried gets the score that it had there.
        """
        rows = self._columns.rows([{**self._base_values(cell), **values} for cell, values in points])
        means = self._model.mean(_with_intercept(rows))
        return numpy.array([self._score_by_row.get(row.tobytes(), mean) for row, mean in zip(rows, means, strict=True)])

    def leaders(self, cell: Cell) -> list[Point]:
        """Return the source's best points, best first, each moved to the nearest that the cell's axes allow."""
        return [_nearest_point(cell, values, random.Random(rank)) for rank, values in enumerate(self._best_values)]

    def _base_values(self, cell: Cell) -> Values:
        """Return values for the source's axes that the cell does not search.

        Each is the cell's own value, brought within what the source has tried, or else that of the source's winner.
        """
        if cell not in self._base_values_by_cell:
            first = self._first_trials.get(cell)
            cell_values = flatten(first.shown()) | first.written if first else {}
            self._base_values_by_cell[cell] = {
                key: self._columns.nearest(key, cell_values.get(key), default=winning_value)
                for key, winning_value in self._best_values[0].items()
            }
        return self._base_values_by_cell[cell]


def _with_intercept(rows: Array) -> gp.Inputs:
    return gp.Inputs(rows=rows, features=numpy.ones((len(rows), 1)))


def _nearest_point(cell: Cell, values: Values, generator: random.Random) -> Point:
    """Return the cell's point that is nearest to these values. An axis on which none is near is drawn at random."""

    def pick(name: str, axis: Searched) -> object:
        key = key_of(name)
        coordinate = _nearest_coordinate(axis, values[key]) if key in values else None
        return at_random(generator)(name, axis) if coordinate is None else coordinate

    return cell.draw(pick)


def _nearest_coordinate(axis: Searched, value: Any) -> object:
    """Return the coordinate on the axis that is nearest to the value, or None if they cannot be compared."""
    if isinstance(axis, Choice):
        with contextlib.suppress(KeyError, TypeError):
            return axis.positions[canonical_json(value)]
        option_values = [option.value for option in axis.options]
        if is_number(value) and all(map(is_number, option_values)):
            return min(range(len(option_values)), key=lambda index: abs(option_values[index] - value))
        return None
    if isinstance(axis, Interval) and is_usable_number(value):
        return axis.nearest(value)
    return None if axis.position(value) is None else value


def searched_values(cell: Cell, point: Point) -> Values:
    """Return a point's values by dotted key, with each choice's option in place of its index."""
    axes = cell.dimensions()
    values = {}
    for name, coordinate in point.items():
        axis = axes[name]
        values[key_of(name)] = to_plain(axis.options[coordinate].value) if isinstance(axis, Choice) else coordinate
    return values


def fit_source_model(
    records: Sequence[TrialRecord], objective: Objective, first_trials: Mapping[Cell, TrialSpec]
) -> SourceModel | None:
    """Fit a model to a source's trials.

    Return None if there is nothing to learn: the source varied no key that this sweep searches, or all its trials tie.
    """
    trials = [scored for scored in (score_trial(record, [objective]) for record in records) if _is_informative(scored)]
    values = [scored.trial.written for scored in trials]
    searched_keys = {key_of(name) for cell in first_trials for name in cell.dimensions()}
    if searched_keys.isdisjoint(Columns(values).keys):
        return None
    scores = _scores_within_groups(_losses_to_model(trials, objective), values, searched_keys)
    if not scores.any():
        return None
    has_completed_run = any(scored.trial.state == "completed" for scored in trials)
    return SourceModel(values, scores, has_completed_run, first_trials)


def _is_informative(scored: ScoredTrial) -> bool:
    """Tell whether the trial's result says something about its params."""
    return not scored.was_mutated and (scored.may_win or scored.tier is Tier.DIVERGED)


def _losses_to_model(trials: Sequence[ScoredTrial], objective: Objective) -> Array:
    """Return each trial's loss. It is infinite for one that diverged, and for stuck ones unless the best is stuck."""
    losses = numpy.array([scored.losses[0] if scored.losses and scored.may_win else numpy.inf for scored in trials])
    early_curves = []
    for scored in trials:
        curve = LearningCurve([objective], scored.trial.reports[:EARLY_REPORTS])
        early_curves.append([point.losses[0] for point in curve.points])
    is_stuck = numpy.array(curves.stuck(early_curves, losses.tolist()))
    if not is_stuck[losses.argmin()]:
        losses[is_stuck] = numpy.inf
    return losses


def _scores_within_groups(losses: Array, values: Sequence[Values], searched_keys: set[str]) -> Array:
    """Return the losses as normal scores, ranked among trials that agree in all that this sweep does not search.

    If such groups are too small, all trials are ranked together.
    """
    groups: dict[str, list[int]] = {}
    for index, trial_values in enumerate(values):
        unsearched = {key: value for key, value in trial_values.items() if key not in searched_keys}
        groups.setdefault(canonical_json(unsearched), []).append(index)
    scores = gp.normal_scores(losses)
    if len(values) >= MIN_TRIALS_PER_GROUP * len(groups):
        for indices in groups.values():
            scores[indices] = gp.normal_scores(losses[indices])
    return scores
