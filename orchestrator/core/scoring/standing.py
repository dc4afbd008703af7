"""Gives one trial's score, and says whether it may win."""

import enum
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.core.records import Report
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.trial_record import TrialRecord

# A score's "reach" is how far its trial came. A greater reach ranks first, and these two exceed any progress.
FULL_RUN = math.inf  # the score counts as that of a whole run
FULL_TIME = sys.float_info.max  # the trial used all the time that it was given, however many steps that made


class Tier(enum.IntEnum):
    """Trials are ordered by tier before their scores are looked at. Only the first two tiers may win."""

    SCORED = 0
    STALE = 1  # it has a score, but not from today's code and data
    FAILED = 2  # it had a score before it failed
    UNSCORED = 3
    DIVERGED = 4


@dataclass(slots=True)
class ScoredTrial:
    """A trial with its score, and the report that gave it."""

    trial: TrialRecord
    report: Report | None
    losses: Losses | None
    reach: float = FULL_RUN  # or the progress that it made, if its score cannot be compared with a whole run's
    has_diverged: bool = False
    is_stale: bool = False

    @property
    def tier(self) -> Tier:
        """The class of outcome by which the trial is ordered first."""
        if self.has_diverged:
            return Tier.DIVERGED
        if not self.losses:
            return Tier.UNSCORED
        if self.trial.state == "failed":
            return Tier.FAILED
        return Tier.STALE if self.is_stale else Tier.SCORED

    @property
    def may_win(self) -> bool:
        """Whether the trial has a score, and has neither failed nor diverged."""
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
    def sort_key(self) -> tuple[int, float, Losses]:
        """A key that sorts the best trial first: by tier, then by reach, then by loss."""
        return self.tier, -self.reach, self.losses or (math.inf,)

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
    score_holds = curve.rule != "last" and not curve.best.is_partial
    if score_holds or has_diverged or trial.state in ("completed", "failed"):
        reach = FULL_RUN
    elif used_its_time(trial):
        reach = FULL_TIME
    else:
        reach = curve.points[-1].report.progress
    return ScoredTrial(
        trial=trial, report=scoring_point.report, losses=scoring_point.losses, reach=reach, has_diverged=has_diverged
    )


def used_its_time(trial: TrialRecord) -> bool:
    """Tell whether the trial ran out of time or cancelled itself. A cancellation by `sweep stop` has no error text."""
    return trial.state == "cancelled" and trial.error is not None
