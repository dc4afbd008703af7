"""Decides what each free slot does, from what the spec asks for and the history lacks."""

import itertools
import logging
import math
import pkgutil
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from orchestrator.core import ranking
from orchestrator.core.errors import SpecError
from orchestrator.core.history import ENDED, History
from orchestrator.core.messages import Action, Failed
from orchestrator.core.records import Checkpoint, Exploit, Record, Report, StateChange
from orchestrator.search import schedulers
from orchestrator.search.samplers import MakeSampler, NamedSampler, NoPointYet, Sampler
from orchestrator.search.schedulers.base import Candidate, Decision, Scheduler
from orchestrator.search.schedulers.pbt import current_point
from orchestrator.search.stored_trials import is_done, prune_verdict
from orchestrator.spec.settings import Resources
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Attempt:
    """One run of a trial on a worker group, from a checkpoint or from nothing."""

    trial: Candidate
    spec: TrialSpec  # under PBT, with the member's present values
    source: tuple[str, str] | None  # the trial and the name of the checkpoint to continue from
    reports: int  # how many of its own reports stand
    change: Exploit | None = None
    # The rest is filled in while it runs.
    uid: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    started: float = 0.0
    retried: bool = False  # the trial had failed in an earlier run
    saves: bool = False
    saving: int = 0  # checkpoints that are not whole yet
    parts: Counter[str] = field(default_factory=Counter)  # how many ranks have stored each of those
    error: Failed | None = None
    ending: StateChange | None = None  # how it is to end, once it has been asked to stop
    notified: bool = False
    deadline: float = math.inf  # when to kill its group

    @property
    def id(self) -> str:
        return self.trial.record.id

    @property
    def action(self) -> Action:
        if not self.ending:
            return Action.CONTINUE
        return Action.PAUSE if self.ending.state == "paused" or self.ending.reason == "trial_time" else Action.STOP


@dataclass(eq=False)
class _CellState:
    planned: PlannedCell
    shape: int  # the same for cells whose trials need the same resources
    scope: "_Scope"
    sampler: Sampler | None
    count: int = 0

    @property
    def left(self) -> int:
        return max(self.planned.size - self.count, 0)


@dataclass(eq=False)
class _Scope:
    """The trials that compete under one scheduler."""

    scheduler: Scheduler
    shape: int
    open: deque[_CellState] = field(default_factory=deque)
    turns: int = 0


