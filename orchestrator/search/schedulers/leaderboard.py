"""Describes how the trials under `auto` stand at one moment.

Losses are only compared within a "phase". Under a wsd learning rate schedule (warmup, stable, decay), the stable part
and the cooldown are two phases for each length of run. All other schedules have one phase in common.
"""

import bisect
import heapq
import itertools
import math
from functools import cached_property
from typing import NamedTuple

from orchestrator.search.candidate import SLACK, Candidate, Phase
from orchestrator.search.models import curves
from orchestrator.search.schedulers.trial_sample import Sample

ONE_LEADER_IN = 3  # trials, at each rung
FINISHERS = 2  # so many of the best completed trials show how a run goes on
EARLY_SHARE = 0.15  # of a run. A trial's "early rank" is that at the highest rung within it


class _StableLeader(NamedTuple):
    """The best trial of one length of wsd schedule, before the cooldown."""

    trial: Candidate
    loss: float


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

    @property
    def is_leader_stuck(self) -> bool:
        """Whether the best trial seems to learn nothing."""
        return any(leader in self._stuck for leader in self.top(1))

    def losses(self, until: float = math.inf, trust_stuck_leader: bool = False) -> list[float]:
        """Return the loss of each scored trial as the models see it. A stuck trial is as bad as one that diverged.

        Args:
            until: A trial that has passed this progress counts with the loss that it had there.
            trust_stuck_leader: Count none as stuck, since a stuck leader may have converged before its first report.
        """
        stuck = set() if trust_stuck_leader else self._stuck
        return [math.inf if trial in stuck else self._loss_until(trial, until) for trial in self.scored]

    def _loss_until(self, trial: Candidate, progress: float) -> float:
        present_loss = self.loss(trial)
        earlier_loss = trial.loss_at(progress) if present_loss < math.inf else None
        return present_loss if earlier_loss is None else earlier_loss

    def early_losses(self) -> list[float]:
        """Return the loss of each scored trial at the rung that gives its early rank, as the models see it."""
        early_rungs = [rung for rung in self.rungs if rung * SLACK <= EARLY_SHARE * self.end]
        return self.losses(until=max(early_rungs, default=self.first_rung))

    @property
    def first_rung(self) -> float:
        """The progress at which trials are first compared. Without rungs, that is only at their ends."""
        return self.rungs[0] if self.rungs else math.inf

    def next_rung(self, trial: Candidate) -> int:
        """Return the index of the first rung that the trial has not reached, or the number of rungs past the last."""
        return bisect.bisect_right(self.rungs, trial.reached / SLACK)

    def known_losses(self, rung: float) -> dict[int, float]:
        """Return the losses that are known at a rung, by the trial's index in `scored`. Infinity stands for the end.

        A settled trial is known at every rung. A hopeless one counts with the loss at which it would probably end.
        """
        losses = {}
        for index, trial in enumerate(self.scored):
            loss = trial.loss_at(rung)
            if loss is None and trial in self._settled_set:
                loss = self.final_loss(trial) if rung == math.inf else self.loss(trial)
            if loss is not None:
                losses[index] = math.inf if trial in self._stuck else loss
        return losses

    @cached_property
    def finishers(self) -> list[Candidate]:
        """The best few trials that have completed and are not stuck, best first."""
        completed = [trial for trial in self.scored if trial.record.state == "completed" and trial not in self._stuck]
        return heapq.nsmallest(FINISHERS, completed, key=self.loss)

    def final_loss(self, trial: Candidate) -> float:
        """Return the loss at which the trial has ended, or would end if it went on as the best completed one did."""
        if not self.finishers or trial.record.state in ("completed", "diverged"):
            return self.loss(trial)
        return curves.final_loss_like(self.finishers[0], trial)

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
        return best_loss is not None and curves.is_hopeless(trial, best_loss, self.end, self.finishers)

    @cached_property
    def settled(self) -> list[Candidate]:
        """The trials whose result is known: those that have completed or diverged, and the hopeless ones."""
        return [
            trial for trial in self.scored if trial.record.state in ("completed", "diverged") or self.is_hopeless(trial)
        ]

    @cached_property
    def _settled_set(self) -> set[Candidate]:
        return set(self.settled)

    @cached_property
    def contenders(self) -> list[Candidate]:
        """The paused trials that are still worth continuing."""
        return [trial for trial in self.scored if trial.waiting and trial not in self._settled_set]

    def share_ahead(self, trial: Candidate, rung: float) -> float:
        """Return the share of the trials that have reached a rung in this one's phase, and were better there.

        A stuck trial is behind all that are not.
        """
        phase = trial.phase_at(rung)
        own_standing = (trial in self._stuck, trial.loss_at(rung))
        ahead = 0
        total = 0
        for other, weight in zip(self.scored, self.weights, strict=True):
            loss = other.loss_at(rung)
            if loss is None or other.record.state == "diverged" or other.phase_at(rung) != phase:
                continue
            total += weight
            if (other in self._stuck, loss) < own_standing:
                ahead += weight
        return ahead / total if total else 0.0

    def is_among_leaders(self, trial: Candidate) -> bool:
        """Tell whether the trial was in the best third at the last rung that it reached. It is so before the first."""
        rungs_reached = self.rungs[: self.next_rung(trial)]
        return not rungs_reached or self.share_ahead(trial, rungs_reached[-1]) < 1 / ONE_LEADER_IN
