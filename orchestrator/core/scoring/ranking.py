"""Orders trials, and the configurations that they repeat, from the best to the worst.

A "configuration" is one choice of hyperparameters, and its "replicates" are its trials with different seeds or folds.
A trial's "reach" says how far it came, and a greater reach ranks first whatever the loss. It is the trial's progress,
or one of the two greater values FULL_TIME and FULL_RUN that `standing` defines.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.core.replicates import NO_REPLICATES, Replicates
from orchestrator.core.scoring.blocks import MethodStanding, method_standings
from orchestrator.core.scoring.configuration import ScoredConfiguration, score_configuration
from orchestrator.core.scoring.finalists import handicap_of_also_rans, replicates_owed
from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import FULL_RUN, ScoredTrial, score_trial
from orchestrator.core.scoring.state import awaits_choice_of_series
from orchestrator.core.scoring.target import falls_short_of_target, losses_on_target
from orchestrator.core.trial_record import TrialRecord


@dataclass
class Ranking:
    """All trials of a sweep, in order."""

    order: list[ScoredTrial]  # best first
    groups: list[ScoredConfiguration]  # best first, and empty in a sweep without replicates
    pareto: list[ScoredTrial]  # the best trial of each configuration on the front, with several objectives
    awaits_series: bool = False  # it is not known yet which series gives the scores, so no trial wins
    owed: dict[str, int] = field(default_factory=dict)  # the replicates of each finalist so far, by its group
    cell_winners: list[ScoredConfiguration] = field(default_factory=list)  # only under `baseline` or `blocks`
    # Under `blocks`, the lists above hold one block after the other. The first is one that the best method wins.
    blocks: list["Ranking"] = field(default_factory=list)
    methods: list[MethodStanding] = field(default_factory=list)  # the best first

    @property
    def within_blocks(self) -> list["Ranking"]:
        """The rankings within which scores can be compared: that of each block, or else this one."""
        return self.blocks or [self]

    @property
    def has_every_winner(self) -> bool:
        """Whether the sweep has a winner, and under `blocks` whether each block has one."""
        return all(block.best is not None for block in self.within_blocks)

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
    grid = replicates.grid
    if not grid.blocks:
        return _rank_within_block(scored, objectives, replicates)
    members_by_block: dict[str, list[ScoredTrial]] = {}
    for item in scored:
        members_by_block.setdefault(grid.block_of(item.trial), []).append(item)
    blocks = [_rank_within_block(members, objectives, replicates) for members in members_by_block.values()]
    methods = method_standings([block.cell_winners for block in blocks], grid)

    def place_of_winning_method(block: Ranking) -> int:
        best = block.best
        names = [method.values for method in methods]
        return names.index(grid.method_values(best.trial)) if best else len(names)

    if blocks:
        leading = min(range(len(blocks)), key=lambda index: place_of_winning_method(blocks[index]))
        blocks.insert(0, blocks.pop(leading))
    return Ranking(
        order=[item for block in blocks for item in block.order],
        groups=[group for block in blocks for group in block.groups],
        pareto=[],
        awaits_series=any(block.awaits_series for block in blocks),
        owed={group: count for block in blocks for group, count in block.owed.items()},
        cell_winners=[winner for block in blocks for winner in block.cell_winners],
        blocks=blocks,
        methods=methods,
    )


def _rank_within_block(
    scored: Iterable[ScoredTrial], objectives: Sequence[Objective], replicates: Replicates
) -> Ranking:
    members_by_group: dict[tuple[str, bool], list[ScoredTrial]] = {}
    for item in scored:
        group_id = item.trial.group if replicates else item.trial.id
        members_by_group.setdefault((group_id, item.is_stale), []).append(item)
    replicate_count = replicates.count if replicates else 0
    groups = [score_configuration(members, replicate_count, objectives) for members in members_by_group.values()]
    owed = {}
    if replicates.repeats_only_the_best:
        owed = _choose_finalists(
            [item for items in members_by_group.values() for item in items], objectives, replicates
        )
        _mark_finalists(groups, owed, replicates)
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
        owed=owed,
        cell_winners=_cell_winners(groups, replicates) if replicates.grid.compares_cells else [],
    )


def _choose_finalists(
    scored: Sequence[ScoredTrial], objectives: Sequence[Objective], replicates: Replicates
) -> dict[str, int]:
    """Return how many replicates each finalist is owed. A run that leaves trials stale must choose the same ones."""
    members: dict[str, list[ScoredTrial]] = {}
    firsts = []
    for item in scored:
        members.setdefault(item.trial.group, []).append(item)
        is_candidate = item.may_win or (item.breaks_constraints and replicates.grid.is_baseline(item.trial))
        if replicates.position_of(item.trial) == 0 and item.trial.state == "completed" and is_candidate:
            firsts.append(replace(item, is_stale=False))
    for first in firsts:  # one that its repeats have taken off the target leaves its place to the next
        trials = [member.trial for member in members[first.trial.group]]
        if losses_on_target(first.trial, objectives) and falls_short_of_target(trials, objectives):
            replicates = replace(replicates, top=(replicates.top or 0) + 1)
    return replicates_owed(_rank_within_block(firsts, objectives, NO_REPLICATES).order, members, replicates)


def _mark_finalists(groups: Sequence[ScoredConfiguration], owed: dict[str, int], replicates: Replicates) -> None:
    """Handicap the configurations that get fewer replicates than the finalists, and mark a race's complete ones."""
    most = max(owed.values(), default=1)
    finalists = [group for group in groups if group.members[0].trial.group in owed]
    handicap = handicap_of_also_rans(finalists, replicates)
    for group in groups:
        due = owed.get(group.members[0].trial.group, 1)
        runs = len(group.counted) + group.identical
        if max(due, runs) < most:
            group.handicap = handicap
        if replicates.races and due > 1:
            group.is_complete = runs >= due


def _cell_winners(best_first: Iterable[ScoredConfiguration], replicates: Replicates) -> list[ScoredConfiguration]:
    winners: dict[str, ScoredConfiguration] = {}
    for group in best_first:
        winners.setdefault(replicates.grid.cell_of(group.members[0].trial), group)
    return list(winners.values())


def _pareto_configurations(groups: list[ScoredConfiguration]) -> list[ScoredConfiguration]:
    """Return the configurations on the Pareto front, in the given order.

    Those that are stale, have a diverged replicate or stopped early compete only if there are no others.
    """
    rivals = [group for group in groups if group.counted and group.members[0].may_win]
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