class Planner:
    """Every change goes through `emit`, which must apply the record to `history`."""

    def __init__(
        self, spec: Spec, history: History, emit: Callable[[Record], None], make_sampler: MakeSampler = NamedSampler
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
        self._lineages: dict[str, list[str]] = {}
        self._examples: list[TrialSpec] = []  # one of each shape
        self._unstarted: Counter[int] = Counter()
        self.cells: dict[Cell, _CellState] = {}
        self.scopes = self._lay_out(make_sampler)
        self.pauses = any(scope.scheduler.pauses for scope in self.scopes)

    def _lay_out(self, make_sampler: MakeSampler) -> list[_Scope]:
        spec, options = self.spec, self.settings.scheduler
        kind = pkgutil.resolve_name(f"{schedulers.__name__}.{options.kind.implementation}")
        by_cell = (options.scope or ("cell" if spec.searched else "sweep")) == "cell"
        end = None if spec.builder.recipe.own_code else 1.0
        scopes: list[_Scope] = []
        shapes: list[Resources] = []
        for planned in spec.cells:
            if planned.first.resources not in shapes:
                shapes.append(planned.first.resources)
                self._examples.append(planned.first)
            shape = shapes.index(planned.first.resources)
            if by_cell or not scopes:
                rivals = [planned] if by_cell else spec.cells
                size, cells = sum(x.size for x in rivals), [x.cell for x in rivals]
                scopes.append(_Scope(kind(options, self.settings.search.seed, end, size, cells), shape))
            sampler = make_sampler(planned.cell, self.settings) if planned.cell.searched else None
            self.cells[planned.cell] = _CellState(planned, shape, scopes[-1], sampler)
            self._unstarted[shape] += planned.size
        for cell in sorted(self.cells.values(), key=lambda cell: cell.shape):  # so that groups change shape rarely
            cell.scope.open.append(cell)
        return scopes

    def restore(self, configurations: list[list[TrialSpec]]) -> None:
        """Take up the stored trials."""
        for record in self.history.trials.values():
            if record.lineage:
                self._lineages.setdefault(record.lineage, []).append(record.id)
        for trials in configurations:
            self._admit(*trials)

    # What to run

    def next(self) -> Attempt | None:
        while not self.on_target:
            if self.ready:
                return self._attempt(self.ready.popleft(), Decision())
            if attempt := self._from_schedulers():
                return attempt
            if not self.ready and (self.active or not self._conclude()):
                break
        return None

    def _from_schedulers(self) -> Attempt | None:
        for scope in sorted(self.scopes, key=lambda scope: (scope.shape, scope.turns)):
            while not self.ready:
                while scope.open and not scope.open[0].left:
                    scope.open.popleft()
                decision = scope.scheduler.pick(scope.open[0].planned.cell if scope.open and self._room() > 0 else None)
                if decision is None:
                    break
                scope.turns += 1
                if decision.trial:
                    self._activate(decision.trial)
                    return self._attempt(decision.trial, decision)
                if not self._start_new(scope, decision.points):
                    break
            if self.ready:
                break
        return None

    def _room(self) -> float:
        """Repeats that are owed count against limits.trials before a new configuration does."""
        each = 1 if self.settings.seeds.top else len(self.spec.seeds) or 1
        return (self.settings.limits.trials or math.inf) - max(len(self.trials), each * len(self.groups))

    def _start_new(self, scope: _Scope, preferred: Sequence[Point]) -> bool:
        """False when the sampler waits for a running trial."""
        cell = scope.open[0]
        try:
            trial = self._draw(cell, preferred)
        except NoPointYet:
            if self.active:
                return False
            trial = None
            log.warning(f"The sampler offers no point although nothing runs, so {cell.left} trials are left out.")
        if trial:
            self._admit(trial)
        else:
            self._count(cell, cell.left)
        if cell.left and len(scope.open) > 1 and scope.open[-1].shape == cell.shape:
            scope.open.rotate(-1)
        return True

    def _draw(self, cell: _CellState, preferred: Sequence[Point]) -> TrialSpec | None:
        planned, sampler = cell.planned, cell.sampler
        if sampler is None:
            return None if planned.first.group in self.groups else planned.first
        chosen: list[TrialSpec] = []

        def accept(point: Point) -> bool:
            if (trial := self._build(planned.cell, point, place=cell.count)) and trial.group not in self.groups:
                chosen.append(trial)
            return bool(chosen)

        kind = self.settings.search.kind  # a class, or one that results do not steer, was chosen for its own points
        points = itertools.chain(planned.starts, preferred if kind and kind.learns else ())
        if not any(sampler.offer(point, accept) for point in points):
            sampler.ask(accept)
        return chosen[0] if chosen else None

    def _build(self, cell: Cell, point: Point, seed: int | None = None, place: int = 0) -> TrialSpec | None:
        try:
            return self.spec.trial(cell, point, seed, place)
        except SpecError as error:
            if not self._warned:
                log.warning(f"Skipping points that are not valid, such as this one. {error.problems[0]}")
            self._warned = True
            return None

    def _count(self, cell: _CellState, amount: int) -> None:
        self._unstarted[cell.shape] -= min(amount, cell.left)
        cell.count += amount

    def _admit(self, first: TrialSpec, *repeats: TrialSpec) -> None:
        cell = self.cells[first.cell]
        self._count(cell, 1)
        if cell.sampler:
            cell.sampler.add(first.point)
        trial = self._enter(first, repeat=False)
        for spec in repeats:
            self._enter(spec, repeat=True)
        if not trial.active and not trial.waiting:
            self._learn(trial)

    def _enter(self, spec: TrialSpec, repeat: bool) -> Candidate:
        stored, new = self.history.trials.get(spec.id), spec.definition()
        known = stored and (stored.config, stored.params) == (new.config, new.params)
        if not known or spec.id not in self.history.runs[-1].trials:
            self._emit(new)
        trial = self.trials[spec.id] = Candidate(self.history.trials[spec.id], spec, self.objectives[0], repeat)
        self.groups.setdefault(spec.group, []).append(trial)
        if not repeat:
            self.scheduler(trial).add(trial)
        held_back = trial.waiting and self.scheduler(trial).pauses and not repeat
        if not is_done(trial.record, self.settings) and not held_back:
            self._activate(trial)
            self.ready.append(trial)
        self._check_target(trial)
        return trial

    def _activate(self, trial: Candidate) -> None:
        self.active += not trial.active
        trial.active = True

    def _attempt(self, trial: Candidate, decision: Decision) -> Attempt:
        own = trial.record.resume_point
        source = own or self._ancestor(trial)
        attempt = Attempt(trial, trial.spec, (source.id, source.name) if source else None, own.reports if own else 0)
        if trial.record.changes:
            attempt.spec = self._build(trial.spec.cell, current_point(trial, attempt.reports)) or trial.spec
        for point in decision.points:
            if (donor := decision.donor) and (changed := self._build(trial.spec.cell, point)):
                attempt.spec, attempt.source = changed, (donor.id, donor.name)
                attempt.change = Exploit(donor=donor.id, step=donor.step, point=point, params=changed.params)
                break
        return attempt

    def _ancestor(self, trial: Candidate) -> Checkpoint | None:
        """The end of a finished trial that differs only by an earlier hard stop."""
        relatives = (self.history.trials[name] for name in self._lineages.get(trial.spec.lineage or trial.spec.id, ()))
        ends = [x.resume_point for x in relatives if x.state == "completed" and trial.spec.config.continues(x.config)]
        return max(filter(None, ends), key=lambda checkpoint: checkpoint.step, default=None)

    def _conclude(self) -> bool:
        """With nothing running: prune what is left paused, and then repeat the best. True if that made work."""
        for scope in self.scopes:
            for trial in scope.scheduler.trials if scope.scheduler.pauses else ():
                if trial.waiting:
                    self._prune(trial)
        if self.settings.seeds.top and not self.repeating:
            self.repeating = True
            firsts = [trials[0].record for trials in self.groups.values() if trials[0].record.state == "completed"]
            for item in ranking.rank(firsts, self.objectives).order[: self.settings.seeds.top]:
                self._repeat(self.trials[item.trial.id].spec)
        return bool(self.ready)

    def _repeat(self, first: TrialSpec) -> None:
        have = {trial.spec.seed for trial in self.groups[first.group]}
        for seed in self.spec.seeds:
            if seed not in have and len(self.trials) < (self.settings.limits.trials or math.inf):
                if spec := self._build(first.cell, first.point, seed):
                    self._enter(spec, repeat=True)

    def demand(self) -> Iterator[tuple[TrialSpec, int]]:
        """Trials like those to come, in order, each with how many of its kind could start now."""
        if self.on_target:
            return
        for trial in itertools.islice(self.ready, 1000):
            yield trial.spec, 1
        for shape, count in sorted(self._unstarted.items()):
            if min(count, self._room()) > 0:
                yield self._examples[shape], int(min(count, self._room()))
        for scope in self.scopes if self.pauses else ():
            yield from ((trial.spec, 1) for trial in scope.scheduler.resumable())

    # What happened

    def judge(self, trial: Candidate, report: Report) -> Action:
        """Call for a report with a finite objective, and then emit it: the verdict decides what it records."""
        self._check_target(trial, report)
        if trial.repeat or not self.settings.scheduler.kind.judges:
            return Action.CONTINUE
        trial.refresh(report)
        self.scheduler(trial).observe(trial)
        return Action.CONTINUE if trial is self.on_target else self.scheduler(trial).judge(trial, report)

    def settle(self, trial: Candidate, again: bool = False) -> None:
        """Call when the trial has left its slot and its state has been emitted. `again` queues it at the front."""
        if again:
            return self.ready.appendleft(trial)
        self.active -= trial.active
        trial.active = False
        self._check_target(trial)
        if not trial.repeat:
            self.scheduler(trial).observe(trial)
            if trial.record.state in (*ENDED, "failed"):
                self._learn(trial)
            for other in self.scheduler(trial).give_up():
                self._prune(other)
        return None

    def withdraw(self, trial: Candidate) -> None:
        """Call when a trial that is not running has been cancelled."""
        if trial in self.ready:
            self.ready.remove(trial)
        self.settle(trial)

    def scheduler(self, trial: Candidate) -> Scheduler:
        return self.cells[trial.spec.cell].scope.scheduler

    def _prune(self, trial: Candidate) -> None:
        self._emit(StateChange(trial.record.id, "pruned", verdict=prune_verdict(self.settings), time=time.time()))
        self.scheduler(trial).observe(trial)
        self._learn(trial)

    def _learn(self, trial: Candidate) -> None:
        state = trial.record.state
        if sampler := self.cells[trial.spec.cell].sampler:
            outcome = None if state == "failed" else ranking.standing(trial.record, self.objectives).losses
            sampler.tell(trial.spec.point, (math.inf,) * len(self.objectives) if state == "diverged" else outcome)
        if not self.settings.seeds.top and state not in ("pruned", "cancelled"):
            self._repeat(trial.spec)

    def _check_target(self, trial: Candidate, *arriving: Report) -> None:
        targets = [(at, x.sign * x.target) for at, x in enumerate(self.objectives) if x.target is not None]
        record = trial.record
        if not targets or self.on_target or record.state in ("failed", "diverged"):
            return
        if self.objectives[0].at == "best" or record.state == "completed":
            report = ranking.scoring_report([*record.reports, *arriving], self.objectives)
            values = report and ranking.losses(report, self.objectives)
            if values and all(values[at] <= target for at, target in targets):
                self.on_target = trial
