"""Decides what each free slot does next, from what the spec asks for and the history lacks.

The planner is the driver's one way into the search. It hands most of the work to these parts:

- `roster` lists the trials and holds the queue, and `layout` groups the cells under schedulers.
- `admission` says what may start, `configurations` draws new trials, and `replicate_schedule` times their repeats.
- `resumption` says which checkpoint an attempt continues from, and `judging` answers its reports.
- `target` says which trial stands at `objective.target`, and so holds all other configurations back.
- `cell_stops` says which open-ended searches are not worth going on with.
- `evaluation_schedule` says when stored weights are evaluated.
- `lifecycle` passes each change of a trial on to all who need it, and `demand` forecasts the work to come.

The package's docstring explains the terms, such as "scope" and "repeat".
"""

import logging
from collections.abc import Callable, Iterator, Sequence

from orchestrator.core.history import History
from orchestrator.core.messages import Action
from orchestrator.core.records import Note, Record, Report, SearchStop
from orchestrator.core.trial_record import TrialRecord
from orchestrator.search.admission import Admission
from orchestrator.search.attempt import Attempt
from orchestrator.search.budget.patience import Patience
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.cell_stops import CellStops
from orchestrator.search.cells import Scope
from orchestrator.search.configurations import ConfigurationFactory
from orchestrator.search.demand import DemandForecast
from orchestrator.search.evaluation_schedule import EvaluationSchedule
from orchestrator.search.judging import ReportJudge
from orchestrator.search.layout import Layout
from orchestrator.search.lifecycle import TrialLifecycle
from orchestrator.search.replicate_schedule import ReplicateSchedule
from orchestrator.search.resumption import Resumption
from orchestrator.search.roster import Roster
from orchestrator.search.samplers.interface import MakeSampler, NoPointYet
from orchestrator.search.samplers.named import named_sampler
from orchestrator.search.schedulers.base import Decision, Scheduler
from orchestrator.search.sharing.step_sharing import Sharing
from orchestrator.search.target import TargetWatch
from orchestrator.search.warm_start.sources import EarlierSweep, WarmStartSources
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

log = logging.getLogger(__name__)


