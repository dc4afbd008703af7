"""Chooses the trials of one cell on a rung of a proxy."""

import numpy

from orchestrator.core.records import Note
from orchestrator.core.scoring.tolerance import in_units
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.models.gaussian_process import one_thread
from orchestrator.search.outlook import Outlook
from orchestrator.search.proxy.evidence import CellEvidence, default_tolerance
from orchestrator.search.proxy.forecast import Lesson
from orchestrator.search.proxy.surface import Surface, own_gap
from orchestrator.search.schedulers.base import Decision
from orchestrator.spec.space import Cell, Point, at_middle
from orchestrator.spec.sweep import PlannedCell, Spec

# These two are the least and the most of the budget that the rungs leave for the full size.
LEAST_RESERVE = 0.5
MOST_RESERVE = 0.9
SMALLEST_LESSON = 0.15  # that another trial on a rung is run for, as a share of the tolerance


class RungGuide:
    """A `Guide` that chooses the trials which tell most about the full-size optimum."""

    def __init__(self, spec: Spec, planned: PlannedCell, trials: list[Candidate], budget: Budget) -> None:
        assert spec.ladder.own_rung
        self._tolerance = spec.settings.search.tolerance
        self._cell_count = len(spec.cells)
        self._cost = spec.ladder.own_rung["cost"]
        self._planned = planned
        self._trials = trials
        self._evidence = CellEvidence(spec, planned.cell, trials, self._cost)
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
        return most_at_once - len(self._evidence.running_points())

    def pick(self, open_cell: Cell | None) -> Decision | None:
        if not open_cell or self.room() <= 0 or self._must_leave_the_budget():
            return None
        level = len(self._evidence.cheaper_results)
        surface, forecast = self._evidence.assess()
        with one_thread():
            lesson = forecast.most_informative(level, self._evidence.running_points())
        if self._is_not_worth_learning(lesson, surface, level):
            return None
        opening_points = self._opening_points() if level == 0 else []
        return Decision(points=(*opening_points, *lesson.points))

    def _opening_points(self) -> list[Point]:
        """Return what the first rung tries first: the spec's start points, or else the middle of the space."""
        return [trial.point for trial in self._planned.given_starts] or [self._planned.cell.draw(at_middle())]

    def _is_not_worth_learning(self, lesson: Lesson, surface: Surface, level: int) -> bool:
        """Tell whether the optimum is so clear that another trial would change little beside the tolerance."""
        losses = self._evidence.own_results().losses
        if len(losses) < self._evidence.results_to_judge or not own_gap(numpy.array(losses)):
            return False
        if self._tolerance is None:
            return lesson.size < SMALLEST_LESSON * default_tolerance(surface, level, min(losses))
        return lesson.size < SMALLEST_LESSON * in_units(self._tolerance, min(losses))

    def _must_leave_the_budget(self) -> bool:
        """Tell whether another trial would leave too little of the budget for one full run in each cell."""
        if not self._budget:
            return False
        completed = [trial for trial in self._trials if trial.record.state == "completed"]
        shares = [self._budget.share_for_seconds(trial.spec, trial.record.seconds) for trial in completed]
        trial_share = min(shares, default=0.0)  # the quickest has waited least for imports and data
        reserve = trial_share / self._cost * self._cell_count
        reserve = min(max(reserve, LEAST_RESERVE), MOST_RESERVE)
        committed = trial_share * (len(self._evidence.running_points()) + 1)
        return self._budget.left_for_scope(self._trials, scope_share=1) - committed < reserve
