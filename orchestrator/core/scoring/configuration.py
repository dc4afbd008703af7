"""Scores a configuration, which is one choice of hyperparameters, from its trials with different seeds and folds."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from orchestrator.core.scoring.curve import have_identical_curves
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import FULL_TIME, ScoredTrial, Tier


@dataclass(slots=True)
class ScoredConfiguration:
    """The replicates of one configuration, scored together."""

    members: list[ScoredTrial]  # best first
    counted: list[ScoredTrial]  # the members whose scores count towards the mean
    is_complete: bool  # every replicate has run to its end
    reach: float  # how far the shortest of the trials in `counted` came
    identical: int = 0  # how many members are not counted, since they have the same curve as one that is
    handicap: float = 0.0  # is added to its first loss where it is ranked among finalists that have more repeats

    @property
    def samples(self) -> list[Losses]:
        """The losses of each replicate that counts towards the mean."""
        return [member.losses for member in self.counted if member.losses]

    @property
    def is_stale(self) -> bool:
        """Whether its trials are stale. A configuration's stale trials are scored apart from its fresh ones."""
        return self.members[0].is_stale

    @property
    def has_diverged(self) -> bool:
        """Whether any replicate has diverged, so that the mean of the others flatters the configuration."""
        return any(member.has_diverged for member in self.members)

    @property
    def mean(self) -> Losses | None:
        """The mean loss for each objective, or None if no replicate counts."""
        columns = zip(*self.samples, strict=True)
        return tuple(statistics.fmean(column) for column in columns) or None

    @property
    def sort_key(self) -> tuple[int, bool, float, float, float, Losses]:
        """A key that sorts the best configuration first, by these in turn.

        They are its tier, its divergence, its distance from the constraints, its reach and its mean loss. One that
        lacks some replicates is ranked by the mean of those that it has.
        """
        tier, violation, _, best_losses = self.members[0].sort_key
        losses = self.mean or best_losses
        return tier, self.has_diverged, violation, -self.reach, losses[0] + self.handicap, losses


def score_configuration(
    members: Iterable[ScoredTrial], replicate_count: int, objectives: Sequence[Objective] = ()
) -> ScoredConfiguration:
    """Score one configuration from its trials. It is complete once `replicate_count` of them have run to their end.

    A trial that stopped earlier than the configuration's best one is left out of the mean, and so is an unfinished one
    if another has finished. Trials of one fold with identical curves under `objectives` count as one. A
    configuration that breaks a constraint has a mean too, though it cannot win.
    """
    ordered = sorted(_with_common_violation(list(members)), key=lambda item: item.sort_key)
    # The cap lets a replicate that used all its allowed time count beside one that ran to the end.
    least_reach = min(ordered[0].reach, FULL_TIME)
    scored = [item for item in ordered if item.may_win or (item.tier is Tier.INFEASIBLE and item.breaks_constraints)]
    comparable = [item for item in scored if item.reach >= least_reach]
    finished = [
        item for item in comparable if item.trial.state in ("completed", "cancelled") and item.reach >= FULL_TIME
    ]
    eligible = finished or comparable
    counted = _distinct_runs(eligible, objectives)
    return ScoredConfiguration(
        members=ordered,
        counted=counted,
        is_complete=len(finished) >= replicate_count,
        reach=counted[-1].reach if counted else ordered[0].reach,
        identical=len(eligible) - len(counted),
    )


def _with_common_violation(members: list[ScoredTrial]) -> list[ScoredTrial]:
    """Return a configuration's trials, none of which may win if one has broken a constraint."""
    worst = max((member.violation for member in members if member.breaks_constraints), default=0.0)
    return [replace(member, violation=worst) for member in members] if worst and len(members) > 1 else members


def _distinct_runs(replicates: list[ScoredTrial], objectives: Sequence[Objective]) -> list[ScoredTrial]:
    """Return the replicates without those whose curve is identical to an earlier one's.

    Where the scores differ between seeds, two runs with a single report each can tie by chance, and both count.
    """
    has_single_reports = all(len(item.trial.reports) == 1 for item in replicates)
    if has_single_reports and len({item.losses for item in replicates}) > 1:
        return replicates
    distinct: list[ScoredTrial] = []
    for item in replicates:
        same_score = (
            other for other in distinct if other.losses == item.losses and other.trial.fold == item.trial.fold
        )
        if not any(have_identical_curves(item.trial, other.trial, objectives) for other in same_score):
            distinct.append(item)
    return distinct
