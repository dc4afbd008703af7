"""Proposes points for one cell: what every sampler shares, and the built-in ones, which are Optuna's."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.core.ranking import Losses
from orchestrator.core.values import canonical, digest
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.methods import SAMPLERS
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point, at_random

WINDOW = 160  # a study is rebuilt from half this many points when it is full, which bounds a suggestion's cost
MODEL_TRIES, RANDOM_TRIES = 6, 2000
ENUMERABLE = 200_000


class NoPointYet(Exception):
    """The sampler wants another result first."""


class Sampler:
    """No point is offered twice. A subclass gives a model, which names each of its suggestions by a handle."""

    def __init__(self, cell: Cell, settings: Settings) -> None:
        self.cell, self.search, self.objectives = cell, settings.search, settings.objective
        self.points: dict[str, Point] = {}
        self.outcomes: dict[str, Losses | None] = {}
        self._open: dict[str, Any] = {}  # the handles of the points that have no outcome yet
        self._refused: set[str] = set()
        self._remaining: Iterator[Point] | None = None

    def add(self, point: Point) -> None:
        """A point from elsewhere, which counts as running until it is told."""
        self.points.setdefault(canonical(point), point)

    def tell(self, point: Point, outcome: Losses | None) -> None:
        """None is a failure that says nothing of the point. Infinity is as bad as can be."""
        self.outcomes[name := canonical(point)] = outcome
        if name in self._open:
            self._close(self._open.pop(name), outcome)

    def ask(self, accept: Callable[[Point], bool]) -> None:
        """Offer new points until `accept` agrees to one, or the space is used up."""
        if len(self.points) + len(self._refused) >= self.cell.size():
            return
        for handle, point in self._suggestions():
            if self.offer(point, accept):
                self.points[canonical(point)] = point
                self._open[canonical(point)] = handle
                return
            self._reject(handle, point)
        for point in self._fallback():
            if self.offer(point, accept):
                return self.add(point)

    def offer(self, point: Point, accept: Callable[[Point], bool]) -> bool:
        name = canonical(point)
        if name in self.points or name in self._refused:
            return False
        if not (accepted := accept(point)):
            self._refused.add(name)
        return accepted

    def _suggestions(self) -> Iterator[tuple[Any, Point]]:
        raise NotImplementedError

    def _close(self, handle: Any, outcome: Losses | None) -> None:
        """By default the handle is an Optuna trial."""
        from optuna.trial import TrialState

        with warnings.catch_warnings(action="ignore"):
            handle.study.tell(handle, outcome, TrialState.COMPLETE if outcome else TrialState.FAIL)

    def _reject(self, handle: Any, point: Point) -> None:
        self._close(handle, None)

    def _seed(self, *parts: object) -> int:
        return int(digest([self.search.seed, *parts], 8), 16)

    def _fallback(self) -> Iterator[Point]:
        """For when the model keeps to points that have run or are ruled out."""
        finite = self.cell.size() <= ENUMERABLE
        pick = at_random(random.Random(self._seed("random", len(self.points))))
        yield from (self.cell.draw(pick) for _ in range(50 if finite else RANDOM_TRIES))
        if finite and self._remaining is None:
            everything = list(self.cell.points())
            random.Random(self._seed("rest")).shuffle(everything)
            self._remaining = iter(everything)
        while self._remaining and (point := next(self._remaining, None)) is not None:
            yield point


MakeSampler = Callable[[Cell, Settings], Sampler]


class NamedSampler(Sampler):
    """Every number is a position in 0..1 to Optuna, so steps and bounds behave alike under all of these."""

    def __init__(self, cell: Cell, settings: Settings) -> None:
        super().__init__(cell, settings)
        self.kind = SAMPLERS[str(self.search.sampler)]
        self._study: Any = None
        self._asked = self._scored = 0

    def add(self, point: Point) -> None:
        if (name := canonical(point)) not in self.points:
            super().add(point)
            if self._study:
                self._replay(name)

    def tell(self, point: Point, outcome: Losses | None) -> None:
        self._scored += (outcome is not None) - (self.outcomes.get(name := canonical(point)) is not None)
        self._study = self._study if name in self._open else None
        super().tell(point, outcome)

    def _make(self, seed: int, starting: bool = False) -> Any:
        from optuna import samplers

        kind = SAMPLERS["random"] if starting else self.kind
        return kind.make(samplers, seed, self.search.trials, len(self.cell.dimensions()))

    def _suggestions(self) -> Iterator[tuple[Any, Point]]:
        return (self._suggest(self._seed(len(self.points), attempt)) for attempt in range(MODEL_TRIES))

    def _suggest(self, seed: int) -> tuple[Any, Point]:
        starting, weighted = self._scored < self.kind.startup, at_random(random.Random(seed))

        def pick(key: str, axis: Searched) -> Any:
            if isinstance(axis, Choice) and axis.weights and (starting or not self.kind.learns):
                return weighted(key, axis)
            return self._ask(trial, key, axis)

        with warnings.catch_warnings(action="ignore"):
            if self._study is None or self._asked >= WINDOW + 2 * len(self._open):
                self._rebuild()
            if self.kind.stateless:
                self._study.sampler = self._make(seed, starting)
            trial = self._study.ask()
            point = self.cell.draw(pick)
        self._asked += 1
        self._study = None if starting else self._study  # Optuna has not seen the weighted draws
        return trial, point

    def _ask(self, trial: Any, key: str, axis: Searched) -> Any:
        if not isinstance(axis, Choice):
            return axis.value(trial.suggest_float(key, 0, 1))
        if self.kind.categories:
            return trial.suggest_categorical(key, range(len(axis.options)))
        return trial.suggest_int(key, 0, len(axis.options) - 1)

    def _rebuild(self) -> None:
        self._study = new_study(self._make(self._seed("study", len(self.points) // WINDOW)), len(self.objectives))
        self._open, self._asked = {}, 0
        told = [name for name in self.points if name in self.outcomes]
        if len(told) >= WINDOW:
            best = sorted(told, key=lambda name: self.outcomes[name] or (math.inf,))[: WINDOW // 8]
            others = random.Random(self._seed("sample", len(told))).sample(told, WINDOW // 8)
            told = list({*best, *others, *told[-WINDOW // 4 :]})
        chosen = set(told) if self.kind.learns or not self.kind.stateless else set()
        for name in self.points:
            if name in chosen or name not in self.outcomes:
                self._replay(name)

    def _replay(self, name: str) -> None:
        point, axes = self.points[name], self.cell.dimensions()
        raw = {key: x if isinstance(axes[key], Choice) else axes[key].position(x) for key, x in point.items()}  # type: ignore[union-attr]
        with warnings.catch_warnings(action="ignore"):
            self._study.enqueue_trial(raw)
            trial = self._study.ask()
            if not self.kind.stateless:
                _ = trial.relative_params  # moves the sampler's own state on, as the first ask did
            for key in point:
                self._ask(trial, key, axes[key])
        self._asked += 1
        if name in self.outcomes:
            self._close(trial, self.outcomes[name])
        else:
            self._open[name] = trial


def new_study(sampler: Any, objectives: int) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(sampler=sampler, directions=["minimize"] * objectives)
