"""Follows one trial's reports, and knows after each which of them gives the score."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from orchestrator.core.records import Report
from orchestrator.core.scoring.objective import Losses, Objective, diverged_metric, report_losses
from orchestrator.core.scoring.rule import BY_POSITION, Rule, rule_for
from orchestrator.core.trial_record import TrialRecord

LONG_CURVE = 200  # reports. Only a curve of this length is cached, since most sweeps have many short ones
SAFE_TO_SUM = 1e300  # larger values could overflow when they are added up


class CurvePoint(NamedTuple):
    """A report that holds every objective. Points compare so that the least one gives the trial's score."""

    is_partial: bool  # its smoothing window is not full yet, so any full window beats it
    lacks_weights: bool  # under the rules that end in "saved", any point with weights beats it
    preference: tuple[float, ...]  # the losses under `at: best`, and minus the position under `at: last`
    position: int  # among the curve's points, so that the earliest of equal values wins
    losses: Losses  # smoothed over the window that ends here
    report: Report


class LearningCurve:
    """The points of one trial. Adding a report costs the same, however many came before it.

    A point is "settled" once the weights that go with its report are stored, or at once if it has none. The curve
    ends at the first report with a NaN or infinite objective, where a run under these objectives would have ended.
    """

    def __init__(
        self, objectives: Sequence[Objective], reports: Iterable[Report] = (), rule: Rule | None = None
    ) -> None:
        """`rule` picks the scoring point. By default it is the first objective's `at`, whatever was saved."""
        self.objectives = objectives
        self.rule = rule or objectives[0].at
        self.points: list[CurvePoint] = []
        self.best_so_far: list[CurvePoint] = []  # the scoring point, had the trial ended at each of `points`
        self.by_checkpoint: dict[str, CurvePoint] = {}  # the points that came with weights
        self.report_count = 0  # this includes the reports that lack an objective
        self.has_diverged = False
        # So many points at the start have fewer reports behind them than the widest smoothing window takes.
        self._partial_windows = max(objective.smooth for objective in objectives) - 1
        self._recent_losses: deque[Losses] = deque(maxlen=self._partial_windows)
        self._best_settled: CurvePoint | None = None
        self._unsettled: list[CurvePoint] = []
        for report in reports:
            self.add(report)

    @classmethod
    def of(cls, trial: TrialRecord, objectives: Sequence[Objective]) -> "LearningCurve":
        """Return the curve of a stored trial. A long one is cached on the record, so do not add to it."""
        rule = rule_for(trial, objectives)
        if len(trial.reports) < LONG_CURVE:
            return cls(objectives, trial.reports, rule)
        # Reports are only ever taken back by a new start or by a retraction.
        measures = [
            (objective.metric, objective.sign, objective.smooth, objective.is_evaluated) for objective in objectives
        ]
        version = (trial.starts, trial.retractions, measures, rule)
        cached_version, curve = trial.cache.get("curve", (None, None))
        if cached_version != version:
            curve = cls(objectives, rule=rule)
            trial.cache["curve"] = (version, curve)
        for report in trial.reports[curve.report_count :]:
            curve.add(report)
        return curve

    @property
    def best(self) -> CurvePoint | None:
        """The point that gives the score, or None if no report holds every objective."""
        return self.best_so_far[-1] if self.best_so_far else None

    def preview(self, report: Report) -> CurvePoint | None:
        """Return the point that a report would become if it were added next, or None if it lacks a finite objective."""
        losses = report_losses(report, self.objectives)
        return self._next_point(losses, report) if losses and not self.has_diverged else None

    def add(self, report: Report) -> CurvePoint | None:
        """Add the trial's next report. Return its point, or None if it lacks a finite objective."""
        self.report_count += 1
        losses = report_losses(report, self.objectives)
        if not losses and diverged_metric(report.metrics, (objective.metric for objective in self.objectives)):
            self.has_diverged = True
        if not losses or self.has_diverged:
            return None
        point = self._next_point(losses, report)
        self._recent_losses.append(losses)
        self.points.append(point)
        self.best_so_far.append(_better(self.best, point))
        if report.settled:
            self._best_settled = _better(self._best_settled, point)
        else:
            self._unsettled.append(point)
        if report.weights:
            self.by_checkpoint[report.weights] = point
        return point

    def best_settled(self) -> CurvePoint | None:
        """Return the best point among those that are not still waiting for their weights to be stored."""
        still_waiting = []
        for point in self._unsettled:
            if point.report.settled:
                self._best_settled = _better(self._best_settled, point)
            else:
                still_waiting.append(point)
        self._unsettled = still_waiting
        return self._best_settled

    def _next_point(self, losses: Losses, report: Report) -> CurvePoint:
        """Build the point that would come next from a report's unsmoothed losses, without changing the curve."""
        position = len(self.points)
        if self._partial_windows:
            losses = self._smoothed(losses)
        return CurvePoint(
            is_partial=position < self._partial_windows,
            lacks_weights=report.unsaved and self.rule.endswith("saved"),
            preference=(-position,) if self.rule in BY_POSITION else losses,
            position=position,
            losses=losses,
            report=report,
        )

    def _smoothed(self, latest: Losses) -> Losses:
        """Return each objective's mean over its own window, which ends with the latest losses."""
        rows = [*self._recent_losses, latest]
        means = []
        for column, objective in enumerate(self.objectives):
            window = [row[column] for row in rows[-objective.smooth :]]
            means.append(window_mean(window))
        return tuple(means)


def have_identical_curves(one: TrialRecord, other: TrialRecord, objectives: Sequence[Objective]) -> bool:
    """Tell whether two trials reported the same values at the same steps, and so are in effect one run.

    The objectives are compared, and every loss too, since different runs can tie on a coarse metric such as an
    accuracy. Other metrics are not, since times and rates differ even between identical runs.
    """
    if not one.reports or len(one.reports) != len(other.reports):
        return False
    if _evaluated_scores(one, objectives) != _evaluated_scores(other, objectives):
        return False
    metrics = {objective.metric for objective in objectives}
    for own, theirs in zip(one.reports, other.reports, strict=False):
        compared = [name for name in own.metrics if name in metrics or "loss" in name.lower()]
        if own.step != theirs.step or any(own.metrics[name] != theirs.metrics.get(name) for name in compared):
            return False
    return True


def _evaluated_scores(trial: TrialRecord, objectives: Sequence[Objective]) -> list[float | None]:
    results = trial.evaluations.values()
    return [
        result["metrics"].get(objective.metric)
        for objective in objectives
        for result in results
        if objective.is_evaluated
    ]


def _better(best: CurvePoint | None, point: CurvePoint) -> CurvePoint:
    return point if best is None or point < best else best


def window_mean(values: Sequence[float]) -> float:
    """Return the mean of finite values, without overflow when they are huge."""
    if max(map(abs, values)) < SAFE_TO_SUM:
        return math.fsum(values) / len(values)
    return sum(value / len(values) for value in values)
