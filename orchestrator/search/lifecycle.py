"""Tells every part of the search when a trial joins the sweep, leaves its slot or is pruned."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from orchestrator.core.history import History
from orchestrator.core.records import Record, StateChange
from orchestrator.core.trial_record import ENDED
from orchestrator.search.budget.patience import Patience
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.cell_stops import CellStops
from orchestrator.search.configurations import sampler_learns_from_pauses
from orchestrator.search.evaluation_schedule import EvaluationSchedule
from orchestrator.search.judging import ReportJudge
from orchestrator.search.layout import Layout
from orchestrator.search.replicate_schedule import ReplicateSchedule
from orchestrator.search.roster import Roster
from orchestrator.search.schedulers.base import Scheduler
from orchestrator.search.sharing.step_sharing import Sharing
from orchestrator.search.stored_searches import StoredSearches
from orchestrator.search.stored_trials import (
    SEARCH_STOPPED,
    budget_verdict,
    has_more_budget,
    is_done,
    prune_verdict,
    was_left_by_stop,
)
from orchestrator.search.target import TargetWatch
from orchestrator.search.warm_start.sources import WarmStartSources
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec

MAX_RELATIVES_AT_ONCE = 256  # trials that join together to share steps. Each later event goes through them all


@dataclass(kw_only=True, eq=False)
class TrialLifecycle:
    """Carries out each change in a trial's life, and keeps the ledger and the parts of the search in step with it."""

    spec: Spec
    history: History
    emit: Callable[[Record], None]
    roster: Roster
    layout: Layout
    sharing: Sharing
    budget: Budget
    patience: Patience
    replicates: ReplicateSchedule
    warm_start: WarmStartSources
    target: TargetWatch
    evaluations: EvaluationSchedule
    judge: ReportJudge
    stops: CellStops

    # Joining

    def restore(self, configurations: Iterable[Sequence[TrialSpec]]) -> None:
        """Add the stored configurations, each given as its first trial followed by its stored repeats."""
        joining: list[tuple[TrialSpec, list[TrialSpec]]] = []
        for first, *repeats in configurations:
            due = [repeat for repeat in repeats if self.replicates.is_due_at_start(self.history.trials[repeat.id])]
            self.roster.reserve(trial.id for trial in (first, *due))
            joining.append((first, due))
        self._reopen_searches([first for first, _ in joining])
        for first, due in joining:
            record = self.add_configuration(first, due).record
            cell = self.layout.cells[first.cell]
            # Count the turns that the scope took in earlier runs, so that scopes and cells go on in the same order.
            resumes_after_pauses = record.starts - record.attempts
            cell.scope.turns += 1 + resumes_after_pauses
            cell.scope.pass_turn(cell)
        for trial in list(self.roster.ready):
            self.add_relatives(trial)
        self.layout.mark_followers()
        for scope in self.layout.scopes:
            self._prune_given_up(scope.scheduler)

    def _reopen_searches(self, first_trials: Sequence[TrialSpec]) -> None:
        """In each cell whose search goes on after a stop, pause the trials again that the stop left pruned."""
        searches = StoredSearches(self.spec, self.history, first_trials)
        for trial in first_trials:
            record = self.history.trials.get(trial.id)
            goes_on = searches.goes_on(self.layout.cells[trial.cell].planned)
            if record and goes_on and was_left_by_stop(record, self.spec.settings):
                self.emit(StateChange(id=trial.id, state="paused", reason="scheduler", time=time.time()))

    def add_configuration(self, first: TrialSpec, stored_repeats: Sequence[TrialSpec] = ()) -> Candidate:
        """Add a new or stored configuration to the sweep, and return its first trial.

        Trials with work left are queued. If the first trial has already ended, the sampler is told its outcome.
        """
        cell = self.layout.cells[first.cell]
        self.layout.count_configuration(cell)
        if cell.sampler:
            cell.sampler.add(first.point, given=first.point in cell.planned.starts)
        trial = self._add_trial(first, repeat=False)
        cell.trials.append(trial)
        self.add_repeats(stored_repeats)
        has_ended_before = not trial.active and not trial.waiting
        if has_ended_before:
            self._conclude_configuration(trial)
        elif trial.waiting:
            self._tell_sampler(trial)
        if self.roster.room() <= 0:
            self.sharing.expect_no_more()
        return trial

    def add_repeats(self, repeats: Iterable[TrialSpec]) -> None:
        """Add further replicates of configurations that the sweep has."""
        for repeat in repeats:
            self._add_trial(repeat, repeat=True)

    def add_relatives(self, trial: Candidate) -> None:
        """Add the grid trials that begin like this one (its lineage), so that they can share their first steps.

        With all of them in the queue, the longest can run first and save a checkpoint wherever another differs from it.
        Nothing is added for a repeat, for a trial that a sampler drew, or for one that shares no steps.
        """
        if not trial.spec.root or trial.spec.cell.searched or trial.repeat:
            return
        lineage = self.sharing.lineages[trial.spec.root]
        members = [trial]
        for relative in list(itertools.islice(lineage.coming.values(), MAX_RELATIVES_AT_ONCE)):
            is_new = relative.group not in self.roster.groups
            if relative.cell in self._grid_cells_within_limit and is_new and self.roster.room() > 0:
                self.layout.cells[relative.cell].scope.turns += 1
                members.append(self.add_configuration(relative))
        if len(lineage.unfinished) > 1:
            self.add_repeats(self.replicates.due_with_lineage(members))

    @cached_property
    def _grid_cells_within_limit(self) -> set[Cell]:
        """The cells without a searched axis that `limits.trials` lets start."""
        cells = self.spec.cells
        trial_limit = self.spec.settings.limits.trials
        if trial_limit:
            cells = cells[: math.ceil(trial_limit / self.spec.replicates.certain_count)]
        return {planned.cell for planned in cells if not planned.cell.searched}

    def _add_trial(self, spec: TrialSpec, repeat: bool) -> Candidate:
        """Add one trial, new or stored, and queue it if it has work left.

        A trial that was pruned for want of budget becomes paused again if the budget has been raised. A trial that its
        scheduler has paused is not queued, since the scheduler decides when it goes on.
        """
        settings = self.spec.settings
        self._record_definition(spec)
        record = self.history.trials[spec.id]
        trial = Candidate(record=record, spec=spec, objective=settings.objective[0], repeat=repeat)
        self.roster.add(trial)
        self.stops.note_change(trial)
        if has_more_budget(record, settings):
            self.emit(StateChange(id=spec.id, state="paused", reason=record.reason or "scheduler", time=time.time()))
        self.budget.note(trial)

        scheduler = self.layout.scheduler(trial)
        trial.run_lengths = scheduler.run_lengths
        if not repeat:
            scheduler.add(trial, self.history.notes.get(spec.id, []))
            self.warm_start.add(trial)
        awaits_scheduler = trial.waiting and scheduler.pauses and not repeat
        if not is_done(record, settings) and not awaits_scheduler:
            self.roster.enqueue(trial)

        self.sharing.note(trial, queued=trial.active)
        if not trial.active and self.evaluations.queue_deciding(trial):
            self.roster.activate(trial)
            return trial
        self.judge.note_state(trial)
        self._count_against_patience(trial)
        self.target.note_state(trial)
        return trial

    def _record_definition(self, spec: TrialSpec) -> None:
        """Write the trial's definition to the ledger, unless the present run has it already and it is unchanged."""
        stored = self.history.trials.get(spec.id)
        definition = spec.definition()
        is_unchanged = (
            stored is not None
            and stored.config == definition.config
            and stored.params == definition.params
            and stored.group == definition.group
        )
        if not is_unchanged or spec.id not in self.history.runs[-1].trials:
            self.emit(definition)

    # Leaving a slot or the queue

    def requeue(self, trial: Candidate) -> None:
        """Put a trial that has lost its slot at the front of the queue."""
        self.budget.note(trial)
        self.sharing.note(trial, queued=True)
        self.stops.note_change(trial)
        self.roster.ready.appendleft(trial)

    def settle(self, trial: Candidate) -> None:
        """Tell all parts of the search that a trial has ended, failed or paused, once its record says so.

        A trial whose standing depends on evaluations stays active until those have ended, and is concluded then.
        """
        self.budget.note(trial)
        self.roster.deactivate(trial)
        self.sharing.note(trial)
        if self.evaluations.queue_deciding(trial):
            self.roster.activate(trial)
        else:
            self.conclude(trial)

    def conclude(self, trial: Candidate) -> None:
        """Act on the standing of a trial that has left its slot.

        This may queue the configuration's repeats, and prune other paused trials that the scheduler now gives up.
        """
        self.roster.deactivate(trial)
        self.target.note_state(trial)
        self.judge.note_state(trial)
        self.stops.note_change(trial)
        if trial.repeat:
            return
        scheduler = self.layout.scheduler(trial)
        scheduler.observe(trial)
        self._count_against_patience(trial)
        if trial.record.state in (*ENDED, "failed"):
            self._conclude_configuration(trial)
        elif trial.waiting:
            self._tell_sampler(trial)
        self._prune_given_up(scheduler)

    def shelve(self, trial: Candidate) -> None:
        """Take a trial that the budget cannot pay for out of the queue, in a way that a larger budget can undo."""
        self.roster.ready.remove(trial)
        self.roster.deactivate(trial)
        self.sharing.note(trial)
        if trial.record.state in ("paused", "pending"):
            self.prune(trial, for_budget=True, keep_checkpoint=True)

    def turn_away(self, trial: Candidate) -> None:
        """Take a trial that its scheduler has ruled out from the queue, and prune it."""
        self.roster.ready.remove(trial)
        self.roster.deactivate(trial)
        self.prune(trial)
        self._count_against_patience(trial)

    def prune(self, trial: Candidate, for_budget: bool = False, keep_checkpoint: bool = False) -> None:
        """Prune a trial that is not running. If its cell's search has stopped, it reopens when that goes on.

        Args:
            for_budget: The trial reopens if the budget is raised.
            keep_checkpoint: Its checkpoint stays, for that larger budget to continue from.
        """
        settings = self.spec.settings
        verdict = budget_verdict(settings) if for_budget else prune_verdict(settings)
        if trial.waiting and trial.spec.cell in self.stops.stops:
            verdict[SEARCH_STOPPED] = True
        self.emit(
            StateChange(
                id=trial.record.id,
                state="pruned",
                reason="budget" if keep_checkpoint else None,
                verdict=verdict,
                time=time.time(),
            )
        )
        self.sharing.note(trial)
        self.budget.note(trial)
        self.stops.note_change(trial)
        if not trial.repeat:
            self.layout.scheduler(trial).observe(trial)
            self._conclude_configuration(trial)

    def save_notes(self, scheduler: Scheduler) -> None:
        """Write the scheduler's new notes to the ledger. This must precede acting on its decision."""
        while scheduler.unsaved_notes:
            self.emit(scheduler.unsaved_notes.pop(0))

    def _prune_given_up(self, scheduler: Scheduler) -> None:
        """Prune the paused trials that the scheduler will never continue."""
        given_up = scheduler.give_up()
        self.save_notes(scheduler)
        for trial in given_up:
            self.prune(trial)

    def _count_against_patience(self, trial: Candidate) -> None:
        """Count a configuration's first trial for `limits.patience`, if its scheduler regards it as ended."""
        if not trial.repeat and self.layout.scheduler(trial).has_ended(trial):
            self.patience.note(trial.record)

    def _conclude_configuration(self, first: Candidate) -> None:
        """Tell the sampler how a configuration's first trial has ended, and add the repeats that are now due."""
        self._tell_sampler(first)
        self.add_repeats(self.replicates.due_after_trial(first))

    def _tell_sampler(self, first: Candidate) -> None:
        """Tell the cell's sampler of a first trial that has ended, or of a paused one if it learns from those."""
        cell = self.layout.cells[first.spec.cell]
        settings = self.spec.settings
        if cell.sampler and sampler_learns_from_pauses(settings):
            cell.tell_sampler_of_progress(first, settings.objective)
        elif cell.sampler and not first.waiting:
            cell.tell_sampler(first, settings.objective)