class Planner:
    """Chooses the attempt for each free slot. Every change goes through `emit`, which must apply it to `history`.

    Attributes:
        free_slots: Gives the number of free slots for trials like a given one. The driver sets it.
        ended_by: The key of the limit that has left trials out, or an empty string.
    """

    def __init__(
        self,
        spec: Spec,
        history: History,
        emit: Callable[[Record], None],
        make_sampler: MakeSampler = named_sampler,
        earlier: Sequence[EarlierSweep] = (),
    ) -> None:
        self.spec = spec
        self.settings = spec.settings
        self.objectives = spec.settings.objective
        self.history = history
        self.free_slots: Callable[[TrialSpec], int] = lambda trial: 1
        self.ended_by = ""
        self._emit = emit

        self._roster = Roster(spec)
        self.trials = self._roster.trials
        self.groups = self._roster.groups
        self.ready = self._roster.ready
        self.sharing = Sharing(self.settings, history, self.trials)
        self.budget = Budget(spec, history, self.trials, self.sharing.depth)
        warm_start = WarmStartSources(spec, earlier)
        self._layout = Layout(spec, history, make_sampler, self.sharing, self.budget, warm_start)
        self.cells = self._layout.cells
        self.scopes = self._layout.scopes
        self.pauses = self._layout.pauses

        self._patience = Patience(self.settings.limits.patience, self.objectives)
        self._stops = CellStops(spec, history, self._layout, emit)
        self._factory = ConfigurationFactory(spec, self._roster, warm_start)
        self.replicate_schedule = ReplicateSchedule(spec, self._roster, self._factory)
        self.evaluations = EvaluationSchedule(spec, self._roster, emit)
        self._resumption = Resumption(spec, history, self._factory)
        self._target = TargetWatch(self.objectives, spec.replicates, self._roster)
        self._judge = ReportJudge(self.settings, self._layout, self.budget, self._target)
        self._admission = Admission(
            roster=self._roster,
            layout=self._layout,
            sharing=self.sharing,
            budget=self.budget,
            patience=self._patience,
            replicates=self.replicate_schedule,
            warm_start=warm_start,
            free_slots=lambda trial: self.free_slots(trial),  # looked up at each call, since the driver replaces it
        )
        self._lifecycle = TrialLifecycle(
            spec=spec,
            history=history,
            emit=emit,
            roster=self._roster,
            layout=self._layout,
            sharing=self.sharing,
            budget=self.budget,
            patience=self._patience,
            replicates=self.replicate_schedule,
            warm_start=warm_start,
            target=self._target,
            evaluations=self.evaluations,
            judge=self._judge,
            stops=self._stops,
        )
        self._forecast = DemandForecast(
            roster=self._roster,
            layout=self._layout,
            sharing=self.sharing,
            budget=self.budget,
            admission=self._admission,
        )

    # What the driver asks

    @property
    def active(self) -> int:
        """The number of trials that are queued or running."""
        return self._roster.active

    @property
    def spent_runs(self) -> float:
        """The whole runs that the open-ended searches had spent or committed to, when each was last reviewed."""
        return sum(cell.outlook.spent_runs for cell in self.cells.values())

    @property
    def stops(self) -> list[SearchStop]:
        """The stops of the open-ended searches, once the search has been wound up."""
        return list(self._stops.stops.values())

    @property
    def on_target(self) -> Candidate | None:
        """The trial that stands at `objective.target`. While there is one, only its configuration runs."""
        return self._target.on_target

    @property
    def has_ended_on_target(self) -> bool:
        """Whether a trial stands at the target, and it and all the repeats that it is owed have ended."""
        trial = self.on_target
        if trial is None or self._target.has_work_left(trial):
            return False
        return next(self.replicate_schedule.due_on_target(trial), None) is None

    def is_held_back(self, trial: Candidate) -> bool:
        """Tell whether a trial must not run, since one of another configuration stands at the target."""
        on_target = self.on_target
        return on_target is not None and on_target.spec.group != trial.spec.group

    def has(self, trial: Candidate) -> bool:
        """Tell whether the trial is this planner's. One that an update has left out may still be pausing."""
        return trial in self._roster

    def scheduler(self, trial: Candidate) -> Scheduler:
        """Return the scheduler under which the trial competes."""
        return self._layout.scheduler(trial)

    def demand(self, early: float = 0.0) -> Iterator[tuple[TrialSpec, int]]:
        """Yield examples of the trials to come, in order, each with how many of its kind could start now.

        A trial that waits for another to train their common steps counts from `early` seconds before it can start.
        """
        if self.on_target:
            yield from ((trial.spec, 1) for trial in self._startable_replicates(self.on_target))
        else:
            self._stops.review()
            yield from self._forecast.upcoming(early)

    # What the driver tells

    def restore(self, configurations: list[list[TrialSpec]], stale: Callable[[TrialRecord], object]) -> None:
        """Take up the stored trials, so that the sweep goes on as if it had never stopped.

        `configurations` is the result of `stored_configurations`. `stale` gives a true value for a trial whose code has
        changed since it ran, so that others must not start from its checkpoints, and it reaches no target.
        """
        self.sharing.restore(stale)
        self.evaluations.is_stale = stale
        self._lifecycle.restore(configurations)
        self._target.disregard(stale)
        if not self.on_target:
            # Repeats that joined while their configuration stood at the target stay in the queue after it has left it.
            for trial in self._target.falling_short():
                self._lifecycle.add_repeats(self.replicate_schedule.due_on_target(trial))

    def adopt(self, attempt: Attempt) -> bool:
        """Take over a running attempt after the spec was edited, and return whether this spec still has its trial.

        Call this after `restore`, which has queued the trial. It is taken out of the queue, and the attempt is changed
        to refer to this planner's objects.
        """
        if attempt.evaluation:
            return self.evaluations.adopt(attempt)
        trial = self.trials.get(attempt.id)
        if not trial:
            attempt.trunk = None
            return False
        self.ready.remove(trial)
        attempt.trial = trial
        attempt.trunk = self.sharing.adopt(trial, attempt.trunk, attempt.ran_on)
        self.budget.begin(trial)
        return True

    def without_donor(self, attempt: Attempt) -> None:
        """Change an attempt so that it continues from its trial's own checkpoint, and not from another trial's.

        This undoes a PBT exploit whose donor checkpoint was deleted while the attempt waited for a worker group.
        """
        replacement = self._resumption.attempt(attempt.trial, Decision(trial=attempt.trial))
        attempt.spec = replacement.spec
        attempt.source = replacement.source
        attempt.change = None

    def judge(self, trial: Candidate, report: Report) -> Action:
        """Return whether the trial continues, pauses or stops at a report that has a finite objective.

        Call this before emitting the report, since the verdict decides what the report records.
        """
        self._stops.note_change(trial)
        return self._judge.judge(trial, report)

    def rescore(self) -> None:
        """Look at all trials anew, since the history now scores them by another rule."""
        for scope in self.scopes:
            scope.scheduler.reconsider()
        for trial in self.trials.values():
            self._target.review(trial)
        self._patience.count_anew()
        self._stops.note_change_of_all()

    def settle(self, trial: Candidate, again: bool = False) -> None:
        """Tell the search that a trial has left its slot, once its new state has been emitted.

        With `again`, the trial goes to the front of the queue to be run again.
        """
        if again:
            self._lifecycle.requeue(trial)
        else:
            self._lifecycle.settle(trial)

    def settle_evaluation(self, attempt: Attempt, again: bool) -> None:
        """Tell the search that an evaluation has left its slot. With `again`, it goes to the front of the queue."""
        self.evaluations.settle(attempt, again)
        self.budget.charge(attempt.trial.record)
        if attempt.trial.active and not self.evaluations.is_awaited_by(attempt.trial):
            self._lifecycle.conclude(attempt.trial)

    def withdraw(self, trial: Candidate) -> None:
        """Tell the search that a queued or paused trial has been cancelled."""
        if trial in self.ready:
            self.ready.remove(trial)
        self._lifecycle.settle(trial)

    # Choosing what to run

    def next(self) -> Attempt | None:
        """Return the attempt that a free slot should run, or None if it should stay free for now."""
        if self.evaluations.queue:
            return self.evaluations.queue.popleft()
        attempt = self._choose_on_target(self.on_target) if self.on_target else self._choose()
        if attempt:
            attempt.trunk = self.sharing.lead(attempt.trial)
            self.budget.begin(attempt.trial)
            return attempt
        if not self.evaluations.is_finished and self._has_search_ended():
            self.evaluations.queue_for_the_best()
        return self.evaluations.queue.popleft() if self.evaluations.queue else None

    def _has_search_ended(self) -> bool:
        """Tell whether the ranking is final, given that no trial can start now."""
        if self.evaluations.is_busy or self.history.counts["running"]:
            return False
        return bool(self.on_target) or not self._is_anything_under_way()

    def _choose_on_target(self, on_target: Candidate) -> Attempt | None:
        """Return an attempt that finishes the trial at the target or one of its repeats, if any has yet to start."""
        self._lifecycle.add_repeats(self.replicate_schedule.due_on_target(on_target))
        for trial in self._startable_replicates(on_target):
            if not self.budget.lets_start(trial):
                self.ended_by = self.budget.key
            elif trial.waiting:
                return self._continue_paused(trial, self.scheduler(trial).go_on(trial))
            else:
                self.ready.remove(trial)
                return self._resumption.attempt(trial, Decision())
        return None

    def _startable_replicates(self, trial: Candidate) -> list[Candidate]:
        """Return the trials of this one's configuration that are queued, or that their scheduler has paused."""
        idle = [member for member in self.groups[trial.spec.group] if member.record.state != "running"]
        return [member for member in idle if member.waiting or (member.active and member in self.ready)]

    def _choose(self) -> Attempt | None:
        """Return an attempt of a queued trial, of one that a scheduler continues, or else of the best paused trial.

        The last applies only once the budget has refused other work. When there is no attempt and nothing runs, the
        search is wound up. That may queue more work, such as the repeats of the best, and the loop then starts over.
        """
        while True:
            queued = self._admission.first_startable()
            if queued and not queued.repeat and self.scheduler(queued).rules_out(queued):
                self._lifecycle.turn_away(queued)
                continue
            if queued:
                self.ready.remove(queued)
                return self._resumption.attempt(queued, Decision())
            attempt = self._ask_schedulers()
            if attempt:
                return attempt
            if self._admission.first_startable():  # a scheduler has queued a new trial
                continue
            leader = self.budget.waiting_leader()
            if leader:
                return self._continue_paused(leader, self.scheduler(leader).go_on(leader))
            if self._is_anything_under_way():
                return None
            if not self._shelve_unaffordable() and not self._conclude_search():
                return None

    def _is_anything_under_way(self) -> bool:
        """Tell whether any trial runs or may yet start. Once the budget has refused one, the queue does not count."""
        if self.budget.refused:
            return self.active != len(self.ready)
        return self.active != 0

    def _ask_schedulers(self) -> Attempt | None:
        """Offer a free slot to each scope in turn, until one continues a paused trial or queues one that can start.

        Only the attempt of a paused trial is returned. New trials go through the queue.
        """
        self._patience.update()
        self._stops.review()
        for scope in self._layout.scopes_in_turn():
            attempt = self._ask_scheduler(scope)
            if attempt:
                return attempt
            if self._admission.first_startable():
                break
        return None

    def _ask_scheduler(self, scope: Scope) -> Attempt | None:
        """Follow one scheduler's decisions until the slot has work. Return the attempt if it continues a paused trial.

        New trials are only queued, and the result is then None. It may take several decisions, since a new trial may
        have to wait for another to train their common steps.
        """
        scheduler = scope.scheduler
        while not self._admission.first_startable() and not self._admission.too_many_wait():
            self._stops.review()
            scheduler.closing = self._patience.is_out or scope.is_stopped
            note = scope.guide.review() if scope.guide else None
            if note:
                self._emit(note)
            decision = (scope.active_guide or scheduler).pick(self._admission.open_cell(scope))
            self._lifecycle.save_notes(scheduler)
            if decision is None:
                return None
            if decision.trial:
                if not self.budget.lets_start(decision.trial):
                    return None
                self._take_turn(scope, decision, decision.trial.record.id)
                return self._continue_paused(decision.trial, decision)
            if not self._add_configuration(scope, decision):
                return None
        return None

    def _continue_paused(self, trial: Candidate, decision: Decision) -> Attempt:
        self._roster.activate(trial)
        self._stops.note_change(trial)
        return self._resumption.attempt(trial, decision)

    def _take_turn(self, scope: Scope, decision: Decision, trial_id: str) -> None:
        """Count a turn for the scope, and store its scheduler's note with the trial that gets the slot."""
        scope.turns += 1
        if decision.note:
            self._emit(Note(id=trial_id, facts=decision.note))

    def _add_configuration(self, scope: Scope, decision: Decision) -> bool:
        """Queue a new configuration in the cell whose turn it is, or close that cell if it has no more.

        Return False if neither happened, because the sampler waits for a running trial.
        """
        cell = scope.open[0]
        try:
            first = self._factory.draw(cell, decision.points)
        except NoPointYet:
            if self.active:
                return False
            first = None
            log.warning(f"The sampler offers no point although nothing runs, so {cell.left} trials are left out.")
        if first:
            self._take_turn(scope, decision, first.id)
            trial = self._lifecycle.add_configuration(first)
            self._lifecycle.add_relatives(trial)
        else:
            self._layout.exhaust(cell)
        scope.pass_turn(cell)
        return True

    # Winding up, once nothing runs

    def _shelve_unaffordable(self) -> bool:
        """Set aside the queued trials that the budget cannot pay for. Return whether there were any.

        `_choose` has found that none can start, so each that does not wait for shared steps was refused by the budget.
        """
        unaffordable = [trial for trial in self.ready if not self.sharing.waits(trial)]
        for trial in unaffordable:
            self.ended_by = self.budget.key
            self._lifecycle.shelve(trial)
        return bool(unaffordable)

    def _conclude_search(self) -> bool:
        """Store the stops, prune what is left paused, and queue the repeats of the best. Return if that made work.

        If a limit has left configurations unstarted or trials paused, this also notes it in `ended_by`.
        """
        self._stops.store()
        has_unstarted_configurations = self._roster.room() > 0 and any(scope.next_cell() for scope in self.scopes)
        if has_unstarted_configurations or (self.budget.refused and self._has_paused_trials()):
            self.ended_by = self._limit_that_ended_the_search()
        for scope in self.scopes:
            if scope.scheduler.pauses:
                self._prune_paused(scope.scheduler)
        self._lifecycle.add_repeats(self.replicate_schedule.due_after_search())
        return any(not self.sharing.waits(trial) for trial in self.ready)

    def _has_paused_trials(self) -> bool:
        return any(trial.waiting for trial in self.trials.values())

    def _limit_that_ended_the_search(self) -> str:
        if self._patience.is_out:
            return "limits.patience"
        return self.budget.key if self.budget.refused else ""

    def _prune_paused(self, scheduler: Scheduler) -> None:
        """Prune all of a scheduler's paused trials. PBT members keep their checkpoints if the budget has run out."""
        for trial in scheduler.trials:
            if trial.waiting:
                for_budget = self.budget.refused
                keep_checkpoint = for_budget and self.settings.scheduler.kind.mutates
                self._lifecycle.prune(trial, for_budget=for_budget, keep_checkpoint=keep_checkpoint)
