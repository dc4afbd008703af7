"""Chooses the trials of one cell on a proxy's rung, and at full size for as long as the proxy predicts.

Both classes are a `Guide`. All that they decide follows from the ledgers.
"""

import contextlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.proxy import drop_facts, drop_reasons
from orchestrator.core.records import Note
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.scoring.tolerance import in_units
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.models.columns import Array
from orchestrator.search.models.encoder import Encoder
from orchestrator.search.models.gaussian_process import one_thread
from orchestrator.search.outlook import Outlook
from orchestrator.search.proxy.forecast import Forecast, Lesson
from orchestrator.search.proxy.observations import cell_key, final_loss
from orchestrator.search.proxy.surface import Level, Surface, own_gap
from orchestrator.search.schedulers.base import Decision
from orchestrator.spec.space import Cell, Point, at_middle
from orchestrator.spec.sweep import PlannedCell, Spec

RESULTS_TO_JUDGE = 7  # and one more for each axis. Fewer cannot show that a rung is mere noise, or that it is done
CONFIRMING_RUNS = 2  # the predicted optimum and its rival. One run alone cannot show that a proxy misleads
REFUTED = 0.8  # the probability that the full size has nothing to do with the rungs, above which the proxy is dropped
# These two are the least and the most of the budget that the rungs leave for the full size.
LEAST_RESERVE = 0.5
MOST_RESERVE = 0.9
SMALLEST_LESSON = 0.15  # that another trial on a rung is run for, as a share of the tolerance
DEFAULT_TOLERANCE = 0.15  # as a share of the typical gap between two settings


class _Results(NamedTuple):
    """The trials of the cell at one cost that have an outcome."""

    cost: float
    points: list[Point]
    losses: list[float]


class _Assessment(NamedTuple):
    """What follows from all results so far."""

    surface: Surface
    forecast: Forecast


class _CellGuide:
    """What the guides of a rung and of the full size have in common: the cell's results, and the model of them."""

    def __init__(self, spec: Spec, planned: PlannedCell, trials: list[Candidate], cost: float) -> None:
        """`trials` is the cell's own list, which grows with the sweep. `cost` is that of one, in full runs."""
        self._spec = spec
        self._planned = planned
        self._cell = planned.cell
        self._trials = trials
        self._cost = cost
        self._results_to_judge = RESULTS_TO_JUDGE + len(planned.cell.dimensions())
        self._encoder = Encoder([planned.cell])
        self._latest: tuple[object, _Assessment] | None = None

    @cached_property
    def _cheaper_results(self) -> list[_Results]:
        """The cell's results on each rung below this sweep whose losses depend on the settings."""
        key = cell_key(self._cell)
        rungs = []
        for rung in self._spec.ladder.cheaper:
            results = _Results(cost=rung.cost, points=[], losses=[])
            for observation in rung.observations:
                point = self._cell.find(observation.values) if observation.cell == key else None
                if point is not None:
                    results.points.append(point)
                    results.losses.append(observation.loss)
            if self._shows_a_surface(results):
                rungs.append(results)
        return rungs

    def _shows_a_surface(self, results: _Results) -> bool:
        if len(set(results.losses)) < 2:
            return False
        if len(results.losses) < self._results_to_judge:
            return True
        with one_thread():
            return not self._fit([results]).is_mere_noise()

    def _fit(self, ladder: Sequence[_Results]) -> Surface:
        levels = [Level(cost, self._encode(points), numpy.array(losses)) for cost, points, losses in ladder]
        return Surface(levels, axis_count=len(self._cell.dimensions()))

    def _own_results(self) -> _Results:
        results = _Results(cost=self._cost, points=[], losses=[])
        for trial in self._trials:
            loss = None if trial.active else final_loss(trial.record, self._spec.settings.objective)
            if loss is not None:
                results.points.append(trial.spec.point)
                results.losses.append(loss)
        return results

    def _running_points(self) -> list[Point]:
        return [trial.spec.point for trial in self._trials if trial.active]

    def _assess(self, ladder: Sequence[_Results]) -> _Assessment:
        """Fit the model to the results of each level, of which the last is the full size. The latest fit is kept."""
        state = (len(self._trials), [results.losses for results in ladder])
        if self._latest and self._latest[0] == state:
            return self._latest[1]
        known = [point for results in ladder for point in results.points]
        known += [trial.spec.point for trial in self._trials]
        with one_thread():
            surface = self._fit(ladder)
            forecast = Forecast(
                surface=surface,
                cell=self._cell,
                encode=self._encode,
                is_allowed=self._is_allowed,
                known=known,
                seed=f"{self._spec.settings.search.seed} {len(known)}",
            )
        self._latest = (state, _Assessment(surface=surface, forecast=forecast))
        return self._latest[1]

    def _encode(self, points: Sequence[Point]) -> Array:
        """Return a row for each point, without the columns that are the same throughout the cell."""
        rows = self._encoder.rows(self._cell, points).reshape(len(points), self._encoder.width)
        return rows[:, 1 + len(self._cell.fixed) :]

    def _is_allowed(self, point: Point) -> bool:
        """Tell whether the spec's `where` lets a point run."""
        if not self._spec.document.where:
            return True
        with contextlib.suppress(SpecError):
            return self._spec.trial(self._cell, point) is not None
        return False


