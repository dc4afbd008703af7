"""Decides what each free slot does, from what the spec asks for and the history lacks."""

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core import ranking
from orchestrator.core.errors import SpecError
from orchestrator.core.history import ENDED, Checkpoint, History, Record
from orchestrator.search.samplers import Sampler
from orchestrator.search.schedulers import scheduler_class
from orchestrator.search.schedulers.base import Entry, Move, Scheduler, Verdict
from orchestrator.search.schedulers.pbt import current_point
from orchestrator.search.stored_trials import Candidate, is_done, prune_verdict, stored_configurations
from orchestrator.spec.settings import Resources
from orchestrator.spec.space import Point
from orchestrator.spec.sweep import PlannedCell, Spec
from orchestrator.spec.trials import TrialSpec


@dataclass
class Work:
    entry: Entry
    spec: TrialSpec  # under PBT, with the member's present values
    source: tuple[str, Checkpoint] | None  # the trial and the checkpoint to continue from
    reports: int  # how many of its own reports stand
    change: dict[str, Any] | None = None


@dataclass(eq=False)
class _CellState:
    planned: PlannedCell
    number: int
    lane: int  # cells whose trials need the same resources share one
    arena: "_Arena"
    sampler: Sampler | None
    count: int = 0

    @property
    def left(self) -> int:
        return max(self.planned.size - self.count, 0)


@dataclass(eq=False)
class _Arena:
    """The trials that compete under one scheduler."""

    scheduler: Scheduler
    lane: int
    open: deque[_CellState] = field(default_factory=deque)
    turns: int = 0


