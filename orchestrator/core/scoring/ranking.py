"""Orders trials, and the configurations that they repeat, from the best to the worst.

A "configuration" is one choice of hyperparameters, and its "replicates" are its trials with different seeds. A trial's
"reach" says how far it came, and a greater reach ranks first whatever the loss. It is the trial's progress, or one of
the two greater values FULL_TIME and FULL_RUN that `standing` defines.
"""

import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from orchestrator.core.replicates import NO_REPLICATES, Replicates
from orchestrator.core.scoring.curve import have_identical_curves
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import FULL_RUN, FULL_TIME, ScoredTrial, score_trial
from orchestrator.core.scoring.state import awaits_choice_of_series
from orchestrator.core.trial_record import TrialRecord


@dataclass(slots=True)
class ScoredConfiguration:
    """The replicates of one configuration, scored together."""

    members: list[ScoredTrial]  # best first
    counted: list[ScoredTrial]  # the members whose scores count towards the mean
    is_complete: bool  # every replicate has run to its end
    reach: float  # how far the shortest of the trials in `counted` came
    identical: int = 0  # how many members are not counted, since they have the same curve as one that is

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
    def sort_key(self) -> tuple[int, bool, float, Losses]:
        """A key that sorts the best configuration first: by tier, by divergence, by reach, and then by mean loss.

        The number of replicates does not count, so one that lacks some is ranked by the mean of those that it has.
        """
        tier, _, best_losses = self.members[0].sort_key
        return tier, self.has_diverged, -self.reach, self.mean or best_losses


@dataclass
class Ranking:
    """All trials of a sweep, in order."""

    order: list[ScoredTrial]  # best first
    groups: list[ScoredConfiguration]  # best first, and empty in a sweep without replicates
    pareto: list[ScoredTrial]  # the best trial of each configuration on the front, with several objectives
    awaits_series: bool = False  # it is not known yet which series gives the scores, so no trial wins

    @property
    def best(self) -> ScoredTrial | None:
        """The winner, or None if no trial may win."""
        has_winner = self.order and self.order[0].may_win and not self.awaits_series
        return self.order[0] if has_winner else None


def rank(
    trials: Iterable[TrialRecord],
    objectives: Sequence[Objective],
    replicates: Replicates = NO_REPLICATES,
    stale_ids: Collection[str] = (),
) -> Ranking:
    """Score the trials and order them. With replicates, a configuration is ranked by its mean.

    The stale trials rank behind all fresh ones that may win, and never share a mean with them.
    """
    scored = [score_trial(trial, objectives) for trial in trials]
    for item in scored:
        item.is_stale = item.trial.id in stale_ids
    return rank_scored(scored, objectives, replicates)


def rank_scored(scored: Iterable[ScoredTrial], objectives: Sequence[Objective], replicates: Replicates) -> Ranking:
    """Order trials that have been scored already, for a caller that keeps the scores of ended trials.

    Without replicates each trial is a configuration of its own. With several objectives, the configurations on the
    Pareto front come first. Ties are broken by trial id.
    """
    members_by_group: dict[tuple[str, bool], list[ScoredTrial]] = {}
    for item in scored:
        group_id = item.trial.group if replicates else item.trial.id
        members_by_group.setdefault((group_id, item.is_stale), []).append(item)
    groups = [score_configuration(members, len(replicates.seeds), objectives) for members in members_by_group.values()]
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
    awaits_series = any(item.trial.series and awaits_choice_of_series(item.trial, objectives) for item in order)
    return Ranking(
        order=order,
        groups=groups if replicates else [],
        pareto=[] if awaits_series else [group.members[0] for group in front],
        awaits_series=awaits_series,
    )


def score_configuration(
    members: Iterable[ScoredTrial], replicate_count: int, objectives: Sequence[Objective] = ()
) -> ScoredConfiguration:
    """Score one configuration from its trials. It is complete once `replicate_count` of them have run to their end.

    A trial that stopped earlier than the configuration's best one is left out of the mean, and so is an unfinished one
    if another has finished. Trials with identical curves under `objectives` count as one.
    """
    ordered = sorted(members, key=lambda item: item.sort_key)
    # The cap lets a replicate that used all its allowed time count beside one that ran to the end.
    least_reach = min(ordered[0].reach, FULL_TIME)
    comparable = [item for item in ordered if item.may_win and item.reach >= least_reach]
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


def _distinct_runs(replicates: list[ScoredTrial], objectives: Sequence[Objective]) -> list[ScoredTrial]:
    """Return the replicates without those whose curve is identical to an earlier one's.

    Where the scores differ between seeds, two runs with a single report each can tie by chance, and both count.
    """
    has_single_reports = all(len(item.trial.reports) == 1 for item in replicates)
    if has_single_reports and len({item.losses for item in replicates}) > 1:
        return replicates
    distinct: list[ScoredTrial] = []
    for item in replicates:
        same_score = (other for other in distinct if other.losses == item.losses)
        if not any(have_identical_curves(item.trial, other.trial, objectives) for other in same_score):
            distinct.append(item)
    return distinct


def _pareto_configurations(groups: list[ScoredConfiguration]) -> list[ScoredConfiguration]:
    """Return the configurations on the Pareto front, in the given order.

    Those that are stale, have a diverged replicate or stopped early compete only if there are no others.
    """
    rivals = [group for group in groups if group.counted]
    rivals = [group for group in rivals if not group.is_stale] or rivals
    rivals = [group for group in rivals if not group.has_diverged] or rivals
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
