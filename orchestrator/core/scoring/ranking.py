"""Orders trials, and the configurations that they repeat, from the best to the worst.

A "configuration" is one choice of hyperparameters, and its "replicates" are its trials with different seeds. A trial's
"reach" says how far it came, and a greater reach ranks first whatever the loss. It is the trial's progress, or one of
the two greater values FULL_TIME and FULL_RUN that `standing` defines.
"""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.core.replicates import NO_REPLICATES, Replicates
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import FULL_RUN, FULL_TIME, ScoredTrial, score_trial
from orchestrator.core.trial_record import TrialRecord


@dataclass(slots=True)
class ScoredConfiguration:
    """The replicates of one configuration, scored together."""

    members: list[ScoredTrial]  # best first
    samples: list[Losses]  # from the members whose scores count towards the mean
    is_complete: bool  # every replicate has run to its end
    reach: float  # how far the shortest of the trials behind `samples` came

    @property
    def mean(self) -> Losses | None:
        """The mean loss for each objective, or None if no replicate counts."""
        columns = zip(*self.samples, strict=True)
        return tuple(statistics.fmean(column) for column in columns) or None

    @property
    def sort_key(self) -> tuple[int, float, Losses]:
        """A key that sorts the best configuration first: by completeness and tier, then by reach, then by mean loss."""
        tier, _, best_losses = self.members[0].sort_key
        group_tier = 0 if self.is_complete else 1 + tier
        return group_tier, -self.reach, self.mean or best_losses


@dataclass
class Ranking:
    """All trials of a sweep, in order."""

    order: list[ScoredTrial]  # best first
    groups: list[ScoredConfiguration]  # best first, and empty in a sweep without replicates
    pareto: list[ScoredTrial]  # the best trial of each configuration on the front, with several objectives

    @property
    def best(self) -> ScoredTrial | None:
        """The winner, or None if no trial may win."""
        return self.order[0] if self.order and self.order[0].may_win else None


def rank(
    trials: Iterable[TrialRecord], objectives: Sequence[Objective], replicates: Replicates = NO_REPLICATES
) -> Ranking:
    """Score the trials and order them. With replicates, a configuration is ranked by its mean."""
    return rank_scored((score_trial(trial, objectives) for trial in trials), objectives, replicates)


def rank_scored(scored: Iterable[ScoredTrial], objectives: Sequence[Objective], replicates: Replicates) -> Ranking:
    """Order trials that have been scored already, for a caller that keeps the scores of ended trials.

    Without replicates each trial is a configuration of its own. With several objectives, the configurations on the
    Pareto front come first. Ties are broken by trial id.
    """
    members_by_group: dict[str, list[ScoredTrial]] = {}
    for item in scored:
        group_id = item.trial.group if replicates else item.trial.id
        members_by_group.setdefault(group_id, []).append(item)
    groups = [score_configuration(members, len(replicates.seeds)) for members in members_by_group.values()]
    if replicates:
        groups.sort(key=lambda group: (group.sort_key, group.members[0].trial.id))
    else:
        groups.sort(key=lambda group: (group.members[0].sort_key, group.members[0].trial.id))

    front = _pareto_configurations(groups) if len(objectives) > 1 else []
    if front:
        on_front = {id(group) for group in front}
        groups = front + [group for group in groups if id(group) not in on_front]

    order = [member for group in groups for member in group.members]
    # This sort is stable, so it only moves trials that may not win, such as a good configuration's failed replicate.
    order.sort(key=lambda item: item.tier)
    return Ranking(order=order, groups=groups if replicates else [], pareto=[group.members[0] for group in front])


def score_configuration(members: Iterable[ScoredTrial], replicate_count: int) -> ScoredConfiguration:
    """Score one configuration from its trials. It is complete once `replicate_count` of them have run to their end.

    A trial that stopped earlier than the configuration's best one is left out of the mean.
    """
    ordered = sorted(members, key=lambda item: item.sort_key)
    # The cap lets a replicate that used all its allowed time count beside one that ran to the end.
    least_reach = min(ordered[0].reach, FULL_TIME)
    counted = [item for item in ordered if item.may_win and item.reach >= least_reach]
    finished = [item for item in counted if item.trial.state in ("completed", "cancelled") and item.reach >= FULL_TIME]
    return ScoredConfiguration(
        members=ordered,
        samples=[item.losses for item in counted if item.losses],
        is_complete=len(finished) >= replicate_count,
        reach=counted[-1].reach if counted else ordered[0].reach,
    )


def _pareto_configurations(groups: list[ScoredConfiguration]) -> list[ScoredConfiguration]:
    """Return the configurations on the Pareto front, in the given order.

    Incomplete configurations, and those that stopped early, compete only if there are no others.
    """
    rivals = [group for group in groups if group.samples]
    rivals = [group for group in rivals if group.is_complete] or rivals
    rivals = [group for group in rivals if group.reach == FULL_RUN] or rivals
    front = pareto_front([group.mean or () for group in rivals])
    return [rivals[index] for index in sorted(front)]


def pareto_front(points: Sequence[Losses]) -> set[int]:
    """Return the indices of the points that no other point dominates."""
    front: list[int] = []
    # In sorted order, a point can only be dominated by an earlier one.
    for index in sorted(range(len(points)), key=lambda index: points[index]):
        point = points[index]
        rivals = (points[other] for other in front)
        if not any(rival != point and is_no_worse(rival, point) for rival in rivals):
            front.append(index)
    return set(front)


def is_no_worse(losses: Losses, other: Losses) -> bool:
    """Tell whether the first losses match or beat the other ones on every objective."""
    return all(own <= theirs for own, theirs in zip(losses, other, strict=True))
