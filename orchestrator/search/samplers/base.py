"""Proposes points for one cell: what every sampler shares, and the built-in ones."""

import bisect
import itertools
import math
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.core.scoring.objective import Losses
from orchestrator.core.values import canonical_json, digest
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.methods import SAMPLERS
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point, at_random

WINDOW = 160  # the most points in a study, which bounds a suggestion's cost
MODEL_TRIES, RANDOM_TRIES = 6, 2000
ENUMERABLE = 200_000
Accept = Callable[[Point], bool]


class NoPointYet(Exception):
    """The sampler wants another result first."""


class Sampler:
    """No point is offered twice. A subclass gives suggestions, each with a handle if it wants to hear how that went."""

    def __init__(self, cell: Cell, settings: Settings) -> None:
        self.cell, self.search, self.objectives = cell, settings.search, settings.objective
        self.points: dict[str, Point] = {}
        self.outcomes: dict[str, Losses | None] = {}
        self._open: dict[str, Any] = {}  # the handles of the points that have no outcome yet
        self._refused: set[str] = set()
        self._remaining: Iterator[Point] | None = None

    def add(self, point: Point, given: bool = False) -> None:
        """A point that counts as running until it is told. One that is `given` is among the spec's start points."""
        self.points.setdefault(canonical_json(point), point)

    def tell(self, point: Point, outcome: Losses | None) -> None:
        """None is a failure that says nothing of the point. Infinity is as bad as can be."""
        self.outcomes[name := canonical_json(point)] = outcome
        if name in self._open:
            self._close(self._open.pop(name), outcome)

    def ask(self, accept: Accept) -> bool:
        """Offer new points until `accept` agrees to one. False when the space is used up."""
        if len(self.points) + len(self._refused) >= self.cell.size():
            return False
        for handle, point in self._suggestions(accept):
            if self.offer(point, accept):
                if handle is not None:
                    self.points[canonical_json(point)], self._open[canonical_json(point)] = point, handle
                return True
            if handle is not None:
                self._reject(handle, point)
        return any(self.offer(point, accept) for point in self._fallback())

    def offer(self, point: Point, accept: Accept) -> bool:
        name = canonical_json(point)
        if name in self.points or name in self._refused:
            return False
        if not (accepted := accept(point)):
            self._refused.add(name)
        return accepted

    def _suggestions(self, accept: Accept) -> Iterator[tuple[Any, Point]]:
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


def named_sampler(cell: Cell, settings: Settings) -> Sampler:
    return (StudySampler if SAMPLERS[str(settings.search.sampler)].make else SobolSampler)(cell, settings)


class SobolSampler(Sampler):
    """The first point of one sequence that is new and allowed."""

    def __init__(self, cell: Cell, settings: Settings) -> None:
        super().__init__(cell, settings)
        self._sequence, self._drawn = sobol_points(cell, self._seed("sobol")), 0

    def _suggestions(self, accept: Accept) -> Iterator[tuple[Any, Point]]:
        while self._drawn < MODEL_TRIES * (len(self.points) + 1):
            self._drawn += 1
            yield None, next(self._sequence)


def sobol_points(cell: Cell, seed: int) -> Iterator[Point]:
    from scipy.stats import qmc

    names = list(cell.dimensions())
    sequence = qmc.Sobol(len(names), seed=seed)
    while True:
        with warnings.catch_warnings(action="ignore"):  # that counts should be powers of two
            shares = dict(zip(names, sequence.random()[0].tolist(), strict=True))
        yield cell.draw(lambda key, axis: _at_share(axis, shares[key]))  # noqa: B023 (used at once)


def _at_share(axis: Searched, share: float) -> Any:
    if not isinstance(axis, Choice):
        return axis.value(share)
    ends = list(itertools.accumulate(axis.weights or [1.0] * len(axis.options)))
    return bisect.bisect_right(ends, share * ends[-1])


