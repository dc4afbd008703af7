"""Decides what each free slot does, from what the spec asks for and the history lacks."""

import functools
import itertools
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.history import History
from orchestrator.core.messages import Action
from orchestrator.core.records import Note, Record, Report, StateChange
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.scoring.standing import reaches_target
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.search import schedulers
from orchestrator.search.attempt import Attempt
from orchestrator.search.budget.budget import Budget
from orchestrator.search.budget.endings import Patience
from orchestrator.search.cells import CellState, Scope
from orchestrator.search.resumption import Resumption
from orchestrator.search.samplers.base import MakeSampler, NoPointYet, named_sampler
from orchestrator.search.schedulers.base import Candidate, Decision, Scheduler
from orchestrator.search.sharing.sharing import Sharing
from orchestrator.search.stored_trials import budget_verdict, has_more_budget, is_done, prune_verdict
from orchestrator.search.warm_start.sources import Earlier, Sources
from orchestrator.spec.settings import Resources
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec

log = logging.getLogger(__name__)
MOST_PASSED = 100  # cells that are looked through for one that the budget can pay for
MOST_RELATIVES, MOST_WAITING = 256, 512  # that join at once, and that wait for trunks. Each event looks at them all


class Planner:
    """Every change goes through `emit`, which must apply the record to `history`."""

    def __init__(
        self,
        spec: Spec,
        history: History,
        emit: Callable[[Record], None],
        make_sampler: MakeSampler = named_sampler,
        earlier: Sequence[Earlier] = (),
    ) -> None:
        self.spec, self.history, self._emit = spec, history, emit
        self.settings, self.objectives = spec.settings, spec.settings.objective
        self.trials: dict[str, Candidate] = {}
        self.groups: dict[str, list[Candidate]] = {}
        self.ready: deque[Candidate] = deque()
        self.active = 0
        self.on_target: Candidate | None = None
        self.repeating = False  # whether the best configurations have been chosen for `seeds.top`
        self._warned = False
        self._each = 1 if self.settings.seeds.top else len(spec.seeds) or 1  # trials of a configuration
        self.sharing = Sharing(self.settings, history, self.trials)
        self.free_slots: Callable[[TrialSpec], int] = lambda _: 1  # for more trials like this one
        self._examples: list[TrialSpec] = []  # one of each shape
        self._unstarted: Counter[int] = Counter()
        self.cells: dict[Cell, CellState] = {}
        self.budget, self.sources = Budget(spec, history, self.trials, self.sharing.depth), Sources(spec, earlier)
        self._patience, self._impatient = Patience(self.settings.limits.patience, self.objectives), False
        self.ended_by = ""  # the limit that has left trials out
        self._attempt = Resumption(spec, history, self._build).attempt
        self.scopes = self._lay_out(make_sampler)
        self.pauses = any(scope.scheduler.pauses for scope in self.scopes)

    def _lay_out(self, make_sampler: MakeSampler) -> list[Scope]:
        spec, options = self.spec, self.settings.scheduler
        kind, by_cell = schedulers.load(options), options.by_cell(spec.searched)
        end = None if (not spec.recipe.knows_run_length) else 1.0
        scopes: list[Scope] = []
        shapes: list[tuple[Resources, tuple[str, ...]]] = []
        for planned in spec.cells:
            if (needs := (planned.first.resources, planned.first.imported_files)) not in shapes:
                shapes.append(needs)
                self._examples.append(planned.first)
            shape = shapes.index(needs)
            if by_cell or not scopes:
                rivals = [planned] if by_cell else spec.cells
                size, cells = sum(x.size for x in rivals), [x.cell for x in rivals]
                scopes.append(Scope(kind(options, self.settings.search.seed, end, size, cells), shape))
            sampler = make_sampler(planned.cell, self.settings) if planned.cell.searched else None
            self.cells[planned.cell] = CellState(planned, shape, scopes[-1], sampler)
            self._unstarted[shape] += planned.size
            self.sharing.expect(planned.first, more=True)
        for cell in sorted(self.cells.values(), key=lambda cell: cell.shape):  # so that groups change shape rarely
            cell.scope.open.append(cell)
        for scope in scopes:
            scope.scheduler.join(self.budget, 1 / len(scopes), self.sources)
        return scopes

    def _follows(self, planned: PlannedCell) -> bool:
        trial = planned.first
        if not trial.root or planned.cell.searched:
            return False
        head = next(iter(self.sharing.lineages[trial.root].coming.values()), trial)
        return head is not trial and not head.cell.searched and trial.trajectory().common(head.trajectory()) > 0

    def restore(self, configurations: list[list[TrialSpec]], stale: Callable[[TrialRecord], object]) -> None:
        """Take up the stored trials, so that the sweep goes on as if it had never stopped."""
        self.sharing.restore(stale)
        for trials in configurations:
            record, cell = self._admit(*trials).record, self.cells[trials[0].cell]
            cell.scope.turns += 1 + record.starts - record.attempts  # it was chosen once, and again after each pause
            cell.scope.pass_turn(cell)
        for trial in list(self.ready):
            self._admit_relatives(trial)
        for cell in (x for x in self.cells.values() if x.left and self._follows(x.planned)):
            cell.follows = True
            self._unstarted[cell.shape] -= cell.left
        for scope in self.scopes:
            self._give_up(scope.scheduler)

    def adopt(self, attempt: Attempt) -> bool:
        """After `restore`: take over an attempt that another planner began. False if this spec has no such trial."""
        if not (trial := self.trials.get(attempt.id)):
            attempt.trunk = None
            return False
        self.ready.remove(trial)
        attempt.trial, attempt.trunk = trial, self.sharing.adopt(trial, attempt.trunk, attempt.ran_on)
        self.budget.begin(trial)
        return True

    def has(self, trial: Candidate) -> bool:
        """False for one that an update has left out, and that is still on its way to a pause."""
        return self.trials.get(trial.record.id) is trial

    # What to run

    def next(self) -> Attempt | None:
        if attempt := self._choose():
            attempt.trunk = self.sharing.lead(attempt.trial)
            self.budget.begin(attempt.trial)
        return attempt

    def _choose(self) -> Attempt | None:
        while not self.on_target:
            if trial := self._startable():
                self.ready.remove(trial)
                return self._attempt(trial, Decision())
            if attempt := self._from_schedulers():
                return attempt
            if not self._startable() and (leader := self.budget.waiting_leader()):
                self._activate(leader)
                return self._attempt(leader, self.scheduler(leader).go_on(leader))
            running = self.active - len(self.ready) * self.budget.refused
            if not self._startable() and (running or not (self._shelve() or self._conclude())):
                break
        return None

    def _startable(self) -> Candidate | None:
        return next(self._startables(), None)

    def _startables(self) -> Iterator[Candidate]:
        free = (trial for trial in self.ready if trial.record.state != "running")  # else an update is pausing it
        return (trial for trial in free if not self.sharing.waits(trial) and self.budget.lets_start(trial))

    def _may_add(self, first: TrialSpec) -> bool:
        runs = 1 if self.settings.scheduler.kind.judges else self._each
        return self._room() > 0 and not self._impatient and self.budget.lets_start(first, runs)

    def _is_full(self) -> bool:
        """A search draws no further ahead of its results than it would if the waiting trials ran."""
        if not (waiting := self.sharing.waiting()):
            return False
        drawn = [trial for trial in waiting if trial.spec.cell.searched]
        return len(waiting) >= MOST_WAITING or bool(drawn and len(drawn) >= self.free_slots(drawn[0].spec))

    def _open_cell(self, scope: Scope) -> Cell | None:
        """One that the budget cannot pay for gives its turn to a cheaper one."""
        for _ in range(min(len(scope.open), MOST_PASSED) if self.budget else 1):
            if (cell := scope.next_cell) and self._may_add(cell.planned.first) and not self._awaits_others(cell):
                return cell.planned.cell
            scope.open.rotate(-bool(self.budget))
        return None

    def _awaits_others(self, cell: CellState) -> bool:
        """Cells that share keep their last trial for what the others find."""
        if cell.left > 1 or len(cell.scope.open) > 1 or not self.sources.shares(cell.planned.cell):
            return False
        return any(other.left > 1 and other.scope is not cell.scope for other in self.cells.values())

    def _from_schedulers(self) -> Attempt | None:
        self._impatient = self._patience.is_out()
        for scope in sorted(self.scopes, key=lambda x: (x.shape, not x.scheduler.goes_first(), x.turns)):
            scope.scheduler.closing = self._impatient
            while not (self._startable() or self._is_full()):
                decision = scope.scheduler.pick(self._open_cell(scope))
                self._save_notes(scope.scheduler)
                if decision is None or (decision.trial and not self.budget.lets_start(decision.trial)):
                    break
                if decision.trial:
                    scope.turns += 1
                    if decision.note:
                        self._emit(Note(decision.trial.record.id, decision.note))
                    self._activate(decision.trial)
                    return self._attempt(decision.trial, decision)
                if not self._start_new(scope, decision):
                    break
            if self._startable():
                break
        return None

    def _room(self) -> float:
        """Repeats that are owed count against limits.trials before a new configuration does."""
        return (self.settings.limits.trials or math.inf) - max(len(self.trials), self._each * len(self.groups))

    def _start_new(self, scope: Scope, decision: Decision) -> bool:
        """False when the sampler waits for a running trial."""
        cell = scope.open[0]
        try:
            trial = self._draw(cell, decision.points)
        except NoPointYet:
            if self.active:
                return False
            trial = None
            log.warning(f"The sampler offers no point although nothing runs, so {cell.left} trials are left out.")
        if trial:
            scope.turns += 1
            if decision.note:
                self._emit(Note(trial.id, decision.note))
            self._admit_relatives(self._admit(trial))
        else:
            self._count(cell, cell.left)
        scope.pass_turn(cell)
        return True

    def _admit_relatives(self, trial: Candidate) -> None:
        """A grid's trials of one lineage join together, so that the longest can lead and save for the others."""
        if not trial.spec.root or trial.spec.cell.searched or trial.repeat:
            return
        lineage, joined = self.sharing.lineages[trial.spec.root], [trial]
        for first in list(itertools.islice(lineage.coming.values(), MOST_RELATIVES)):
            if first.cell in self._within_limit and first.group not in self.groups and self._room() > 0:
                self.cells[first.cell].scope.turns += 1
                joined.append(self._admit(first))
        # Where nothing can prune them, their repeats are certain too.
        if len(lineage.unfinished) > 1 and not (self.settings.seeds.top or self.settings.scheduler.kind.judges):
            for member in joined:
                self._repeat(member.spec)

    @functools.cached_property
    def _within_limit(self) -> set[Cell]:
        """The cells of a grid that limits.trials lets start."""
        most = self.settings.limits.trials
        cells = self.spec.cells[: math.ceil(most / self._each) if most else None]
        return {planned.cell for planned in cells if not planned.cell.searched}

    def _draw(self, cell: CellState, preferred: Sequence[Point]) -> TrialSpec | None:
        planned, sampler = cell.planned, cell.sampler
        if sampler is None:
            return None if planned.first.group in self.groups else planned.first
        built: list[TrialSpec | None] = []

        def accept(point: Point) -> bool:
            built.append(trial := self._build(planned.cell, point, place=cell.count))
            return bool(trial and trial.group not in self.groups)

        kind = self.settings.search.kind  # a class, or one that results do not steer, was chosen for its own points
        if not (kind and kind.learns):
            preferred = ()
        elif not self.settings.scheduler.kind.proposes:
            preferred = self.sources.suggestions(planned.cell, sampler, last=cell.left == 1)
        points = itertools.chain(planned.starts, preferred)
        return built[-1] if any(sampler.offer(point, accept) for point in points) or sampler.ask(accept) else None

    def _build(
        self, cell: Cell, point: Point, seed: int | None = None, place: int = 0, values: dict[str, Any] | None = None
    ) -> TrialSpec | None:
        try:
            return self.spec.trial(cell, point, seed, place, values)
        except SpecError as error:
            if not self._warned:
                log.warning(f"Skipping points that are not valid, such as this one. {error.problems[0]}")
            self._warned = True
            return None

    def _count(self, cell: CellState, amount: int) -> None:
        self._unstarted[cell.shape] -= min(amount, cell.left) * (not cell.follows)
        cell.count += amount
        self.sharing.expect(cell.planned.first, more=cell.left > 0)

    def _admit(self, first: TrialSpec, *repeats: TrialSpec) -> Candidate:
        cell = self.cells[first.cell]
        self._count(cell, 1)
        if cell.sampler:
            cell.sampler.add(first.point, given=first.point in cell.planned.starts)
        trial = self._enter(first, repeat=False)
        for spec in repeats:
            self._enter(spec, repeat=True)
        if not trial.active and not trial.waiting:
            self._learn(trial)
        if self._room() <= 0:
            self.sharing.expect_no_more()
        return trial

    def _enter(self, spec: TrialSpec, repeat: bool) -> Candidate:
        stored, new = self.history.trials.get(spec.id), spec.definition()
        known = stored and (stored.config, stored.params) == (new.config, new.params)
        if not known or spec.id not in self.history.runs[-1].trials:
            self._emit(new)
        trial = self.trials[spec.id] = Candidate(self.history.trials[spec.id], spec, self.objectives[0], repeat)
        self.groups.setdefault(spec.group, []).append(trial)
        if has_more_budget(trial.record, self.settings):
            self._emit(StateChange(spec.id, "paused", trial.record.reason or "scheduler", time=time.time()))
        self.budget.note(trial)
        if not repeat:
            self.scheduler(trial).add(trial, self.history.notes.get(spec.id, []))
            self.sources.add(trial)
        held_back = trial.waiting and self.scheduler(trial).pauses and not repeat
        if not is_done(trial.record, self.settings) and not held_back:
            self._activate(trial)
            self.ready.append(trial)
        self.sharing.note(trial, queued=trial.active)
        self._count_end(trial)
        self._check_target(trial)
        return trial

    def _activate(self, trial: Candidate) -> None:
        self.active += not trial.active
        trial.active = True

    def without_donor(self, attempt: Attempt) -> None:
        """The attempt goes on from what the trial itself has."""
        own = self._attempt(attempt.trial, Decision(attempt.trial))
        attempt.spec, attempt.source, attempt.change = own.spec, own.source, None

    def _shelve(self) -> bool:
        """With nothing running: set aside the queued trials that the budget cannot pay for. True if there were any."""
        shelved = [trial for trial in self.ready if not self.sharing.waits(trial)]
        for trial in shelved:
            self.ready.remove(trial)
            self.active, trial.active, self.ended_by = self.active - 1, False, self.budget.key
            self.sharing.note(trial)
            if trial.record.state in ("paused", "pending"):
                self._prune(trial, for_budget=True, keep=True)
        return bool(shelved)

    def _conclude(self) -> bool:
        """With nothing running: prune what is left paused, and then repeat the best. True if that made work."""
        if self._room() > 0 and any(scope.next_cell for scope in self.scopes):
            self.ended_by = "limits.patience" if self._impatient else self.budget.key * self.budget.refused
        for scope in self.scopes:
            for trial in scope.scheduler.trials if scope.scheduler.pauses else ():
                if trial.waiting:
                    self._prune(
                        trial, self.budget.refused, self.budget.refused and self.settings.scheduler.kind.mutates
                    )
        if self.settings.seeds.top and not self.repeating:
            self.repeating = True
            firsts = [trials[0].record for trials in self.groups.values() if trials[0].record.state == "completed"]
            for item in rank(firsts, self.objectives).order[: self.settings.seeds.top]:
                self._repeat(self.trials[item.trial.id].spec)
        return any(not self.sharing.waits(trial) for trial in self.ready)

    def _repeat(self, first: TrialSpec) -> None:
        have = {trial.spec.seed for trial in self.groups[first.group]}
        for seed in self.spec.seeds:
            if seed not in have and len(self.trials) < (self.settings.limits.trials or math.inf):
                if spec := self._build(first.cell, first.point, seed):
                    self._enter(spec, repeat=True)

    def demand(self, early: float = 0.0) -> Iterator[tuple[TrialSpec, int]]:
        """Trials like those to come, in order, each with how many of its kind could start now.

        One that waits for a trunk counts up to `early` seconds before it can start.
        """
        if self.on_target:
            return
        for trial in itertools.islice(self._startables(), 1000):
            yield trial.spec, 1
        yield from ((trial.spec, 1) for trial in self.sharing.due(early))
        if self._is_full():
            return
        for shape, count in sorted(self._unstarted.items()):
            if count > 0 and self._may_add(example := self._examples[shape]):
                yield example, int(min(count, self._room(), self.budget.affordable(example)))
        for scope in self.scopes if self.pauses else ():
            yield from ((trial.spec, 1) for trial in scope.scheduler.resumable() if self.budget.lets_start(trial))

    # What happened

    def judge(self, trial: Candidate, report: Report) -> Action:
        """Call for a report with a finite objective, and then emit it: the verdict decides what it records."""
        self._check_target(trial, report)
        if trial.repeat or not self.settings.scheduler.kind.judges:
            return Action.CONTINUE
        trial.refresh(report)
        self.scheduler(trial).observe(trial)
        # A retry has passed these rungs before. Later rivals must not turn its failure into a prune.
        passed = report.progress <= trial.record.failed_at and not self.settings.scheduler.kind.mutates
        finishing = trial is self.budget.chosen and self.settings.scheduler.kind.prunes
        spared = passed or finishing or trial is self.on_target
        return Action.CONTINUE if spared else self.scheduler(trial).judge(trial, report)

    def settle(self, trial: Candidate, again: bool = False) -> None:
        """Call when the trial has left its slot and its state has been emitted. `again` queues it at the front."""
        self.budget.note(trial)
        if again:
            self.sharing.note(trial, queued=True)
            return self.ready.appendleft(trial)
        self.active -= trial.active
        trial.active = False
        self.sharing.note(trial)
        self._check_target(trial)
        if not trial.repeat:
            self.scheduler(trial).observe(trial)
            self._count_end(trial)
            if trial.record.state in (*ENDED, "failed"):
                self._learn(trial)
            self._give_up(self.scheduler(trial))
        return None

    def _count_end(self, trial: Candidate) -> None:
        if not trial.repeat and self.scheduler(trial).has_ended(trial):
            self._patience.note(trial.record)

    def _give_up(self, scheduler: Scheduler) -> None:
        trials = scheduler.give_up()
        self._save_notes(scheduler)
        for trial in trials:
            self._prune(trial)

    def _save_notes(self, scheduler: Scheduler) -> None:
        while scheduler.unsaved:
            self._emit(scheduler.unsaved.pop(0))

    def withdraw(self, trial: Candidate) -> None:
        """Call when a trial that is not running has been cancelled."""
        if trial in self.ready:
            self.ready.remove(trial)
        self.settle(trial)

    def scheduler(self, trial: Candidate) -> Scheduler:
        return self.cells[trial.spec.cell].scope.scheduler

    def _prune(self, trial: Candidate, for_budget: bool = False, keep: bool = False) -> None:
        """With `keep`, its checkpoint stays for a larger budget to go on from."""
        verdict = (budget_verdict if for_budget else prune_verdict)(self.settings)
        self._emit(StateChange(trial.record.id, "pruned", "budget" if keep else None, None, verdict, time=time.time()))
        self.sharing.note(trial)
        self.budget.note(trial)
        if not trial.repeat:
            self.scheduler(trial).observe(trial)
            self._learn(trial)

    def _learn(self, trial: Candidate) -> None:
        state = trial.record.state
        if sampler := (cell := self.cells[trial.spec.cell]).sampler:
            outcome = None if state == "failed" else cell.outcome(trial, self.objectives)
            sampler.tell(trial.spec.point, (math.inf,) * len(self.objectives) if state == "diverged" else outcome)
        if not self.settings.seeds.top and state not in ("pruned", "cancelled"):
            self._repeat(trial.spec)

    def _check_target(self, trial: Candidate, *arriving: Report) -> None:
        if not self.on_target and reaches_target(trial.record, self.objectives, *arriving):
            self.on_target = trial
