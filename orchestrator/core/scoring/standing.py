"""Gives one trial's score, and says whether it may win."""

import enum
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.core.records import Report
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Losses, Objective, constraints_of, is_decided_at_end
from orchestrator.core.scoring.rule import BY_POSITION
from orchestrator.core.trial_record import TrialRecord

# A score's "reach" is how far its trial came. A greater reach ranks first, and these two exceed any progress.
FULL_RUN = math.inf  # the score counts as that of a whole run
FULL_TIME = sys.float_info.max  # the trial used all the time that it was given, however many steps that made

UNMEASURED = math.inf  # the violation of a trial that has no value for a constraint's metric
GREATEST_VIOLATION = sys.float_info.max


class Tier(enum.IntEnum):
    """Trials are ordered by tier before their scores are looked at. Only the first two tiers may win."""

    SCORED = 0
    STALE = 1  # it has a score, but not from today's code and data
    INFEASIBLE = 2  # it breaks a constraint, or is not known to meet one
    FAILED = 3  # it had a score before it failed
    UNSCORED = 4
    DIVERGED = 5


@dataclass(slots=True)
class ScoredTrial:
    """A trial with its score, and the report that gave it."""

    trial: TrialRecord
    report: Report | None
    losses: Losses | None
    reach: float = FULL_RUN  # or the progress that it made, if its score cannot be compared with a whole run's
    has_diverged: bool = False
    is_stale: bool = False
    violation: float = 0.0  # how far it is from meeting the constraints, or UNMEASURED

    @property
    def breaks_constraints(self) -> bool:
        """Whether the trial is known to break a constraint."""
        return self.violation not in (0, UNMEASURED)

    @property
    def tier(self) -> Tier:
        """The class of outcome by which the trial is ordered first."""
        if self.has_diverged:
            return Tier.DIVERGED
        if not self.losses:
            return Tier.UNSCORED
        if self.trial.state == "failed":
            return Tier.FAILED
        if self.violation:
            return Tier.INFEASIBLE
        return Tier.STALE if self.is_stale else Tier.SCORED

    @property
    def may_win(self) -> bool:
        """Whether the trial has a score, meets the constraints, and has neither failed nor diverged."""
        return self.tier <= Tier.STALE

    @property
    def is_comparable_to_full_runs(self) -> bool:
        """Whether the trial may win, with a score that more training could not take away."""
        return self.may_win and self.reach == FULL_RUN

    @property
    def was_mutated(self) -> bool:
        """Whether PBT changed the trial's values before its scoring report, so that `params` did not give the score."""
        if self.report is None:
            return False
        return any(change["step"] < self.report.step for change in self.trial.changes)

    @property
    def sort_key(self) -> tuple[int, float, float, Losses]:
        """A key that sorts the best trial first: by tier, by distance from the constraints, by reach, then by loss."""
        return self.tier, self.violation, -self.reach, self.losses or (math.inf,)

    def scores(self, objectives: Sequence[Objective]) -> dict[str, float]:
        """Return the score for each objective by its metric's name, or nothing if the trial has no score."""
        pairs = zip(objectives, self.losses or (), strict=False)
        return {objective.metric: objective.to_score(loss) for objective, loss in pairs}


def score_trial(trial: TrialRecord, objectives: Sequence[Objective]) -> ScoredTrial:
    """Return a trial's score, with its reach, which says whether that score compares with a whole run's.

    Under `at: best` more training could not make the score worse, so its reach is FULL_RUN even if the trial stopped
    early. That is not so under `at: last`, or while the smoothing window is not full. A trial that stopped early with
    such a score ranks behind those that came further.

    A report whose weights are still being stored does not give the score yet.
    """
    curve = LearningCurve.of(trial, objectives)
    scoring_point = curve.best_settled()
    has_diverged = curve.has_diverged or trial.state == "diverged"
    if scoring_point is None or curve.best is None:
        return ScoredTrial(trial=trial, report=None, losses=None, has_diverged=has_diverged)
    score_holds = curve.rule not in BY_POSITION and not curve.best.is_partial
    if score_holds or has_diverged or trial.state in ("completed", "failed"):
        reach = FULL_RUN
    elif used_its_time(trial):
        reach = FULL_TIME
    else:
        reach = curve.points[-1].report.progress
    scored = ScoredTrial(
        trial=trial, report=scoring_point.report, losses=scoring_point.losses, reach=reach, has_diverged=has_diverged
    )
    if is_decided_at_end(objectives):
        _apply_evaluations_and_constraints(scored, objectives)
    return scored


def _apply_evaluations_and_constraints(scored: ScoredTrial, objectives: Sequence[Objective]) -> None:
    """Fill in the losses that evaluations give, and the trial's distance from the constraints."""
    assert scored.losses is not None
    trial = scored.trial
    evaluated = trial.metrics_of(scored.report)
    losses = [
        objective.sign * evaluated.get(objective.metric, math.nan) if objective.is_evaluated else loss
        for objective, loss in zip(objectives, scored.losses, strict=True)
    ]
    scored.losses = tuple(losses) if all(map(math.isfinite, losses)) else None
    violation = 0.0
    for metric, bounds in constraints_of(objectives):
        value = constrained_value(scored, metric)
        if value is None:
            scored.violation = UNMEASURED
        else:
            violation += bounds.violation(value)
    scored.violation = min(violation, GREATEST_VIOLATION) or scored.violation


def constrained_value(scored: ScoredTrial, metric: str) -> float | None:
    """Return the value by which a trial is held to a constraint, or None if it has none.

    That is the value which goes with its score. For a metric that the scoring report lacks, it is the latest one.
    """
    trial = scored.trial
    with_score = trial.metrics_of(scored.report)
    if metric in with_score:
        return with_score[metric]
    latest = (report.metrics[metric] for report in reversed(trial.reports) if metric in report.metrics)
    return next(latest, trial.last_logged.get(metric))


def has_finished(trial: TrialRecord) -> bool:
    """Tell whether the trial has completed, or has used all the time that it was given."""
    return trial.state == "completed" or used_its_time(trial)


def used_its_time(trial: TrialRecord) -> bool:
    """Tell whether the trial ran out of time or cancelled itself. A cancellation by `sweep stop` has no error text."""
    return trial.state == "cancelled" and trial.error is not None
