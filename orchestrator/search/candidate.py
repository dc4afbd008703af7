"""Defines a trial as the planner and the schedulers see it: its record, its spec and its learning curve.

A "wsd" learning rate schedule has a warmup, a stable phase at a constant rate, and then a decay (the "cooldown").
"""

import bisect
from typing import NamedTuple

from orchestrator.core.records import Report
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.rule import BY_POSITION, Rule, rule_for
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.run_length import Law, RunLengths
from orchestrator.spec.space import Cell
from orchestrator.spec.trials import TrialSpec

# A threshold of progress is multiplied by this before it is compared, since 3 * 0.2 is not quite 0.6.
SLACK = 1 - 1e-9


class Phase(NamedTuple):
    """A stage of a learning rate schedule, within which losses can be compared.

    Under a wsd schedule the loss drops in the cooldown, and rankings flip there. All other schedules have one phase.
    """

    length: int = 0  # the steps of the wsd schedule, or zero under any other and in a search
    search: Cell | None = None  # the searched cell. Its trials compete whatever their lengths are
    cooling_from: float | None = None  # the progress at which the cooldown began, or None before it


class StableLoss(NamedTuple):
    """A trial's loss at the end of the stable phase of a wsd schedule, just before its cooldown."""

    phase: Phase
    loss: float


class _WsdSchedule(NamedTuple):
    stable_phase: Phase
    cooldown_start: float  # as progress


class Candidate:
    """One trial of the sweep, with its learning curve for the first objective.

    The four lists have one entry for each report that holds the objective, and `refresh` brings them up to date.

    Attributes:
        repeat: Whether it repeats a configuration under a further seed. Samplers and schedulers do not see those.
        active: Whether it is queued or running.
        run_lengths: What its scheduler has learned of how the params set a run's length, if it learns that.
        relative_length: The length of its run, as a multiple of the mean length. It is one where all runs are alike.
        relative_cost: The cost of its run in the same way, as far as its length tells that.
        progress: How far the trial had come at each report. It never decreases. It is divided by `relative_length`,
            so trials with the same progress have done the same share of their runs.
        running_losses: The loss that the trial would be ranked by, had it ended at that report.
        smoothed_losses: The loss of that report itself, smoothed.
        report_counts: How many reports the trial had made by then, including those that lack the objective.
    """

    def __init__(self, record: TrialRecord, spec: TrialSpec, objective: Objective, repeat: bool = False) -> None:
        self.record = record
        self.spec = spec
        self.objective = objective
        self.repeat = repeat
        self.active = False
        self.run_lengths: RunLengths | None = None
        self.relative_length = 1.0
        self.relative_cost = 1.0
        self._length_law = Law()
        self._curve_version = 0
        self._clear_curve()

    @property
    def _rule(self) -> Rule:
        """The rule for its running loss. A report shows a scheduler how training goes, with weights or without."""
        return "last" if rule_for(self.record, [self.objective]) in BY_POSITION else "best"

    def _clear_curve(self) -> None:
        self._curve = LearningCurve([self.objective], rule=self._rule)
        self.progress: list[float] = []
        self.running_losses: list[float] = []
        self.smoothed_losses: list[float] = []
        self.report_counts: list[int] = []

    def refresh(self, arriving: Report | None = None) -> None:
        """Bring the curve up to date with the record, and with a report that is judged before it is recorded.

        The caller must then add `arriving` to the record as its next report, since the curve counts it as read.
        """
        if self.run_lengths and self.run_lengths.law != self._length_law:
            self._length_law = self.run_lengths.law
            self.relative_length = self.run_lengths.relative_length(self.spec.cell, self.spec.point)
            self.relative_cost = self.run_lengths.relative_cost(self.spec.cell, self.spec.point)
            self._clear_curve()
        # Reports are only ever taken back by a new start or by a retraction.
        version = self.record.starts + self.record.retractions
        if version != self._curve_version or self._rule != self._curve.rule:
            self._curve_version = version
            self._clear_curve()
        for report in self.record.reports[self._curve.report_count :]:
            self._add_report(report)
        if arriving:
            self._add_report(arriving)

    def _add_report(self, report: Report) -> None:
        point = self._curve.add(report)
        if point is None:
            return
        progress = report.progress / self.relative_length
        self.progress.append(max(progress, self.progress[-1]) if self.progress else progress)
        self.running_losses.append(self._curve.best_so_far[-1].losses[0])
        self.smoothed_losses.append(point.losses[0])
        self.report_counts.append(self._curve.report_count)

    @property
    def reached(self) -> float:
        """The progress at the end of its curve, or zero before the first point."""
        return self.progress[-1] if self.progress else 0.0

    @property
    def previously_reached(self) -> float:
        """The progress at the last point but one, or zero if there is no such point."""
        return self.progress[-2] if len(self.progress) > 1 else 0.0

    @property
    def waiting(self) -> bool:
        """Whether the scheduler has paused the trial, and is free to continue it."""
        return not self.active and self.record.state == "paused" and self.record.reason == "scheduler"

    def loss_at(self, progress: float) -> float | None:
        """Return the running loss at the first report that reaches this progress, or None if none does."""
        index = bisect.bisect_left(self.progress, progress * SLACK)
        return self.running_losses[index] if index < len(self.running_losses) else None

    def progress_at(self, progress: float) -> float | None:
        """Return the progress of the first report that reaches this one, or None if none does."""
        index = bisect.bisect_left(self.progress, progress * SLACK)
        return self.progress[index] if index < len(self.progress) else None

    def phase_at(self, progress: float) -> Phase:
        """Return the phase of the first report that reaches this progress, or of the last report if none does."""
        schedule = self._wsd_schedule()
        if not schedule or not self.progress:
            return Phase()
        index = min(bisect.bisect_left(self.progress, progress * SLACK), len(self.progress) - 1)
        if self.progress[index] * SLACK <= schedule.cooldown_start:
            return schedule.stable_phase
        return schedule.stable_phase._replace(cooling_from=round(schedule.cooldown_start, 2))

    def loss_before_cooldown(self) -> StableLoss | None:
        """Return the latest running loss before the cooldown of a wsd schedule.

        The result is None under any other schedule, without a report before the cooldown, or after a divergence.
        """
        schedule = self._wsd_schedule()
        if not schedule or self.record.state == "diverged":
            return None
        stable_points = bisect.bisect_right(self.progress, schedule.cooldown_start / SLACK)
        if not stable_points:
            return None
        return StableLoss(phase=schedule.stable_phase, loss=self.running_losses[stable_points - 1])

    def _wsd_schedule(self) -> _WsdSchedule | None:
        """Return the trial's wsd schedule, or None if it has another or its recipe does not describe one."""
        if not self.spec.recipe.forks_at_any_step:
            return None
        trajectory = self.spec.trajectory(self.record.scale)
        if trajectory.cools_after is None:
            return None
        cell = self.spec.cell
        stable_phase = Phase(search=cell) if cell.searched else Phase(length=trajectory.length)
        return _WsdSchedule(
            stable_phase=stable_phase, cooldown_start=trajectory.cools_after / max(trajectory.length, 1)
        )
