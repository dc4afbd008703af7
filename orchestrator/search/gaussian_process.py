"""A small Gaussian process that ranks candidate points, for `scheduler: auto`.

Optuna's own needs torch and takes tenths of a second for each suggestion. This one takes milliseconds.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy
from scipy import linalg, optimize, special, stats
from threadpoolctl import ThreadpoolController

from orchestrator.core.values import canonical, is_number
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.space import Cell, Point, at_random

Array = Any
LOG_SCALE_PRIOR = (-0.4, 0.9)  # the mean and deviation of each length scale's logarithm
LOG_NOISE_PRIOR = (-2.5, 1.0)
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
                self.choices[name] = [columns[canonical(option.value)] for option in axis.options]

    def rows(self, cell: Cell, points: Sequence[Point]) -> Array:
        start = [0.0]
        for key, columns in self.fixed.items():
            width = len(next(iter(columns.values())))
            start += columns[canonical(cell.fixed[key].value)] if key in cell.fixed else [0.5] * width
        return numpy.array([start + [x for name in self.axes for x in self._encode(name, point)] for point in points])

    def _encode(self, name: str, point: Point) -> list[float]:
        if options := self.choices.get(name):
            return options[point[name]] if point.get(name, len(options)) < len(options) else [0.5] * len(options[0])
        position = self.axes[name].position(point.get(name))  # type: ignore[union-attr]
        return [0.5 if position is None else position]


def _columns(values: list[Any]) -> dict[str, list[float]]:
    distinct = {canonical(value): value for value in values}
    if len(distinct) > 32 or len(distinct) == 1 or all(map(is_number, distinct.values())):
        order = sorted(distinct, key=lambda name: distinct[name] if is_number(distinct[name]) else 0)
        return {name: [at / max(len(order) - 1, 1)] for at, name in enumerate(order)}
    return {name: [0.7 * (name == other) for other in distinct] for name in distinct}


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


def prior_hyperparameters(columns: int) -> Array:
    """The logarithms of the length scales, and then of the noise's variance."""
    return numpy.array([LOG_SCALE_PRIOR[0]] * columns + [LOG_NOISE_PRIOR[0]])


def fit_hyperparameters(rows: Array, targets: Array, start: Array) -> Array:
    """The maximum a posteriori estimate, from a few steps of L-BFGS."""
    centre = prior_hyperparameters(rows.shape[1])
    spread = numpy.array([LOG_SCALE_PRIOR[1]] * rows.shape[1] + [LOG_NOISE_PRIOR[1]])
    identity = numpy.eye(len(rows))

    def cost(settings: Array) -> tuple[float, Array]:
        scaled, noise = rows / numpy.exp(settings[:-1]), numpy.exp(settings[-1])
        kernel, slope = _matern(_distances(scaled, scaled))
        factor = linalg.cho_factor(kernel + noise * identity, lower=True)
        weights = linalg.cho_solve(factor, targets)
        residual = linalg.cho_solve(factor, identity) - numpy.outer(weights, weights)
        pull = residual * slope
        by_scale = 2 * ((pull @ scaled) * scaled).sum(0) - 2 * pull.sum(1) @ scaled**2
        gradient = numpy.append(by_scale, noise * residual.trace() / 2) + (settings - centre) / spread**2
        value = targets @ weights / 2 + numpy.log(factor[0].diagonal()).sum()
        return value + (((settings - centre) / spread) ** 2).sum() / 2, gradient

    bounds = [(-3, 3)] * rows.shape[1] + [(-6, 1)]
    return optimize.minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 15}).x


class GaussianProcess:
    def __init__(self, rows: Array, targets: Array, settings: Array, running: Array = ()) -> None:
        """`running` rows are taken to turn out as predicted, so that parallel slots do not pick alike."""
        self._scales, self._noise = numpy.exp(settings[:-1]), numpy.exp(settings[-1])
        self._condition(rows, targets)
        self.best = self.predict(rows)[0].min()
        if len(running):
            self._condition(numpy.vstack([rows, running]), numpy.append(targets, self.predict(running)[0]))

    def _condition(self, rows: Array, targets: Array) -> None:
        self._rows = rows / self._scales
        kernel = _matern(_distances(self._rows, self._rows))[0] + self._noise * numpy.eye(len(rows))
        self._factor = linalg.cholesky(kernel, lower=True)
        self._weights = linalg.cho_solve((self._factor, True), targets)

    def predict(self, rows: Array) -> tuple[Array, Array]:
        cross = _matern(_distances(rows / self._scales, self._rows))[0]
        explained = (linalg.solve_triangular(self._factor, cross.T, lower=True) ** 2).sum(0)
        return cross @ self._weights, numpy.sqrt(numpy.maximum(1 - explained, 1e-9))

    def upper_confidence_bound(self, rows: Array, deviations: float) -> Array:
        """Of the negated loss, so higher is better."""
        mean, deviation = self.predict(rows)
        return deviations * deviation - mean

    def expected_improvement(self, rows: Array) -> Array:
        mean, deviation = self.predict(rows)
        gap = (self.best - mean) / deviation
        return deviation * (gap * special.ndtr(gap) + numpy.exp(-(gap**2) / 2) / numpy.sqrt(2 * numpy.pi))