class StudySampler(Sampler):
    """One of Optuna's. Every number is a position in 0..1 to it, so steps and bounds behave alike under all.

    The study holds only what the points and their outcomes give, and each draw has a seed of its own. So a sweep
    that was interrupted is offered the same points as one that was not.
    """

    def __init__(self, cell: Cell, settings: Settings) -> None:
        super().__init__(cell, settings)
        self.kind, self._pauses = SAMPLERS[str(self.search.sampler)], settings.scheduler.kind.pauses
        self._study: Any = None
        self._built_from = self._scored = 0

    def add(self, point: Point, given: bool = False) -> None:
        if (name := canonical_json(point)) not in self.points:
            super().add(point)
            if self._study and self.kind.learns:
                self._enter(name, len(self.points) - 1)

    def tell(self, point: Point, outcome: Losses | None) -> None:
        self._scored += (outcome is not None) - (self.outcomes.get(name := canonical_json(point)) is not None)
        late = self._pauses and name != next(reversed(self.points))  # a rebuilt study would hear of it at once
        if self.kind.learns and (late or name not in self._open):
            self._study, self._open = None, {}
        super().tell(point, outcome)

    def _make(self, seed: int, starting: bool = False) -> Any:
        from optuna import samplers

        make = (SAMPLERS["random"] if starting else self.kind).make
        return make and make(samplers, seed, self.search.trials, len(self.cell.dimensions()))

    def _suggestions(self, accept: Accept) -> Iterator[tuple[Any, Point]]:
        return ((None, self._suggest(self._seed(len(self.points), attempt))) for attempt in range(MODEL_TRIES))

    def _suggest(self, seed: int) -> Point:
        starting, weighted = self._scored < self.kind.startup, at_random(random.Random(seed))

        def pick(key: str, axis: Searched) -> Any:
            if isinstance(axis, Choice) and axis.weights and (starting or not self.kind.learns):
                return weighted(key, axis)
            return self._ask(trial, key, axis)

        with warnings.catch_warnings(action="ignore"):
            if self._study is None or self._built_from != self._older():
                self._rebuild()
            self._study.sampler = None  # not every one can be copied
            study = self._study if self.kind.stateless else pickle.loads(pickle.dumps(self._study))
            study.sampler = self._make(seed, starting)
            trial = study.ask()
            point = self.cell.draw(pick)
        self._close(trial, None)  # `add` enters the point as it is run, after rounding
        return point

    def _ask(self, trial: Any, key: str, axis: Searched) -> Any:
        if not isinstance(axis, Choice):
            return axis.value(trial.suggest_float(key, 0, 1))
        if self.kind.categories:
            return trial.suggest_categorical(key, range(len(axis.options)))
        return trial.suggest_int(key, 0, len(axis.options) - 1)

    def _older(self) -> int:
        """How many points the study has only a sample of."""
        return len(self.points) // (WINDOW // 2) * (WINDOW // 2) if len(self.points) >= WINDOW else 0

    def _rebuild(self) -> None:
        self._study, self._open = new_study(self._make(0, starting=True), len(self.objectives)), {}
        self._built_from = self._older()
        told = [name for name in itertools.islice(self.points, self._built_from) if name in self.outcomes]
        best = sorted(told, key=lambda name: self.outcomes[name] or (math.inf,))[: WINDOW // 8]
        others = random.Random(self._seed("sample", len(told))).sample(told, min(WINDOW // 8, len(told)))
        left_out = set(told) - {*best, *others, *told[-WINDOW // 4 :]}
        for place, name in enumerate(self.points) if self.kind.learns else ():
            if name not in left_out:
                self._enter(name, place)

    def _enter(self, name: str, place: int) -> None:
        point, axes = self.points[name], self.cell.dimensions()
        raw = {key: x if isinstance(axes[key], Choice) else axes[key].position(x) for key, x in point.items()}  # type: ignore[union-attr]
        with warnings.catch_warnings(action="ignore"):
            self._study.sampler = self._make(self._seed(place, 0), starting=self.kind.stateless)
            self._study.enqueue_trial(raw)
            trial = self._study.ask()
            _ = trial.relative_params  # moves the sampler's own state on, as the draw did
            for key in point:
                self._ask(trial, key, axes[key])
        if name in self.outcomes:
            self._close(trial, self.outcomes[name])
        else:
            self._open[name] = trial


def new_study(sampler: Any, objectives: int) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(sampler=sampler, directions=["minimize"] * objectives)
