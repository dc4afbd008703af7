"""Decides which trials the rest of `limits.device_hours` and `limits.cost` can pay for.

Enough is held back for the leading trial to finish, and a trial that could not finish does not go on.

The "leader" is the best unfinished trial that can still finish. Wherever a "share" is named, it is a fraction of the
whole budget.
"""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from orchestrator.core.history import History
from orchestrator.core.scoring.objective import constraints_of
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.budget.forecast import CostForecast
from orchestrator.search.budget.paused_trials import PausedTrials
from orchestrator.search.budget.spending import Spending
from orchestrator.search.candidate import Candidate
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

# These three are fractions of the budget.
ALLOWED_OVERRUN = 0.04  # lets a trial finish whose cost was estimated a little short
BLIND_RESERVE = 0.4  # held back for the leader, while no trial has shown how long a run is
MAX_RESERVE_FOR_REPEATS = 0.5

SNAPSHOT_SECONDS = 0.05  # for so long, one look at all the slots serves every verdict
REPORTS_TO_KNOW_PACE = 2


class _Snapshot(NamedTuple):
    """The state of the budget at one moment, on which the verdicts for all trials rest."""

    time: float
    left: float
    leader: Candidate | None
    leader_reserve: float  # what is held back for the leader to finish
    cost_to_stop_others: float  # each of the other running trials may need another report before it stops
    cost_to_finish_others: float
    costs_are_known: bool  # false if the cost of finishing had to be guessed, for the leader or for another


