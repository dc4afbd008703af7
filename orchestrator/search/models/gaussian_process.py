"""A small Gaussian process that ranks candidate points, for `scheduler: auto` and for learning from other searches.

Optuna's own needs torch and takes tenths of a second for each suggestion. This one takes milliseconds.
"""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from scipy import linalg, optimize, special, stats
from threadpoolctl import ThreadpoolController

from orchestrator.core.values import canonical_json, is_number
from orchestrator.search.models.columns import APART, MOST_OPTIONS, Array
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

Prior = list[tuple[float, float]]  # the mean and deviation of each feature's weight
LEVEL: Prior = [(0.0, 1.0)]  # for a first feature of ones
MODELLED = 96  # trials, which bounds the time that a decision takes
LOG_SCALE_PRIOR = (-0.4, 0.9)  # the mean and deviation of each length scale's logarithm
LOG_NOISE_PRIOR = (-2.0, 1.0)
_threads = ThreadpoolController()


def one_thread() -> Any:
    """Threads only slow such small matrices down."""
    return _threads.limit(limits=1)


class Encoder:
    """Points as rows in the unit cube. Listed numbers keep their order, and other options are each a column."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.axes = {name: axis for cell in cells for name, axis in cell.dimensions().items()}
        listed: dict[str, list[Any]] = {}
        for cell in cells:
            for key, setting in cell.fixed.items():
                listed.setdefault(key, []).append(setting.value)
        self.fixed = {key: _columns(values) for key, values in listed.items()}
        self.choices = {}
        for name, axis in self.axes.items():
            if isinstance(axis, Choice):
                columns = _columns([option.value for option in axis.options])
                self.choices[name] = [columns[canonical_json(option.value)] for option in axis.options]
        self.width = len(self.rows(cells[0], [{}])[0])

    def rows(self, cell: Cell, points: Sequence[Point]) -> Array:
        start = [0.0]
        for key, columns in self.fixed.items():
            width = len(next(iter(columns.values())))
            start += columns[canonical_json(cell.fixed[key].value)] if key in cell.fixed else [0.5] * width
        return numpy.array([start + [x for name in self.axes for x in self._encode(name, point)] for point in points])

    def _encode(self, name: str, point: Point) -> list[float]:
        if options := self.choices.get(name):
            return options[point[name]] if point.get(name, len(options)) < len(options) else [0.5] * len(options[0])
        position = self.axes[name].position(point.get(name))  # type: ignore[union-attr]
        return [0.5 if position is None else position]


def _columns(values: list[Any]) -> dict[str, list[float]]:
    distinct = {canonical_json(value): value for value in values}
    if len(distinct) > MOST_OPTIONS or len(distinct) == 1 or all(map(is_number, distinct.values())):
        order = sorted(distinct, key=lambda name: distinct[name] if is_number(distinct[name]) else 0)
        return {name: [at / max(len(order) - 1, 1)] for at, name in enumerate(order)}
    return {name: [APART * (name == other) for other in distinct] for name in distinct}


def candidates(cell: Cell, leaders: Sequence[Point], generator: random.Random, count: int) -> list[Point]:
    """Half are drawn at random, and half near the leaders."""
    fresh = at_random(generator)

    def near(point: Point) -> Point:
        spread = generator.choice((0.05, 0.15, 0.3))

        def pick(name: str, axis: Searched) -> Any:
            if name not in point or (isinstance(axis, Choice) and generator.random() < 0.3):
                return fresh(name, axis)
            if isinstance(axis, Choice):
                return point[name]
            moved = abs((axis.position(point[name]) or 0) + generator.gauss(0, spread)) % 2
            return axis.value(min(moved, 2 - moved))  # reflected, so that points do not pile up on a bound

        return cell.draw(pick)

    return [near(generator.choice(leaders)) if leaders and at % 2 else cell.draw(fresh) for at in range(count)]


def normal_scores(losses: Sequence[float]) -> Array:
    """Ranks on a normal scale, so that a diverged trial is merely the worst."""
    return special.ndtri((stats.rankdata(losses) - 0.5) / len(losses))


def _matern(squared: Array) -> tuple[Array, Array]:
    """The 5/2 kernel, and its derivative by the squared distance."""
    root = numpy.sqrt(5 * numpy.maximum(squared, 0))
    decay = numpy.exp(-root)
    return (1 + root + root**2 / 3) * decay, -5 / 6 * (1 + root) * decay


def _distances(left: Array, right: Array) -> Array:
    return (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T


def thinned(scores: Array) -> Array:
    """The indices of at most MODELLED: the best half of them, and an even sample of the rest."""
    order, half = numpy.argsort(scores, kind="stable"), MODELLED // 2
    return numpy.append(order[:half], order[half :: max(math.ceil((len(order) - half) / half), 1)])


class Inputs(NamedTuple):
    rows: Array  # places in the space, on which the score depends smoothly
    features: Array  # and what it depends on linearly


def fit_hyperparameters(data: Inputs, targets: Array, prior: Prior, start: Array = None) -> Array:
    """The logarithms of the length scales and of the noise's variance, by a few steps towards the posterior's mode."""
    rows, (means, deviations) = data.rows, numpy.array(prior).T
    centre, spread = numpy.array([LOG_SCALE_PRIOR] * rows.shape[1] + [LOG_NOISE_PRIOR]).T
    identity, targets, linear = numpy.eye(len(rows)), targets - data.features @ means, data.features * deviations

    def cost(settings: Array) -> tuple[float, Array]:
        scaled, noise = rows / numpy.exp(settings[:-1]), numpy.exp(settings[-1])
        kernel, slope = _matern(_distances(scaled, scaled))
        factor = linalg.cho_factor(kernel + linear @ linear.T + noise * identity, lower=True)
        weights = linalg.cho_solve(factor, targets)
        residual = linalg.cho_solve(factor, identity) - numpy.outer(weights, weights)
        pull = residual * slope
        by_scale = 2 * ((pull @ scaled) * scaled).sum(0) - 2 * pull.sum(1) @ scaled**2
        gradient = numpy.append(by_scale, noise * residual.trace() / 2) + (settings - centre) / spread**2
        value = targets @ weights / 2 + numpy.log(factor[0].diagonal()).sum()
        return value + (((settings - centre) / spread) ** 2).sum() / 2, gradient

    bounds, start = [(-3, 3)] * rows.shape[1] + [(-6, 1)], centre if start is None else start
    return optimize.minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 12}).x


class GaussianProcess:
    def __init__(self, data: Inputs, targets: Array, settings: Array, prior: Prior) -> None:
        self._scales, self._noise = numpy.exp(settings[:-1]), numpy.exp(settings[-1])
        self.settings = settings
        self._means, self._deviations = numpy.array(prior).T
        self._condition(data, targets)
        self.best = (targets - self._noise * self._solved).min()
        self.weights = self._means + self._deviations**2 * (data.features.T @ self._solved)  # of the features

    def _covariance(self, asked: Inputs) -> Array:
        smooth = _matern(_distances(asked.rows / self._scales, self._data.rows / self._scales))[0]
        return smooth + (asked.features * self._deviations**2) @ self._data.features.T

    def _condition(self, data: Inputs, targets: Array) -> None:
        self._data, self._targets = data, targets
        self._factor = linalg.cholesky(self._covariance(data) + self._noise * numpy.eye(len(targets)), lower=True)
        self._solved = linalg.cho_solve((self._factor, True), targets - data.features @ self._means)

    def expect(self, running: Inputs) -> None:
        """These are taken to turn out as predicted, so that parallel slots do not pick alike."""
        if len(running.rows):
            means = self.mean(running)
            self.best = min(self.best, means.min())
            both = Inputs(*map(numpy.vstack, zip(self._data, running, strict=True)))
            self._condition(both, numpy.append(self._targets, means))

    def mean(self, asked: Inputs) -> Array:
        return self._covariance(asked) @ self._solved + asked.features @ self._means

    def expected_improvement(self, asked: Inputs) -> Array:
        cross = self._covariance(asked)
        explained = (linalg.solve_triangular(self._factor, cross.T, lower=True) ** 2).sum(0)
        deviation = numpy.sqrt(numpy.maximum(1 + ((asked.features * self._deviations) ** 2).sum(1) - explained, 1e-9))
        gap = (self.best - cross @ self._solved - asked.features @ self._means) / deviation
        return deviation * (gap * special.ndtr(gap) + numpy.exp(-(gap**2) / 2) / numpy.sqrt(2 * numpy.pi))
