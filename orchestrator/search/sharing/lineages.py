"""What the planner knows of the trials that begin alike: who is queued, who runs, and which states are stored."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from orchestrator.core.messages import ForkPoint
from orchestrator.core.records import Checkpoint
from orchestrator.core.trajectory import Trajectory
from orchestrator.search.schedulers.base import Candidate
from orchestrator.spec.trials import TrialSpec


@dataclass(eq=False)
class Trunk:
    """An attempt, as those that may branch from it see it."""

    trial: Candidate
    step: int  # the latest that it is known to have made
    exact: bool = True  # its state is the one that its trajectory names
    borrowed: Checkpoint | None = None
    asked: set[int] = field(default_factory=set)  # every step at which it has been asked to save
    forks: set[int] = field(default_factory=set)  # those that are still to come
    saving: dict[str, ForkPoint] = field(default_factory=dict)
    first: tuple[float, int] | None = None  # a time and a step, to measure its pace from
    seen_at: float = 0.0

    @property
    def promised(self) -> set[int]:
        return self.forks.union(*(point.forks for point in self.saving.values() if point.open))

    def set_out(self, step: int) -> None:
        self.step, self.first = step, (time.monotonic(), step)
        self.forks = {fork for fork in self.forks if fork > step}

    def seconds_until(self, step: float) -> float:
        """Infinite while its pace is unknown."""
        if not self.first or self.step <= self.first[1]:
            return 0.0 if step <= self.step + 1 else math.inf
        pace = (self.seen_at - self.first[0]) / (self.step - self.first[1])
        return (step - self.step) * pace - (time.monotonic() - self.seen_at)


@dataclass(eq=False)
class Lineage:
    scale: Sequence[float] = ()
    ran_on: str | None = None  # of its latest attempt, and so probably of the next
    unfinished: dict[Candidate, None] = field(default_factory=dict)
    queued: dict[Candidate, None] = field(default_factory=dict)
    trunks: dict[Candidate, Trunk] = field(default_factory=dict)
    coming: dict[int, TrialSpec] = field(default_factory=dict)  # the first trial of each cell that has more to start
    points: list[Checkpoint] = field(default_factory=list)  # the open ones, deepest first
    needed: set[tuple[str, str]] = field(default_factory=set)
    mishaps: int = 0
    _deepest: dict[int, Checkpoint | None] = field(default_factory=dict)  # by each TrialSpec's identity in Python
    _known: object = None  # what those were found under
    _by_state: dict[str, list[Checkpoint]] = field(default_factory=dict)

    def settle_points(self, points: list[Checkpoint]) -> None:
        self.points = sorted(points, key=_deepest_first)
        self._by_state = defaultdict(list)
        for point in self.points:
            self._by_state[point.fork["state"] if point.fork else ""].append(point)
        if (known := (list(map(point_key, self.points)), self.ran_on, self.scale)) != self._known:
            self._deepest, self._known = {}, known

    def deepest(self, trial: TrialSpec) -> Checkpoint | None:
        if id(trial) not in self._deepest:
            self._deepest[id(trial)] = next(self.on(self.path(trial), self.ran_on), None)
        return self._deepest[id(trial)]

    def path(self, trial: Candidate | TrialSpec) -> Trajectory:
        return (trial.spec if isinstance(trial, Candidate) else trial).trajectory(self.scale)

    def on(self, path: Trajectory, ran_on: str | None = None) -> Iterator[Checkpoint]:
        states = path.states if self.points else ()
        named = sorted((x for state in states for x in self._by_state.get(state, ())), key=_deepest_first)
        return (x for x in named if lies_on(x, path) and x.fork and ran_on in (None, x.fork["ran_on"]))

    def depth(self, trial: Candidate) -> int:
        """The step up to which there is nothing to wait for."""
        own, stored = trial.record.resume_point, self.deepest(trial.spec)
        return max([own.step if own else 0, *([stored.step, stored.fork["serves"]] if stored and stored.fork else [])])


def lies_on(point: Checkpoint, path: Trajectory) -> bool:
    fork = point.fork
    return bool(fork and path.exact and fork["needs"] <= path.end and fork["state"] == path.state(fork["needs"]))


def _deepest_first(point: Checkpoint) -> tuple[int, int, str]:
    return -point.step, -point.reports, point.id


def point_key(point: Checkpoint) -> tuple[str, str]:
    return point.id, point.name