class RungGuide(_CellGuide):
    """Chooses the trials on a rung that tell most about the full-size optimum."""

    def __init__(self, spec: Spec, planned: PlannedCell, trials: list[Candidate], budget: Budget) -> None:
        assert spec.ladder.own_rung
        super().__init__(spec, planned, trials, cost=spec.ladder.own_rung["cost"])
        self._budget = budget

    @property
    def steers(self) -> bool:
        return True

    def review(self) -> Note | None:
        return None

    def outlook(self, cell: Cell) -> Outlook:
        return Outlook(spent_runs=self._cost * len(self._trials))

    def room(self) -> int:
        most_at_once = max(self._planned.size // 2, 2)  # so that later trials learn from earlier ones
        return most_at_once - len(self._running_points())

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if not open_cell or self.room() <= 0 or self._must_leave_the_budget():
            return None
        starts = [] if self._cheaper_results else [trial.point for trial in self._planned.given_starts]
        full_size = _Results(cost=1.0, points=[], losses=[])
        own = self._own_results()
        level = len(self._cheaper_results)
        surface, forecast = self._assess([*self._cheaper_results, own, full_size])
        with one_thread():
            lesson = forecast.most_informative(level, self._running_points())
        if self._is_not_worth_learning(lesson, own, surface.unit(level)):
            return None
        if not self._trials and not self._cheaper_results:
            starts.append(self._cell.draw(at_middle()))
        return Decision(points=(*starts, *lesson.points))

    def _is_not_worth_learning(self, lesson: Lesson, own: _Results, unit: float) -> bool:
        """Tell whether the optimum is so clear that another trial would change little beside the tolerance."""
        if len(own.losses) < self._results_to_judge or not own_gap(numpy.array(own.losses)):
            return False
        tolerance = self._spec.settings.search.tolerance
        worthwhile_gain = DEFAULT_TOLERANCE * unit if tolerance is None else in_units(tolerance, min(own.losses))
        return lesson.size < SMALLEST_LESSON * worthwhile_gain

    def _must_leave_the_budget(self) -> bool:
        """Tell whether another trial would leave too little of the budget for one full run in each cell."""
        if not self._budget:
            return False
        completed = [trial for trial in self._trials if trial.record.state == "completed"]
        shares = [self._budget.share_for_seconds(trial.spec, trial.record.seconds) for trial in completed]
        trial_share = min(shares, default=0.0)  # the quickest has waited least for imports and data
        reserve = trial_share / self._cost * len(self._spec.cells)
        reserve = min(max(reserve, LEAST_RESERVE), MOST_RESERVE)
        committed = trial_share * (len(self._running_points()) + 1)
        return self._budget.left_for_scope(self._trials, scope_share=1) - committed < reserve


class FullSizeGuide(_CellGuide):
    """Runs the predicted optimum and its best rivals, and gives the cell up if the proxy turns out not to predict."""

    def __init__(self, spec: Spec, planned: PlannedCell, trials: list[Candidate], history: History) -> None:
        super().__init__(spec, planned, trials, cost=1.0)
        self._notes = history.notes

    @property
    def steers(self) -> bool:
        return bool(self._cheaper_results) and not self._is_dropped

    @property
    def _is_dropped(self) -> bool:
        notes = (note for trial in self._trials for note in self._notes.get(trial.record.id, []))
        return bool(drop_reasons(notes, self._spec.ladder.rungs))

    def review(self) -> Note | None:
        reason = self._reason_to_drop() if self._trials and not self._is_dropped else None
        if reason is None:
            return None
        return Note(id=self._trials[-1].record.id, facts=drop_facts(reason, self._spec.ladder.rungs))

    def _reason_to_drop(self) -> str | None:
        """Return why the proxy is of no use in this cell, to follow "since", or None if it still is."""
        if not self._cheaper_results:
            return "its scores do not show which settings are better"
        objectives = self._spec.settings.objective
        ended = [trial for trial in self._trials if not trial.active]
        if any(score_trial(trial.record, objectives).breaks_constraints for trial in ended):
            return "its choice breaks objective.constraints at full size"
        losses = self._own_results().losses
        if len(ended) >= CONFIRMING_RUNS and min(losses, default=math.inf) == math.inf:
            return "its choices gave no score at full size"
        if len(losses) >= CONFIRMING_RUNS and self._assessment().surface.jump_probability > REFUTED:
            return "the full-size trials did not score as it predicted"
        return None

    def _assessment(self) -> _Assessment:
        return self._assess([*self._cheaper_results, self._own_results()])

    def room(self) -> int:
        """Return how many full runs may start. After the confirming ones, each waits for the results before it."""
        return max(CONFIRMING_RUNS - len(self._trials), 0 if self._running_points() else 1)

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if not open_cell:
            return None
        tried = [*self._own_results().points, *self._running_points()]
        with one_thread():
            points = self._assessment().forecast.most_promising(tried)
        return Decision(points=tuple(points))

    def outlook(self, cell: Cell) -> Outlook:
        own = self._own_results()
        best_loss = min(own.losses, default=math.inf)
        if len(own.losses) < CONFIRMING_RUNS or best_loss == math.inf:
            return Outlook(spent_runs=len(self._trials))
        surface, forecast = self._assessment()
        is_trusted = not self._reason_to_drop()
        with one_thread():
            expected_gain = forecast.regret_of_best(own.points) if is_trusted else None
        noise = max(surface.noise(surface.full_size - 1), DEFAULT_TOLERANCE) * surface.unit(surface.full_size)
        return Outlook(spent_runs=len(self._trials), best_loss=best_loss, expected_gain=expected_gain, noise=noise)
