"""Defines what the planner asks of a sampler, and the bookkeeping that all samplers share."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from orchestrator.core.scoring.objective import Losses
from orchestrator.core.values import canonical_json, digest
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point, at_random

SUGGESTIONS_PER_POINT = 6  # that may be turned down, before a sampler falls back on random points
MAX_ENUMERATED_POINTS = 200_000  # a space of up to this size is gone through in full before it counts as used up
RANDOM_TRIES_BEFORE_ENUMERATING = 50
RANDOM_TRIES_IN_LARGE_SPACE = 2000

Accept = Callable[[Point], bool]  # tells whether a point gives a valid configuration that is new to the sweep
Handle = TypeVar("Handle")  # what a library knows one of its suggestions by, such as an Optuna trial


class NoPointYet(Exception):
    """The sampler wants another result before it suggests a point."""


class Suggestion(NamedTuple, Generic[Handle]):
    """A point that a sampler would like to try."""

    handle: Handle | None  # None if the sampler need not hear what became of the suggestion
    point: Point


class Sampler(Generic[Handle]):
    """Proposes the points of one cell, and none of them twice. A subclass supplies `_suggestions`.

    Attributes:
        points: The points that run or have run, in order. Each is keyed by its canonical JSON, called its "name".
        outcomes: The losses of the points that have ended, by name. None stands for a failure.
    """

    def __init__(self, cell: Cell, settings: Settings) -> None:
        self.cell = cell
        self.search = settings.search
        self.objectives = settings.objective
        self.points: dict[str, Point] = {}
        self.outcomes: dict[str, Losses | None] = {}
        self._open_handles: dict[str, Handle] = {}  # of the points that have no outcome yet
        self._refused: set[str] = set()
        self._unvisited: Iterator[Point] | None = None  # the rest of a finite space, once it has been enumerated

    def add(self, point: Point, given: bool = False) -> None:
        """Count a point as running until its outcome is told. `given` says that it is among the spec's start points."""
        self.points.setdefault(canonical_json(point), point)

    def tell(self, point: Point, outcome: Losses | None) -> None:
        """Record how a point has ended. None is a failure that says nothing of it, and infinity is the worst loss."""
        name = canonical_json(point)
        self.outcomes[name] = outcome
        if name in self._open_handles:
            self._close(self._open_handles.pop(name), outcome)

    def loss_for_violation(self, violation: float) -> float:
        """Return the loss to `tell` for a point that breaks the constraints by so much."""
        return math.inf

    def ask(self, accept: Accept) -> bool:
        """Offer new points until `accept` agrees to one. Return False if the space is used up first.

        The point is not returned, so the caller must keep it from its `accept`. A user's sampler may raise NoPointYet.
        """
        if len(self.points) + len(self._refused) >= self.cell.size():
            return False
        for handle, point in self._suggestions(accept):
            if self.offer(point, accept):
                if handle is not None:
                    name = canonical_json(point)
                    self.points[name] = point
                    self._open_handles[name] = handle
                return True
            if handle is not None:
                self._reject(handle, point)
        return any(self.offer(point, accept) for point in self._fallback_points())

    def offer(self, point: Point, accept: Accept) -> bool:
        """Return whether the point is new and `accept` agrees to it. A point that it refuses is not offered again."""
        name = canonical_json(point)
        if name in self.points or name in self._refused:
            return False
        if accept(point):
            return True
        self._refused.add(name)
        return False

    def adopt(self, name: str, handle: Handle) -> None:
        """Tie a new handle to a known point, so that the library hears its outcome now or when the point ends."""
        if name in self.outcomes:
            self._close(handle, self.outcomes[name])
        else:
            self._open_handles[name] = handle

    def _suggestions(self, accept: Accept) -> Iterator[Suggestion[Handle]]:
        """Yield a limited number of suggestions for the next point. They may repeat points that are known."""
        raise NotImplementedError

    def _close(self, handle: Handle, outcome: Losses | None) -> None:
        """Tell the library the outcome of one of its suggestions. A subclass that gives handles must define this."""
        raise NotImplementedError

    def _reject(self, handle: Handle, point: Point) -> None:
        """Tell the library that one of its suggestions will not run."""
        self._close(handle, None)

    def _seed(self, *parts: object) -> int:
        """Return a seed that depends only on `search.seed` and on these values."""
        return int(digest([self.search.seed, *parts], 8), 16)

    def _fallback_points(self) -> Iterator[Point]:
        """Yield points for when all suggestions have run or are ruled out: random ones, and then all that are left."""
        is_enumerable = self.cell.size() <= MAX_ENUMERATED_POINTS
        pick = at_random(random.Random(self._seed("random", len(self.points))))
        for _ in range(RANDOM_TRIES_BEFORE_ENUMERATING if is_enumerable else RANDOM_TRIES_IN_LARGE_SPACE):
            yield self.cell.draw(pick)
        if not is_enumerable:
            return
        if self._unvisited is None:
            all_points = list(self.cell.points())
            random.Random(self._seed("rest")).shuffle(all_points)
            self._unvisited = iter(all_points)
        yield from self._unvisited


MakeSampler = Callable[[Cell, Settings], Sampler]
