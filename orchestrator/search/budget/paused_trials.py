"""Keeps the paused trials in the order of their losses, since under PBT nearly every trial is paused."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from orchestrator.search.candidate import Candidate


class _Place(NamedTuple):
    loss: float
    arrival: int
    trial: Candidate


class PausedTrials:
    """A set of trials whose losses stand still. It yields the best first, and of equal ones the earliest added."""

    def __init__(self, loss_of: Callable[[Candidate], float]) -> None:
        self._loss_of = loss_of
        self._places: dict[Candidate, _Place] = {}
        self._sorted: list[_Place] = []
        self._arrivals = itertools.count()

    def __contains__(self, trial: Candidate) -> bool:
        return trial in self._places

    def __iter__(self) -> Iterator[Candidate]:
        return (place.trial for place in self._sorted)

    def add(self, trial: Candidate) -> None:
        """Add a trial that has a loss, and that the set does not hold."""
        place = _Place(loss=self._loss_of(trial), arrival=next(self._arrivals), trial=trial)
        self._places[trial] = place
        bisect.insort(self._sorted, place)

    def discard(self, trial: Candidate) -> None:
        """Remove a trial if the set holds it."""
        place = self._places.pop(trial, None)
        if place:
            del self._sorted[bisect.bisect_left(self._sorted, place)]
