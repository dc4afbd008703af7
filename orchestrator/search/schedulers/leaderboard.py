"""Describes how the trials under `auto` stand at one moment.

Losses are only compared within a "phase". Under a wsd learning rate schedule (warmup, stable, decay), the stable part
and the cooldown are two phases for each length of run. All other schedules have one phase in common.
"""

import heapq
import itertools
import math
import statistics
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from orchestrator.search.candidate import SLACK, Candidate, Phase
from orchestrator.search.models import curves
from orchestrator.search.schedulers.costs import Costs
from orchestrator.search.schedulers.trial_sample import Sample

ONE_PROMOTED_IN = 4  # trials, at each rung


class _StableLeader(NamedTuple):
    """The best trial of one length of wsd schedule, before the cooldown."""

    trial: Candidate
    loss: float


class _Ranking(NamedTuple):
    """The trials of one phase that have reached a rung, best first, and stuck ones last."""

    ranks: dict[Candidate, int]  # counted from 0, among all the trials that these stand for
    size: int  # the number of those trials

    def promotion_count(self, at_least_one: bool) -> int:
        """Return how many of the best are promoted."""
        count = self.size // ONE_PROMOTED_IN
        return max(count, 1) if at_least_one else count


class Leaderboard:
    """A snapshot of one scope's trials. It caches what it works out, so make a new one for each decision.

    Attributes:
        sample: The trials that it knows, which in a large search stand for all.
        end: The progress of a whole run, or a guess at it.
        rungs: The progress at each rung, from the lowest up.
        scored: The trials with a result: those that have diverged, and those with a loss that have not failed.
        weights: For how many trials each of those stands.
    """

    def __init__(self, sample: Sample, end: float, rungs: list[float]) -> None:
        self.end = end
        self.rungs = rungs
        self.sample = sample
        self.scored = [
            trial
            for trial in sample.trials
            if trial.record.state == "diverged" or (trial.running_losses and trial.record.state != "failed")
        ]
        self.weights = [sample.weights.get(trial, 1) for trial in self.scored]

    def loss(self, trial: Candidate) -> float:
        """Return the trial's present loss, which is infinite if it has none or has diverged."""
        if not trial.running_losses or trial.record.state == "diverged":
            return math.inf
        return trial.running_losses[-1]

    def top(self, count: int) -> list[Candidate]:
        """Return so many of the best trials, best first."""
        return heapq.nsmallest(count, self.scored, key=self.loss)

    @cached_property
    def _stuck(self) -> set[Candidate]:
        """The trials that seem to learn nothing."""
        smoothed_curves = [trial.smoothed_losses for trial in self.scored]
        flags = curves.stuck(smoothed_curves, [self.loss(trial) for trial in self.scored])
        return set(itertools.compress(self.scored, flags))

    def losses(self, until: float = math.inf, trust_stuck_leader: bool = False) -> list[float]:
        """Return the loss of each scored trial as the models see it. A stuck trial is as bad as one that diverged.

        Args:
            until: A trial that has passed this progress counts with the loss that it had there.
            trust_stuck_leader: If the best trial is stuck, count none as stuck, since it may have converged before
                its first report.
        """
        stuck = self._stuck
        if trust_stuck_leader and min(self.scored, key=self.loss) in stuck:
            stuck = set()
        return [math.inf if trial in stuck else self._loss_until(trial, until) for trial in self.scored]

    def _loss_until(self, trial: Candidate, progress: float) -> float:
        present_loss = self.loss(trial)
        earlier_loss = trial.loss_at(progress) if present_loss < math.inf else None
        return present_loss if earlier_loss is None else earlier_loss

    def early_losses(self) -> list[float]:
        """Return the loss of each scored trial at the highest rung, as the models see it."""
        return self.losses(until=max(self.rungs, default=math.inf))

    @cached_property
    def _stable_leaders(self) -> dict[Phase, _StableLeader]:
        """The trial with the best loss before its cooldown, for each length of wsd schedule."""
        leaders: dict[Phase, _StableLeader] = {}
        for trial in self.scored:
            stable = trial.loss_before_cooldown()
            if stable and (stable.phase not in leaders or stable.loss < leaders[stable.phase].loss):
                leaders[stable.phase] = _StableLeader(trial=trial, loss=stable.loss)
        return leaders

    def leaders_before_cooldown(self) -> list[Candidate]:
        """Return the best trial of each length of wsd schedule, going by the loss before the cooldown."""
        return [leader.trial for leader in self._stable_leaders.values()]

    def first_to_run_for(self, trial: Candidate) -> Candidate:
        """Return the trial to continue when this one has been chosen: itself, or a shorter one that trains its steps.

        The shorter one must be paused, begin like this trial (have the same root), and lead its length of wsd schedule.
        Such a leader will run anyway, and it leaves a checkpoint from which the longer trials can go on. Among several,
        the shortest is returned.
        """
        if not trial.spec.root:
            return trial
        shortest = trial
        shortest_length = trial.phase_at(trial.reached).length
        for phase, (leader, _) in self._stable_leaders.items():
            if leader.waiting and leader.spec.root == trial.spec.root and phase.length < shortest_length:
                shortest = leader
                shortest_length = phase.length
        return shortest

    @cached_property
    def _loss_to_beat(self) -> dict[Phase, float]:
        """The best loss in each phase. A cooldown has none, since how it begins says nothing of how it ends."""
        best_losses = {Phase(): min(map(self.loss, self.scored), default=math.inf)}
        for phase, leader in self._stable_leaders.items():
            best_losses[phase] = leader.loss
        return best_losses

    def is_hopeless(self, trial: Candidate) -> bool:
        """Tell whether the trial's own curve says that it will not catch the best of its phase."""
        if len(trial.running_losses) < 2:
            return False
        best_loss = self._loss_to_beat.get(trial.phase_at(trial.reached))
        return best_loss is not None and curves.is_hopeless(trial, best_loss, self.end)

    @cached_property
    def settled(self) -> list[Candidate]:
        """The trials whose result is known: those that have completed or diverged, and the hopeless ones."""
        return [
            trial for trial in self.scored if trial.record.state in ("completed", "diverged") or self.is_hopeless(trial)
        ]

    @cached_property
    def contenders(self) -> list[Candidate]:
        """The paused trials that are still worth continuing."""
        return [trial for trial in self.scored if trial.waiting and not self.is_hopeless(trial)]

    def _rankings_at(self, rung: float) -> list[_Ranking]:
        """Return the trials that have reached a rung, as one ranking for each phase."""
        losses: dict[Candidate, float] = {}
        for trial in self.sample.trials:
            loss = trial.loss_at(rung)
            if loss is not None and trial.record.state != "diverged":
                losses[trial] = loss
        ranks_by_phase: dict[Phase, dict[Candidate, int]] = defaultdict(dict)
        sizes: Counter[Phase] = Counter()
        for trial in sorted(losses, key=lambda trial: (trial in self._stuck, losses[trial])):
            phase = trial.phase_at(rung)
            ranks_by_phase[phase][trial] = sizes[phase]
            sizes[phase] += self.sample.weights.get(trial, 1)
        return [_Ranking(ranks=ranks, size=sizes[phase]) for phase, ranks in ranks_by_phase.items()]

    def leaders_at(self, rung: float, at_least_one: bool) -> list[Candidate]:
        """Return the trials that rank well enough at a rung to be promoted.

        These are the best quarter in each phase. `at_least_one` promotes the best even among fewer than four trials.
        """
        leaders: list[Candidate] = []
        for ranking in self._rankings_at(rung):
            count = ranking.promotion_count(at_least_one)
            leaders.extend(trial for trial, rank in ranking.ranks.items() if rank < count)
        return leaders

    def promotable(self, costs: Costs, at_least_one: bool) -> list[Candidate]:
        """Return the paused trials that have earned the next rung, with those of the highest rung first.

        `at_least_one` is as in `leaders_at`.
        """
        contenders = set(self.contenders)
        promotable = []
        for rung, next_rung in reversed(list(itertools.pairwise(self.rungs))):
            for ranking in self._rankings_at(rung):
                count = ranking.promotion_count(at_least_one)
                due = {
                    rank: trial
                    for trial, rank in ranking.ranks.items()
                    if rank < count and trial in contenders and trial.reached < next_rung * SLACK
                }
                if not due:
                    continue
                # A costly trial must rank higher: one at four times the usual cost, in the better half of the leaders.
                usual_cost = statistics.median(costs.whole_run(trial) for trial in ranking.ranks)
                for rank, trial in due.items():
                    if rank * math.sqrt(costs.whole_run(trial) / usual_cost) < count:
                        promotable.append(trial)
        if self.rungs:
            # The rungs move up once a run has turned out long, which leaves some paused trials below the lowest.
            promotable.extend(trial for trial in self.contenders if trial.reached < self.rungs[0] * SLACK)
        return promotable
