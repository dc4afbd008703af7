"""Holds what the planner knows of trials that begin alike: who is queued, who runs, and which states are stored.

The package's docstring explains the terms, such as "trunk", "fork point" and "trajectory".
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from orchestrator.core.messages import ForkPoint
from orchestrator.core.records import Checkpoint, Fork
from orchestrator.core.trajectory import Trajectory
from orchestrator.search.candidate import Candidate
from orchestrator.spec.trials import TrialSpec

Item = TypeVar("Item")
PointKey = tuple[str, str]  # a checkpoint's trial id and name


class _TimedStep(NamedTuple):
    time: float
    step: int


@dataclass(eq=False)
class Trunk:
    """A running attempt, as the trials that may branch from it see it."""

    trial: Candidate
    step: int  # the latest that it is known to have made
    exact: bool = True  # false if its state may differ from what its trajectory says, so that nobody may wait for it
    borrowed: Checkpoint | None = None  # another trial's fork point that it started from
    asked: set[int] = field(default_factory=set)  # every step at which it has been asked to save
    forks: set[int] = field(default_factory=set)  # those of them that are still to come
    saving: dict[str, ForkPoint] = field(default_factory=dict)  # the fork points that are being written, by name
    start: _TimedStep | None = None  # where its pace is measured from, once it has begun
    step_time: float = 0.0  # when it was seen to have made `step`

    @property
    def promised(self) -> set[int]:
        """The fork steps that it has yet to reach, or that it is saving for now."""
        promised = set(self.forks)
        for point in self.saving.values():
            if point.open:
                promised.update(point.forks)
        return promised

    def ask_to_save(self, steps: set[int]) -> None:
        """Add fork steps at which the attempt should save."""
        self.asked |= steps
        self.forks |= steps

    def start_from(self, step: int) -> None:
        """Note that training begins after this step, so that earlier forks will not be reached."""
        self.step = step
        self.start = _TimedStep(time=time.monotonic(), step=step)
        self.forks = {fork for fork in self.forks if fork > step}

    def seconds_until(self, step: float) -> float:
        """Return the seconds until the trunk will have made this step, at its pace so far.

        While its pace is unknown, the result is zero up to its next step, and infinite for any later one.
        """
        if not self.start or self.step <= self.start.step:
            return 0.0 if step <= self.step + 1 else math.inf
        seconds_per_step = (self.step_time - self.start.time) / (self.step - self.start.step)
        return (step - self.step) * seconds_per_step - (time.monotonic() - self.step_time)


@dataclass(eq=False)
class Lineage:
    """The trials with one root, and their stored fork points. A dict with None for values is an ordered set."""

    scale: Sequence[float] = ()  # the steps in an epoch and the tokens in a step, once a trial has measured them
    ran_on: str | None = None  # the device and precision of its latest attempt, and so probably of the next
    unfinished: dict[Candidate, None] = field(default_factory=dict)
    queued: dict[Candidate, None] = field(default_factory=dict)
    trunks: dict[Candidate, Trunk] = field(default_factory=dict)
    # The first trial of each cell that has more to start. A TrialSpec cannot be hashed, so its key is its `id()`.
    coming: dict[int, TrialSpec] = field(default_factory=dict)
    points: list[Checkpoint] = field(default_factory=list)  # the fork points that others may start from, deepest first
    needed: set[PointKey] = field(default_factory=set)  # those that a present or a coming trial will use
    missed_forks: int = 0  # how often a trunk has failed to save for trials that waited
    _points_by_state: dict[str, list[Checkpoint]] = field(default_factory=dict)
    _deepest_cache: dict[int, Checkpoint | None] = field(default_factory=dict)  # by the `id()` of a TrialSpec
    _cache_version: object = None

    def set_points(self, points: list[Checkpoint]) -> None:
        """Replace the fork points, and drop what has been cached about them if anything has changed."""
        self.points = sorted(points, key=_deepest_first)
        self._points_by_state = {}
        for point in self.points:
            self._points_by_state.setdefault(fork_of(point)["state"], []).append(point)
        version = ([point_key(point) for point in self.points], self.ran_on, self.scale)
        if version != self._cache_version:
            self._deepest_cache = {}
            self._cache_version = version

    def path(self, trial: Candidate | TrialSpec) -> Trajectory:
        """Return the trial's trajectory, with epochs and tokens turned into steps by the lineage's `scale`."""
        spec = trial.spec if isinstance(trial, Candidate) else trial
        return spec.trajectory(self.scale)

    def points_on(self, path: Trajectory, ran_on: str | None = None) -> Iterator[Checkpoint]:
        """Yield the fork points that lie on a trajectory, deepest first. `ran_on` keeps to those of one device."""
        if not self.points:
            return
        in_its_states = [point for state in path.states for point in self._points_by_state.get(state, ())]
        for point in sorted(in_its_states, key=_deepest_first):
            if lies_on(point, path) and ran_on in (None, fork_of(point)["ran_on"]):
                yield point

    def deepest_point(self, trial: TrialSpec) -> Checkpoint | None:
        """Return the deepest fork point that the trial could start from, on the lineage's latest device."""
        if id(trial) not in self._deepest_cache:
            self._deepest_cache[id(trial)] = next(self.points_on(self.path(trial), self.ran_on), None)
        return self._deepest_cache[id(trial)]

    def depth(self, trial: Candidate) -> int:
        """Return the step up to which the trial has nothing to wait for, given its checkpoint and the fork points.

        This may lie beyond the deepest fork point's own step. If that was the trunk's last chance to save before a
        later fork step (which it then "serves"), waiting would bring no better one.
        """
        resume_point = trial.record.resume_point
        depth = resume_point.step if resume_point else 0
        fork_point = self.deepest_point(trial.spec)
        if fork_point:
            depth = max(depth, fork_point.step, fork_of(fork_point)["serves"])
        return depth


def fork_of(point: Checkpoint) -> Fork:
    """Return the fork data of a checkpoint that is known to be a fork point."""
    assert point.fork is not None
    return point.fork


def lies_on(point: Checkpoint, path: Trajectory) -> bool:
    """Tell whether the checkpoint is a fork point with a state that a trial on this trajectory passes through."""
    fork = point.fork
    if not fork or not path.exact:
        return False
    return fork["needs"] <= path.end and fork["state"] == path.state(fork["needs"])


def point_key(point: Checkpoint) -> PointKey:
    """Return what identifies a checkpoint within its sweep."""
    return point.id, point.name


def _deepest_first(point: Checkpoint) -> tuple[int, int, str]:
    return -point.step, -point.reports, point.id


def spread_evenly(items: Sequence[Item], limit: int) -> list[Item]:
    """Return at most `limit` of the items, evenly spaced and with both ends. If only one fits, it is the last."""
    if limit <= 0:
        return []
    if len(items) <= limit:
        return list(items)
    if limit == 1:
        return [items[-1]]
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]