class Budget:
    """Lets trials start and go on while the budget lasts. Without a limit it is false, and allows everything.

    All amounts are fractions of whichever limit is closer to being reached.

    Attributes:
        refused: Whether it has kept anything from running.
        chosen: The leader that other trials have had to give way to.
    """

    def __init__(
        self, spec: Spec, history: History, trials: Mapping[str, Candidate], shared_depth: Callable[[Candidate], int]
    ) -> None:
        """`shared_depth` gives the step up to which a trial could take its training over from another."""
        self.refused = False
        self.chosen: Candidate | None = None
        self._spec = spec
        self._trials = trials
        self._spending = Spending(spec, history)
        self._forecast = CostForecast(spec.recipe, self._spending, trials, shared_depth)
        self.limits = self._spending.limits
        self._final_repeats = spec.final_repeats
        self._running: dict[Candidate, None] = {}  # a set that keeps its order
        # Scores of different blocks do not compare, so there the trial that has come furthest leads.
        self._standing = _progress_to_come if spec.settings.blocks else _latest_loss
        self._paused = PausedTrials(self._standing)  # without repeats, which never lead
        self._best_completed_loss = math.inf
        self._snapshot: _Snapshot | None = None

    def __bool__(self) -> bool:
        return bool(self.limits)

    @property
    def key(self) -> str:
        """The spec key of the limit that is closer to being reached."""
        return f"limits.{self._spending.closest_limit}"

    # What has happened

    def begin(self, trial: Candidate) -> None:
        """Note that the trial has been chosen for a slot."""
        if self.limits:
            self._paused.discard(trial)
            self._running[trial] = None
            self._snapshot = None

    def note(self, trial: Candidate) -> None:
        """Note that the trial has joined the sweep, left its slot or changed state."""
        self._snapshot = None
        self._running.pop(trial, None)
        self._paused.discard(trial)
        record = trial.record
        if not self.limits or not record.starts:
            return
        trial.refresh()
        self._spending.charge(record)
        self._spending.on_cpu = record.device == "cpu"
        self._forecast.observe(trial)
        if not trial.running_losses:
            return
        if record.state == "paused" and not trial.repeat:
            self._paused.add(trial)
        elif record.state == "completed" and not trial.repeat and self._sets_the_bar(trial):
            self._best_completed_loss = min(self._best_completed_loss, trial.running_losses[-1])

    def _sets_the_bar(self, completed: Candidate) -> bool:
        """Tell whether an unfinished trial must beat this one's loss to be worth finishing."""
        objectives = self._spec.settings.objective
        if self._spec.replicates.grid.compares_cells or objectives[0].is_evaluated:
            return False
        return not constraints_of(objectives) or score_trial(completed.record, objectives).may_win

    def charge(self, record: TrialRecord) -> None:
        """Count what a trial has used since it was last charged. It need not lie inside the spec."""
        if self.limits:
            self._spending.charge(record)

    # What may run

    def lets_go_on(self, trial: Candidate, reported: bool = False) -> bool:
        """Tell whether a running trial may continue. `reported` says that it has just made a report.

        The leader goes on while anything is left. Another trial goes on if all running trials can finish. Failing that,
        it must be able to finish itself, and what is left beyond the reserves must pay for one more report of each
        running trial other than the leader. A refusal is remembered in `refused`.
        """
        if not self.limits:
            return True
        trial.refresh()
        self._spending.on_cpu = trial.record.device == "cpu"
        if reported:
            self._note_report(trial)
        snapshot = self._current_snapshot()
        cost_to_finish = self._forecast.rest_of_run(trial)
        if reported and cost_to_finish == 0:  # it is at its end, so stopping it would save nothing
            return True

        can_finish = cost_to_finish is not None and cost_to_finish <= snapshot.left + ALLOWED_OVERRUN
        if trial is snapshot.leader:
            overrun = ALLOWED_OVERRUN if can_finish else 0.0
            return self._record_verdict(snapshot.left + overrun > 0)
        beyond_reserves = self._spare(snapshot, for_repeat=trial.repeat)
        if snapshot.costs_are_known and snapshot.cost_to_finish_others <= beyond_reserves + ALLOWED_OVERRUN / 2:
            return True
        if cost_to_finish is not None and not can_finish:
            return self._record_verdict(False)
        return self._record_verdict(beyond_reserves > snapshot.cost_to_stop_others, in_favour_of=snapshot.leader)

    def lets_start(self, trial: Candidate | TrialSpec, runs: int = 1) -> bool:
        """Tell whether the budget can pay for a trial that is not running, or for `runs` runs of a new one.

        A new trial is given as its TrialSpec. This is not a pure question: a refusal is remembered in `refused`, and
        may make the leader `chosen`.
        """
        if not self.limits:
            return True
        snapshot = self._current_snapshot()
        if snapshot.left <= 0:
            return self._record_verdict(False)
        if trial is snapshot.leader:
            return True
        if isinstance(trial, Candidate):
            return self._lets_trial_start(trial, snapshot)
        cost = self._forecast.whole_run(trial)
        needed = 0.0 if cost is None else runs * cost
        return self._record_verdict(self._spare_to_start(snapshot, for_repeat=False) > needed)

    def _lets_trial_start(self, trial: Candidate, snapshot: _Snapshot) -> bool:
        """Tell whether a queued or paused trial that is not the leader may start."""
        record = trial.record
        cost_to_finish = self._forecast.rest_of_run(trial)
        cost_of_one_report = self._forecast.one_report(trial)
        # A trial that the budget stopped without a checkpoint would start from nothing, and lose its reports.
        would_lose_its_curve = record.reason == "budget" and bool(trial.running_losses) and not record.resume_point
        if cost_to_finish is None and would_lose_its_curve:  # and it might not come as far again
            return self._record_verdict(False)
        available = self._spare_to_start(snapshot, for_repeat=trial.repeat)
        needed = cost_of_one_report if cost_to_finish is None else cost_to_finish
        # If not even one more report can be paid for, a paused trial is refused for the leader's sake.
        gives_way = trial.waiting and available <= cost_of_one_report
        return self._record_verdict(available > needed, in_favour_of=snapshot.leader if gives_way else None)

    def affordable_runs(self, trial: TrialSpec) -> float:
        """Return how many trials like this one could start, so that no more workers than that are asked for.

        The result is at least 1. It is infinite without a limit, or while the cost of a run is unknown.
        """
        cost = self._forecast.whole_run(trial) if self.limits else None
        if not cost:
            return math.inf
        return max(self._current_snapshot().left // cost, 1)

    def waiting_leader(self) -> Candidate | None:
        """Choose and return the leader, if a scheduler has paused it and the budget leaves room for nothing else."""
        if not self.refused:
            return None
        leader = self._current_snapshot().leader
        if leader and leader.waiting and self.lets_start(leader):
            self.chosen = leader
            return leader
        return None

    def _record_verdict(self, allowed: bool, in_favour_of: Candidate | None = None) -> bool:
        """Return `allowed`. Remember a refusal, and the leader for whose sake it was made."""
        if not allowed:
            self.refused = True
            if in_favour_of:
                self.chosen = in_favour_of
        return allowed

    # What is left

    def share_for_seconds(self, trial: TrialSpec, seconds: float) -> float:
        """Return the share of the budget that the trial uses in so many seconds."""
        return self._spending.share_for_seconds(trial, seconds)

    def left_for_scope(self, trials: Iterable[Candidate], scope_share: float) -> float:
        """Return what is left for one scheduler's trials, which together are due `scope_share` of the budget.

        That fraction applies to what remains after the trials outside the spec and the reserve for repeats.
        """
        left_in_all = self._left() - self._reserve_for_repeats()
        if scope_share == 1:
            return left_in_all
        used_outside_spec = self._spending.share_used_outside(self._trials)
        used_by_scope = self._spending.share_used_by(trial.record for trial in trials)
        due_to_scope = (1 - used_outside_spec - self._reserve_for_repeats()) * scope_share
        return min(left_in_all, due_to_scope - used_by_scope)

    def _left(self) -> float:
        return self._spending.share_left(trial.record for trial in self._running)

    def _reserve_for_repeats(self) -> float:
        """Return what is held back for the repeats that follow the search."""
        if not self._final_repeats:
            return 0.0
        cost_of_one = self._forecast.whole_run(self._spec.cells[0].first) or 0
        return min(self._final_repeats * cost_of_one, MAX_RESERVE_FOR_REPEATS)

    def _spare(self, snapshot: _Snapshot, for_repeat: bool) -> float:
        """Return what is left beyond the reserves. A repeat may draw on the reserve for repeats."""
        reserve_for_repeats = self._reserve_for_repeats()
        spare = snapshot.left - snapshot.leader_reserve
        return spare if for_repeat else spare - reserve_for_repeats

    def _spare_to_start(self, snapshot: _Snapshot, for_repeat: bool) -> float:
        """Return what is left for one more trial, beyond the reserves and what the running trials will take.

        Where a scheduler may end trials early, the running ones count only with their next report, not their whole run.
        """
        spare = self._spare(snapshot, for_repeat)
        may_end_early = self._spec.settings.scheduler.kind.judges and not for_repeat
        return spare - (snapshot.cost_to_stop_others if may_end_early else snapshot.cost_to_finish_others)

    # The snapshot and its leader

    def _note_report(self, trial: Candidate) -> None:
        """Drop the snapshot if the trial's latest report shows its pace, or may have made it the leader."""
        if len(trial.progress) <= REPORTS_TO_KNOW_PACE:
            self._forecast.count_observation()
            self._snapshot = None
            return
        leader = self._snapshot.leader if self._snapshot else None
        loss_to_beat = leader.running_losses[-1] if leader and leader.running_losses else self._best_completed_loss
        if trial.running_losses[-1] <= loss_to_beat:
            self._snapshot = None

    def _current_snapshot(self) -> _Snapshot:
        if not self._snapshot or abs(time.time() - self._snapshot.time) >= SNAPSHOT_SECONDS:
            self._snapshot = self._take_snapshot()
        return self._snapshot

    def _take_snapshot(self) -> _Snapshot:
        """Work out what is left, which trial leads, and what the running trials will still take."""
        left = self._left()
        leader = self._find_leader(left)
        leader_cost = self._forecast.rest_of_run(leader) if leader else 0.0
        others = [trial for trial in self._running if trial is not leader]
        costs_to_finish = [self._forecast.rest_of_run(trial) for trial in others]
        costs_to_stop = [self._forecast.one_report(trial) for trial in others]
        cost_pairs = zip(costs_to_finish, costs_to_stop, strict=True)
        return _Snapshot(
            time=time.time(),
            left=left,
            leader=leader,
            leader_reserve=BLIND_RESERVE if leader_cost is None else leader_cost,
            cost_to_stop_others=sum(costs_to_stop),
            cost_to_finish_others=sum(to_finish or to_stop for to_finish, to_stop in cost_pairs),
            costs_are_known=leader_cost is not None and None not in costs_to_finish,
        )

    def _find_leader(self, left: float) -> Candidate | None:
        """Return the best unfinished trial that can still finish, or None if a completed trial is better.

        Once others have given way to a leader, it yields only to a running trial that has come at least as far.
        If no trial has completed and none can finish, the one that has come furthest leads, running ones first.
        """
        chosen = self.chosen
        is_unfinished = chosen is not None and not chosen.repeat and (chosen in self._running or chosen in self._paused)
        if chosen and is_unfinished and self._may_finish(chosen, left):
            best = next(self._unfinished_best_first())
            has_overtaken = best.record.state == "running" and best.reached >= chosen.reached
            return best if has_overtaken else chosen

        any_completed = self._best_completed_loss < math.inf
        for trial in self._unfinished_best_first():
            if any_completed and _latest_loss(trial) >= self._best_completed_loss:
                return None
            if self._may_finish(trial, left):
                return trial
        if any_completed:
            return None
        unfinished = self._unfinished_best_first()
        return max(unfinished, key=lambda trial: (trial.record.state == "running", trial.reached), default=None)

    def _unfinished_best_first(self) -> Iterator[Candidate]:
        """Yield the running and paused trials that are no repeats, in the order of their latest losses."""
        running = sorted((trial for trial in self._running if not trial.repeat), key=self._standing)
        return heapq.merge(running, self._paused, key=self._standing)

    def _may_finish(self, trial: Candidate, left: float) -> bool:
        """Tell whether what is left pays for the rest of the trial's run. An unknown cost is taken to fit."""
        return (self._forecast.rest_of_run(trial) or 0) <= left + ALLOWED_OVERRUN


def _progress_to_come(trial: Candidate) -> float:
    return -trial.reached


def _latest_loss(trial: Candidate) -> float:
    return trial.running_losses[-1] if trial.running_losses else math.inf
