"""Proposes points for one cell, through Optuna."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from orchestrator.core.ranking import Losses
from orchestrator.core.values import canonical, digest
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.settings import Search
from orchestrator.spec.space import Cell, Point, at_random

if TYPE_CHECKING:
    import optuna

WINDOW = 160  # a study is rebuilt from half this many points when it is full, which bounds a suggestion's cost
STARTUP = {"tpe": 10, "gp": 10}
MODEL_TRIES, RANDOM_TRIES = 6, 2000
ENUMERABLE = 200_000


class Sampler:
    """Every number is a position in 0..1 to Optuna, so steps and bounds behave alike under all samplers."""

    def __init__(self, cell: Cell, search: Search, objectives: int) -> None:
        self.cell, self.search, self.objectives = cell, search, objectives
        self.points: dict[str, Point] = {}
        self.outcomes: dict[str, Losses | None] = {}
        self._study: optuna.Study | None = None
        self._open: dict[str, optuna.Trial] = {}
        self._asked = self._scored = 0
        self._refused: set[str] = set()
        self._remaining: Iterator[Point] | None = None

    def add(self, point: Point) -> None:
        """A point from elsewhere, which counts as running until it is told."""
        if (name := canonical(point)) not in self.points:
            self.points[name] = point
            if self._study:
                self._replay(name)

    def tell(self, point: Point, outcome: Losses | None) -> None:
        """None is a failure that says nothing of the point. Infinity is as bad as can be."""
        name = canonical(point)
        self._scored += (outcome is not None) - (self.outcomes.get(name) is not None)
        self.outcomes[name] = outcome
        if name in self._open:
            self._close(self._open.pop(name), outcome)
        else:
            self._study = None

    def ask(self, accept: Callable[[Point], bool]) -> Point | None:
        """A new point that `accept` agrees to, or None when the space is used up."""
        if len(self.points) + len(self._refused) >= self.cell.size():
            return None
        with warnings.catch_warnings(action="ignore"):
            for attempt in range(MODEL_TRIES):
                trial, point = self._suggest(attempt)
                if self.offer(point, accept):
                    self.points[canonical(point)], self._open[canonical(point)] = point, trial
                    return point
                self._close(trial, None)
        for point in self._others():
            if self.offer(point, accept):
                self.add(point)
                return point
        return None

    def offer(self, point: Point, accept: Callable[[Point], bool]) -> bool:
        name = canonical(point)
        if name in self.points or name in self._refused:
            return False
        if not (accepted := accept(point)):
            self._refused.add(name)
        return accepted

    def _seed(self, *parts: object) -> int:
        return int(digest([self.search.seed, *parts], 8), 16)

    def _others(self) -> Iterator[Point]:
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

    def _make(self, name: str, seed: int) -> "optuna.samplers.BaseSampler":
        from optuna import samplers

        match name:
            case "tpe":
                return samplers.TPESampler(
                    seed=seed, n_startup_trials=1, multivariate=True, group=True, constant_liar=True
                )
            case "gp":
                return samplers.GPSampler(seed=seed, n_startup_trials=2, warn_independent_sampling=False)
            case "sobol":
                return samplers.QMCSampler(seed=seed, scramble=True, warn_independent_sampling=False)
            case "cmaes":
                return samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False)
            case "nsga2":
                # Its defaults suit thousands of trials, and would redraw half of a point with two dimensions.
                size, mutation = max(4, min(24, self.search.trials // 5)), 1 / max(len(self.cell.dimensions()), 5)
                blend = samplers.nsgaii.BLXAlphaCrossover()  # swapping coordinates would mostly repeat points
                return samplers.NSGAIISampler(seed=seed, population_size=size, mutation_prob=mutation, crossover=blend)
        return samplers.RandomSampler(seed=seed)

    def _suggest(self, attempt: int) -> tuple["optuna.Trial", Point]:
        if self._study is None or self._asked >= WINDOW + 2 * len(self._open):
            self._rebuild()
        assert self._study is not None
        name = self.search.sampler
        starting = self._scored < STARTUP.get(name, 0)
        seed = self._seed(len(self.points), attempt)
        if name in ("tpe", "gp", "random"):  # these keep no state, and a seed for each draw survives a restart
            self._study.sampler = self._make("random" if starting else name, seed)
        weighted = at_random(random.Random(seed))

        def pick(key: str, axis: Searched) -> Any:
            if not isinstance(axis, Choice):
                return axis.value(trial.suggest_float(key, 0, 1))
            if axis.weights and (starting or name in ("random", "sobol")):
                return weighted(key, axis)
            return self._choose(trial, key, axis)

        trial = self._study.ask()
        self._asked += 1
        point = self.cell.draw(pick)
        if starting:  # Optuna has not seen the weighted draws
            self._study = None
        return trial, point

    def _choose(self, trial: "optuna.Trial", key: str, axis: Choice) -> int:
        if self.search.sampler in ("sobol", "cmaes"):  # neither has a notion of categories
            return trial.suggest_int(key, 0, len(axis.options) - 1)
        return int(trial.suggest_categorical(key, range(len(axis.options))))

    def _rebuild(self) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = self._make(self.search.sampler, self._seed("study", len(self.points) // WINDOW))
        self._study = optuna.create_study(sampler=sampler, directions=["minimize"] * self.objectives)
        self._open, self._asked = {}, 0
        told = [name for name in self.points if name in self.outcomes]
        if len(told) >= WINDOW:
            best = sorted(told, key=lambda name: self.outcomes[name] or (math.inf,))[: WINDOW // 8]
            others = random.Random(self._seed("sample", len(told))).sample(told, WINDOW // 8)
            told = list({*best, *others, *told[-WINDOW // 4 :]})
        chosen = set(told) if self.search.sampler != "random" else set()
        for name in self.points:
            if name in chosen or name not in self.outcomes:
                self._replay(name)

    def _replay(self, name: str) -> None:
        assert self._study is not None
        point, axes = self.points[name], self.cell.dimensions()
        raw = {key: x if isinstance(axes[key], Choice) else axes[key].position(x) for key, x in point.items()}  # type: ignore[union-attr]
        with warnings.catch_warnings(action="ignore"):
            self._study.enqueue_trial(raw)
            trial = self._study.ask()
            if self.search.sampler in ("sobol", "cmaes", "nsga2"):
                _ = trial.relative_params  # moves the sampler's own state on, as the first ask did
            for key in point:
                axis = axes[key]
                self._choose(trial, key, axis) if isinstance(axis, Choice) else trial.suggest_float(key, 0, 1)
        self._asked += 1
        if name in self.outcomes:
            self._close(trial, self.outcomes[name])
        else:
            self._open[name] = trial

    def _close(self, trial: "optuna.Trial", outcome: Losses | None) -> None:
        from optuna.trial import TrialState

        with warnings.catch_warnings(action="ignore"):
            trial.study.tell(trial, outcome, TrialState.COMPLETE if outcome else TrialState.FAIL)
