"""Which trials wait for steps that another is training, and which stored states are worth keeping.

It is only a cache. Whenever something happens in a lineage, all of it is worked out again from what is stored and
what runs, so no trial depends on any other's fate.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from orchestrator.core.history import History
from orchestrator.core.records import Checkpoint
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trajectory import Prefix, Trajectory
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.search.schedulers.base import Candidate
from orchestrator.search.sharing.lineages import Lineage, Trunk, lies_on, point_key
from orchestrator.spec.settings import Settings
from orchestrator.spec.trials import TrialSpec

Item = TypeVar("Item")
MOST_FORKS = 64  # that one attempt saves for waiting trials
MOST_FOR_A_SEARCH = 8  # fork points that are kept for the draws to come
MISHAPS = 2  # trunks that may let a lineage down, before its trials stop waiting


def _thinned(items: Sequence[Item], most: int) -> list[Item]:
    """Evenly, with both ends."""
    if len(items) <= most or most < 2:
        return list(items[len(items) - min(max(most, 0), len(items)) :])
    return [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]


def _precedence(path: Trajectory) -> tuple[float, list[float]]:
    """The longest leads, so that the sweep ends no later for it. Then the one that stays plain the longest."""
    return -path.end, [*(-turn.step for turn in path.turns), -math.inf]


class Sharing:
    def __init__(self, settings: Settings, history: History, trials: dict[str, Candidate]) -> None:
        self.settings, self.history, self.trials = settings, history, trials
        self.lineages: dict[str, Lineage] = defaultdict(Lineage)
        self.alone: set[str] = set()  # trials that have failed on another's state
        self._stale: set[str] = set()
        self._expecting = True  # until limits.trials is reached
        self._waiting: dict[Candidate, tuple[Trunk, int] | None] = {}  # None: behind one that has yet to start
        self._changed: dict[Lineage, None] = {}
        self._tips: dict[Lineage, list[Checkpoint]] = {}  # the points that later trials could use
        self._spares: set[tuple[str, str]] = set()

    def _touch(self, trial: TrialSpec) -> Lineage:
        self._changed[lineage := self.lineages[trial.root]] = None
        return lineage

    # What happened

    def restore(self, stale: Callable[[TrialRecord], object]) -> None:
        """Trials outside the present space count too."""
        for record in self.history.trials.values():
            points = [x for x in record.checkpoints.values() if x.fork]
            if points and stale(record):
                self._stale.add(record.id)
            for point in points:
                self.add_point(point)

    def add_point(self, point: Checkpoint) -> None:
        if point.fork and point.fork["open"] and point.id not in self._stale:
            self._changed[lineage := self.lineages[point.fork["root"]]] = None
            lineage.points.append(point)
            lineage.scale = lineage.scale or self.history.trials[point.id].scale

    def expect(self, first: TrialSpec, more: bool) -> None:
        """Whether the cell of this trial has more to start."""
        if first.root and more and self._expecting:
            self._touch(first).coming[id(first)] = first
        elif first.root:
            self._touch(first).coming.pop(id(first), None)

    def expect_no_more(self) -> None:
        for lineage in (x for x in self.lineages.values() if x.coming) if self._expecting else ():
            lineage.coming, self._changed[lineage] = {}, None
        self._expecting = False

    def note(self, trial: Candidate, queued: bool = False) -> None:
        """Call when a trial has joined, or has left its slot or the queue."""
        if not trial.spec.root:
            return
        if trial in self.lineages[trial.spec.root].trunks:
            self.refresh()  # so that its last point, and those who wait for it, are known
        lineage = self._touch(trial.spec)
        lineage.scale = lineage.scale or trial.record.scale
        for group, belongs in ((lineage.queued, queued), (lineage.unfinished, queued or _is_unfinished(trial))):
            group.pop(trial, None)
            group |= {trial: None} if belongs else {}
        self._waiting.pop(trial, None)
        if (trunk := lineage.trunks.pop(trial, None)) and not queued and self._has_let_down(trunk, lineage):
            # Its steps would diverge in the others too.
            lineage.mishaps += MISHAPS if trial.record.state in ("diverged", "completed") else 1

    def _has_let_down(self, trunk: Trunk, lineage: Lineage) -> bool:
        saved = any(x.step >= trunk.step for x in lineage.on(lineage.path(trunk.trial)))
        return self._is_awaited(trunk, lineage) and not saved

    def _is_awaited(self, trunk: Trunk, lineage: Lineage) -> bool:
        return any((wait := self._waiting.get(x)) and wait[0] is trunk for x in lineage.queued)

    def lead(self, trial: Candidate) -> Trunk | None:
        """The trial has been chosen to run."""
        if not trial.spec.root:
            return None
        self.note(trial)
        lineage = self.lineages[trial.spec.root]
        lineage.unfinished[trial] = None
        lineage.trunks[trial] = Trunk(trial, lineage.depth(trial))
        return lineage.trunks[trial]

    def adopt(self, trial: Candidate, trunk: Trunk | None, ran_on: str) -> Trunk | None:
        """The trial runs already. One without a trunk saves for nobody, so nobody waits for it."""
        self.note(trial)
        if not (trunk and trial.spec.root):
            return None
        trunk.trial, lineage = trial, self._touch(trial.spec)
        lineage.trunks[trial], lineage.ran_on = trunk, ran_on
        return trunk

    def begin(self, trunk: Trunk, ran_on: str) -> Checkpoint | None:
        """Gives another trial's state to start from, if one is deeper than its own."""
        lineage, record = self._touch(trunk.trial.spec), trunk.trial.record
        self.refresh()  # a point may have been dropped while this one waited for a group
        self._touch(trunk.trial.spec)
        path, own = lineage.path(trunk.trial), record.resume_point
        found = next((x for x in lineage.on(path, ran_on) if x.id != record.id), None)
        in_use = any((record.id, name) in lineage.needed for name in record.checkpoints)  # they would be dropped
        if in_use or record.id in self.alone or (own and found and found.step <= own.step):
            found = None
        start = found or own
        trunk.borrowed, trunk.step, lineage.ran_on = found, start.step if start else 0, ran_on
        trunk.exact = not start or bool(start.fork and lies_on(start, path) and start.fork["ran_on"] == ran_on)
        trunk.exact &= record.id not in self._stale
        trunk.set_out(trunk.step)
        return found

    def measured(self, trunk: Trunk) -> None:
        record = trunk.trial.record
        self._touch(trunk.trial.spec).scale = record.scale
        trunk.set_out(record.step)

    def advance(self, trunk: Trunk, step: int) -> int | None:
        """Gives a step that it has passed without saving for the trials that wait for it."""
        if step <= trunk.step:
            return None
        trunk.step, trunk.seen_at = step, time.monotonic()
        if not (missed := {x for x in trunk.forks if x < step}):
            return None
        trunk.forks -= missed
        if not trunk.trial.spec.recipe.forks_at_any_step:
            return self.missed(trunk, missed)
        self.changed(trunk.trial)  # a built-in recipe was only asked too late
        return None

    def missed(self, trunk: Trunk, forks: Iterable[int]) -> int | None:
        """The next trunk would miss them too."""
        lineage = self._touch(trunk.trial.spec)
        awaited = [x for x in forks if any(self._waiting.get(trial) == (trunk, x) for trial in lineage.queued)]
        lineage.mishaps += MISHAPS * bool(awaited)
        return min(awaited, default=None)

    def changed(self, trial: Candidate) -> None:
        self._touch(trial.spec)

    # What follows from it

    def waits(self, trial: Candidate) -> bool:
        self.refresh()
        return trial in self._waiting

    def depth(self, trial: Candidate) -> int:
        """The step up to which it need not train."""
        self.refresh()
        return self.lineages[trial.spec.root].depth(trial) if trial.spec.root else 0

    def waiting(self) -> Sequence[Candidate]:
        self.refresh()
        return list(self._waiting)

    def is_awaited(self, trunk: Trunk) -> bool:
        self.refresh()
        return self._is_awaited(trunk, self.lineages[trunk.trial.spec.root])

    def due(self, seconds: float) -> Iterator[Candidate]:
        """Waiting trials that would end after their trunk, if their groups took so long to start from the fork on."""
        self.refresh()
        onward: set[Prefix] = set()
        for trial, (trunk, step) in ((x, wait) for x, wait in self._waiting.items() if wait):
            lineage = self.lineages[trial.spec.root]
            path, ahead = lineage.path(trial), lineage.path(trunk.trial)
            slack = ahead.end - path.end if ahead.end > path.end else 0
            if step and trunk.seconds_until(step + slack) < seconds and path.through(step + 1) not in onward:
                onward.add(path.through(step + 1))
                yield trial

    def held(self, record: TrialRecord) -> list[Checkpoint]:
        self.refresh()
        points = ((x, self.lineages[x.fork["root"]]) for x in record.checkpoints.values() if x.fork)
        return [x for x, lineage in points if point_key(x) in lineage.needed or point_key(x) in self._spares]

    def refresh(self) -> None:
        if not self._changed:
            return
        changed, self._changed = self._changed, {}
        for lineage in changed:
            lineage.settle_points([x for x in lineage.points if x.name in self.history.trials[x.id].checkpoints])
            self._arrange(lineage)
            lineage.needed = set(map(point_key, self._needed(lineage)))
            self._tips.pop(lineage, None)
            self._tips |= {lineage: tips} if (tips := self._tips_of(lineage)) else {}
        self._choose_spares()

    def _arrange(self, lineage: Lineage) -> None:
        """A queued trial waits for the trunk that goes furthest its way, or else behind a queued one that does."""
        trunks = [trunk for trunk in lineage.trunks.values() if trunk.exact]
        for trunk in trunks:
            self._ask_for_spares(trunk, lineage)
        followers: dict[Trunk, dict[Candidate, tuple[int, int]]] = defaultdict(dict)
        led: set[tuple[int, Prefix]] = set()
        for trial in lineage.queued:
            self._waiting.pop(trial, None)
        hopeful = (x for x in lineage.queued if lineage.mishaps < MISHAPS and x.record.id not in self.alone)
        short = [(x, path, at) for x in hopeful if (at := lineage.depth(x)) < (path := lineage.path(x)).horizon]
        for trial, path, depth in sorted(short, key=lambda item: _precedence(item[1])):
            shared = {x: path.common(lineage.path(x.trial)) for x in trunks}
            ahead = [x for x, step in shared.items() if step > depth and (step > x.step or step in x.promised)]
            if best := max(ahead, key=shared.__getitem__, default=None):
                followers[best][trial] = depth, shared[best]
            elif (way := (depth, path.through(depth + 1))) in led:
                self._waiting[trial] = None
            else:
                led.add(way)
        for trunk, own in followers.items():
            self._follow(trunk, own, lineage)

    def _follow(self, trunk: Trunk, followers: dict[Candidate, tuple[int, int]], lineage: Lineage) -> None:
        """Each comes with the step that it has, and the last that it shares."""
        known = {x: steps for x, steps in followers.items() if lineage.path(x).exact}
        known = known if lineage.path(trunk.trial).exact else {}
        self._waiting |= {trial: (trunk, 0) for trial in followers if trial not in known}  # until it has measured
        new = _thinned(sorted({last for _, last in known.values()} - trunk.asked), MOST_FORKS - len(trunk.asked))
        trunk.asked.update(new)
        trunk.forks.update(new)
        promised = trunk.promised
        for trial, (depth, last) in known.items():
            if step := max((x for x in promised if depth < x <= last), default=0):
                self._waiting[trial] = trunk, step

    def _ask_for_spares(self, trunk: Trunk, lineage: Lineage) -> None:
        path = lineage.path(trunk.trial)
        if trunk.first and path.exact and (self.settings.checkpoints.most_spares or lineage.coming):
            served = max((x.fork["serves"] for x in lineage.on(path, lineage.ran_on) if x.fork), default=0)
            new = {step for step in path.spares if step > max(trunk.step, served)} - trunk.asked
            trunk.asked |= new
            trunk.forks |= new

    def _needed(self, lineage: Lineage) -> Iterator[Checkpoint]:
        """One for each unfinished trial, and a few for each search that goes on."""
        if not lineage.points:
            return
        for trial in lineage.unfinished:
            own, trunk = trial.record.resume_point, lineage.trunks.get(trial)
            deepest = lineage.deepest(trial.spec)
            if deepest and deepest.id != trial.record.id and (not own or deepest.step > own.step):
                yield deepest
            if trunk and trunk.borrowed and not own:
                yield trunk.borrowed
        for first in itertools.islice(lineage.coming.values(), 4 * MOST_FORKS):
            if first.cell.searched:
                usable = lineage.on(lineage.path(first), lineage.ran_on)
                yield from _thinned([x for x in usable if x.fork and x.fork["spare"]], MOST_FOR_A_SEARCH)
            elif deepest := lineage.deepest(first):
                yield deepest

    def _tips_of(self, lineage: Lineage) -> list[Checkpoint]:
        """Its spare points, less those that a deeper one of their kind has passed through."""
        tips, passing = [], defaultdict[tuple[str, str], list[Trajectory]](list)
        for point in lineage.points:
            if (fork := point.fork) and fork["spare"] and point.id in self.trials:
                if not any(lies_on(point, path) for path in passing[fork["spare"], fork["state"]]):
                    tips.append(point)
                    for state in (path := lineage.path(self.trials[point.id])).states:
                        passing[fork["spare"], state].append(path)
        return tips

    def _choose_spares(self) -> None:
        """Those of the best trials. A trial has no final rank while it runs."""
        most, objectives = self.settings.checkpoints.most_spares, self.settings.objective
        tips = [x for own in self._tips.values() for x in own] if most else []
        ended = [x for x in tips if not self.trials[x.id].active and self.trials[x.id].record.state != "paused"]
        if len(ended) > most:
            ended.sort(key=lambda x: (score_trial(self.history.trials[x.id], objectives).sort_key, -x.step))
        self._spares = set(map(point_key, tips)) - set(map(point_key, ended[most:]))
        self._tips = {
            x: kept for x, own in self._tips.items() if (kept := [y for y in own if point_key(y) in self._spares])
        }


def _is_unfinished(trial: Candidate) -> bool:
    return trial.active or trial.record.state not in ENDED