class Planner:
    """Every change goes through `emit`, which must apply the record to `history`."""

    def __init__(
        self, spec: Spec, history: History, emit: Callable[[Record], None], warn: Callable[[str], None] = print
    ) -> None:
        self.spec, self.history, self.emit, self.warn = spec, history, emit, warn
        self.settings = spec.settings
        self.objectives = spec.settings.objective
        self.entries: dict[str, Entry] = {}
        self.groups: dict[str, list[Entry]] = {}
        self.ready: deque[Entry] = deque()
        self.out = 0
        self.on_target: Entry | None = None
        self._warned = False
        self.repeating = False  # whether the best configurations have been chosen for `seeds.top`
        self._lineages: dict[str, list[str]] = {}
        self._lanes: list[Resources] = []
        self._examples: list[TrialSpec] = []
        self._unstarted: Counter[int] = Counter()
        self.cells: list[_CellState] = []
        self.arenas = self._lay_out()
        self.pauses = any(arena.scheduler.pauses for arena in self.arenas)
        self.found = stored_configurations(spec, history)

    def _lay_out(self) -> list[_Arena]:
        spec, options = self.spec, self.settings.scheduler
        scope = options.scope or ("cell" if spec.searched else "sweep")
        end = None if spec.builder.recipe.own_code else 1.0
        arenas: list[_Arena] = []
        for number, planned in enumerate(spec.cells):
            if planned.first.resources not in self._lanes:
                self._lanes.append(planned.first.resources)
                self._examples.append(planned.first)
            lane = self._lanes.index(planned.first.resources)
            if scope == "cell" or not arenas:
                rivals = [planned] if scope == "cell" else spec.cells
                size, cells = sum(x.size for x in rivals), [x.cell for x in rivals]
                scheduler = scheduler_class(options.name)(options, self.settings.search.seed, end, size, cells)
                arenas.append(_Arena(scheduler, lane))
            sampler = (
                Sampler(planned.cell, self.settings.search, len(self.objectives)) if planned.cell.searched else None
            )
            self.cells.append(_CellState(planned, number, lane, arenas[-1], sampler))
            self._unstarted[lane] += planned.size
        for cell in sorted(self.cells, key=lambda cell: cell.lane):  # so that groups change shape rarely
            cell.arena.open.append(cell)
        return arenas

    def restore(self) -> None:
        """Take up the stored trials."""
        for record in self.history.trials.values():
            if record.lineage:
                self._lineages.setdefault(record.lineage, []).append(record.id)
        for candidate in self.found:
            self._admit(candidate)

    # What to run

    def next(self) -> Work | None:
        while not self.on_target:
            if self.ready:
                return self._work(Move(self.ready.popleft()))
            if work := self._from_arenas():
                return work
            if not self.ready and (self.out or not self._conclude()):
                break
        return None

    def _from_arenas(self) -> Work | None:
        for arena in sorted(self.arenas, key=lambda arena: (arena.lane, arena.turns)):
            while not self.ready:
                while arena.open and not arena.open[0].left:
                    arena.open.popleft()
                move = arena.scheduler.pick(arena.open[0].planned.cell if arena.open and self._room() > 0 else None)
                if move is None:
                    break
                arena.turns += 1
                if move.entry:
                    self._queue(move.entry, wait=False)
                    return self._work(move)
                self._start_new(arena, move.points)
            if self.ready:
                break
        return None

    def _room(self) -> float:
        """Repeats that are owed count against limits.trials before a new configuration does."""
        limit = self.settings.limits.trials
        if limit is None:
            return math.inf
        each = 1 if self.settings.seeds.top else len(self.spec.seeds) or 1
        return limit - max(len(self.entries), each * len(self.groups))

    def _start_new(self, arena: _Arena, preferred: Sequence[Point]) -> None:
        cell = arena.open[0]
        if candidate := self._draw(cell, preferred):
            self._admit(candidate)
        else:
            self._count(cell, cell.left)
        if cell.left and len(arena.open) > 1 and arena.open[-1].lane == cell.lane:
            arena.open.rotate(-1)

    def _draw(self, cell: _CellState, preferred: Sequence[Point]) -> Candidate | None:
        planned, sampler = cell.planned, cell.sampler
        if sampler is None:
            return None if planned.first.group in self.groups else Candidate(cell.number, {}, planned.first)
        chosen: list[Candidate] = []

        def accept(point: Point) -> bool:
            trial = self._build(cell, point, place=cell.count)
            if trial and trial.group not in self.groups:
                chosen.append(Candidate(cell.number, point, trial, cell.count))
            return bool(chosen)

        blind = self.settings.search.sampler in ("random", "sobol")  # chosen so that results steer nothing
        for source in (planned.starts, () if blind else preferred):
            if any(sampler.offer(point, accept) for point in source):
                return chosen[0]
        return chosen[0] if sampler.ask(accept) is not None else None

    def _build(self, cell: _CellState, point: Point, seed: int | None = None, place: int = 0) -> TrialSpec | None:
        try:
            return self.spec.trial(cell.planned.cell, point, seed, place)
        except SpecError as error:
            if not self._warned:
                self.warn(f"Skipping points that are not valid, such as this one. {error.problems[0]}")
            self._warned = True
            return None

    def _count(self, cell: _CellState, amount: int) -> None:
        self._unstarted[cell.lane] -= min(amount, cell.left)
        cell.count += amount

    def _admit(self, candidate: Candidate) -> None:
        cell = self.cells[candidate.cell]
        self._count(cell, 1)
        if cell.sampler:
            cell.sampler.add(candidate.point)
        first = self._enter(cell, candidate.point, candidate.trial, candidate.place, repeat=False)
        for trial in candidate.repeats:
            self._enter(cell, candidate.point, trial, candidate.place, repeat=True)
        if not first.out and not first.waiting:
            self._learn(first)

    def _enter(self, cell: _CellState, point: Point, trial: TrialSpec, place: int, repeat: bool) -> Entry:
        stored = self.history.trials.get(trial.id)
        if (
            stored is None
            or stored.config != trial.shown()
            or stored.params != trial.params
            or trial.id not in self.history.runs[-1]["members"]
        ):
            self.emit(describe(trial, place))
        record = self.history.trials[trial.id]
        entry = Entry(record, trial, cell.number, cell.planned.cell, point, self.objectives[0], repeat)
        self.entries[trial.id] = entry
        self.groups.setdefault(trial.group, []).append(entry)
        if not repeat:
            cell.arena.scheduler.add(entry)
        if not is_done(record, self.settings) and not (entry.waiting and cell.arena.scheduler.pauses and not repeat):
            self._queue(entry)
        self._check_target(entry)
        return entry

    def _queue(self, entry: Entry, wait: bool = True) -> None:
        entry.out = True
        self.out += 1
        if wait:
            self.ready.append(entry)

    def _work(self, move: Move) -> Work:
        entry = move.entry
        assert entry is not None
        cell, record, own = self.cells[entry.cell_number], entry.record, entry.record.resume_point
        work = Work(entry, entry.spec, (record.id, own) if own else self._ancestor(entry), own.reports if own else 0)
        if record.changes:
            work.spec = self._build(cell, current_point(entry, work.reports)) or entry.spec
        for point in move.points if move.donor else ():
            if move.donor and (changed := self._build(cell, point)):
                donor, checkpoint = move.donor
                work.spec, work.source = changed, (donor.record.id, checkpoint)
                work.change = {
                    "donor": donor.record.id,
                    "step": checkpoint.step,
                    "point": point,
                    "params": changed.params,
                }
                break
        return work

    def _ancestor(self, entry: Entry) -> tuple[str, Checkpoint] | None:
        """A finished trial that differs only by an earlier hard stop."""
        relatives = (self.history.trials[name] for name in self._lineages.get(entry.spec.lineage or entry.spec.id, ()))
        points = [
            (other.id, other.resume_point)
            for other in relatives
            if other.state == "completed" and other.resume_point and entry.spec.config.continues(other.config)
        ]
        return max(points, key=lambda item: item[1].step, default=None)

    def _conclude(self) -> bool:
        """With nothing running: prune what is left paused, and then repeat the best. True if that made work."""
        for arena in self.arenas:
            for entry in arena.scheduler.entries if arena.scheduler.pauses else ():
                if entry.waiting:
                    self._prune(entry)
        if self.settings.seeds.top and not self.repeating:
            self.repeating = True
            firsts = [entries[0].record for entries in self.groups.values() if entries[0].record.state == "completed"]
            for item in ranking.rank(firsts, self.objectives).order[: self.settings.seeds.top]:
                self._repeat(self.entries[item.trial.id])
        return bool(self.ready)

    def _repeat(self, first: Entry) -> None:
        cell, have = self.cells[first.cell_number], {entry.spec.seed for entry in self.groups[first.spec.group]}
        for seed in self.spec.seeds:
            if seed not in have and len(self.entries) < (self.settings.limits.trials or math.inf):
                if trial := self._build(cell, first.point, seed):
                    self._enter(cell, first.point, trial, 0, repeat=True)

    def outlook(self) -> Iterator[tuple[TrialSpec, int]]:
        """Trials like those to come, in order, each with how many of its kind could start now."""
        if self.on_target:
            return
        for entry in itertools.islice(self.ready, 1000):
            yield entry.spec, 1
        for lane, count in sorted(self._unstarted.items()):
            if min(count, self._room()) > 0:
                yield self._examples[lane], int(min(count, self._room()))
        for arena in self.arenas if self.pauses else ():
            yield from ((entry.spec, 1) for entry in arena.scheduler.resumable())

    # What happened

    def judge(self, entry: Entry) -> Verdict:
        """Call after each report of the trial has been emitted."""
        self._check_target(entry)
        if entry.repeat or self.settings.scheduler.name == "none":
            return Verdict.CONTINUE
        scheduler = self.scheduler(entry)
        scheduler.observe(entry)
        if entry is self.on_target or not ranking.losses(entry.record.reports[-1], self.objectives):
            return Verdict.CONTINUE
        return scheduler.judge(entry)

    def settle(self, entry: Entry, again: bool = False) -> None:
        """Call when the trial has left its slot and its state has been emitted. `again` queues it at the front."""
        if again:
            self.ready.appendleft(entry)
            return
        entry.out = False
        self.out -= 1
        self._check_target(entry)
        if not entry.repeat:
            self.scheduler(entry).observe(entry)
            if entry.record.state in (*ENDED, "failed"):
                self._learn(entry)
            for other in self.scheduler(entry).give_up():
                self._prune(other)

    def withdraw(self, entry: Entry) -> None:
        """Call when a trial that is not running has been cancelled."""
        if entry in self.ready:
            self.ready.remove(entry)
        if not entry.out:
            self._queue(entry, wait=False)
        self.settle(entry)

    def scheduler(self, entry: Entry) -> Scheduler:
        return self.cells[entry.cell_number].arena.scheduler

    def _prune(self, entry: Entry) -> None:
        details = {"state": "pruned", "verdict": prune_verdict(self.settings), "time": time.time()}
        self.emit({"kind": "state", "id": entry.record.id, **details})
        self.scheduler(entry).observe(entry)
        self._learn(entry)

    def _learn(self, entry: Entry) -> None:
        state = entry.record.state
        if sampler := self.cells[entry.cell_number].sampler:
            outcome = None if state == "failed" else ranking.standing(entry.record, self.objectives).losses
            sampler.tell(entry.point, (math.inf,) * len(self.objectives) if state == "diverged" else outcome)
        if not self.settings.seeds.top and state not in ("pruned", "cancelled"):
            self._repeat(entry)

    def _check_target(self, entry: Entry) -> None:
        targets = [(at, x.sign * x.target) for at, x in enumerate(self.objectives) if x.target is not None]
        record = entry.record
        if not targets or self.on_target or record.state in ("failed", "diverged"):
            return
        if self.objectives[0].at == "best" or record.state == "completed":
            report = ranking.scoring_report(record.reports, self.objectives)
            values = report and ranking.losses(report, self.objectives)
            if values and all(values[at] <= target for at, target in targets):
                self.on_target = entry


def describe(trial: TrialSpec, place: int) -> Record:
    return {
        "kind": "trial",
        **{name: getattr(trial, name) for name in ("id", "group", "lineage", "seed", "params", "written")},
        "place": place,
        "config": trial.shown(),
        "inputs": {key: found.identity for key, found in trial.inputs.items()},
    }
