"""Turns the fitted surface into what a search asks: where the full-size optimum lies, and which trial to run next."""

import math
import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy

from orchestrator.core.values import canonical_json
from orchestrator.search.models.columns import Array
from orchestrator.search.models.proposals import propose_points
from orchestrator.search.proxy.surface import Places, Surface
from orchestrator.spec.space import Cell, Point

CANDIDATES = 80  # that are drawn at a time. A search with no more than twice as many points is gone through whole
LEADERS = 4
SAMPLES = 400
JITTER = 1e-6


class Lesson(NamedTuple):
    """What one more trial on a rung could teach."""

    points: list[Point]  # the most informative first
    size: float  # by about how much the first would change the predicted gaps between the likely optima, as a loss


class Forecast:
    """The belief about a set of candidate points of one cell, which include those that have been tried."""

    def __init__(
        self,
        surface: Surface,
        cell: Cell,
        encode: Callable[[Sequence[Point]], Array],
        is_allowed: Callable[[Point], bool],
        known: Sequence[Point],
        seed: str,
    ) -> None:
        """`known` are the points of all trials so far, and `seed` decides the other candidates and the samples."""
        self._surface = surface
        self._encode = encode
        self._generator = random.Random(seed)
        drawn = list(cell.points()) if cell.size() <= 2 * CANDIDATES else self._draw_points(cell, known)
        distinct = {canonical_json(point): point for point in (*known, *filter(is_allowed, drawn))}
        self._index_of = {name: index for index, name in enumerate(distinct)}
        self._points = list(distinct.values())
        self._rows = encode(self._points)
        self._sampling_seed = self._generator.getrandbits(32)
        self._is_beyond_a_cliff = surface.is_beyond_a_cliff(self._rows)

    def _draw_points(self, cell: Cell, known: Sequence[Point]) -> list[Point]:
        """Return points from all over the cell, and more of them near the predicted optimum."""
        points = [*known, *propose_points(cell, known, self._generator, CANDIDATES)]
        heights = self._surface.mean(_places(self._encode(points), [self._surface.full_size]))
        leaders = [points[index] for index in numpy.argsort(heights)[:LEADERS]]
        return points + propose_points(cell, leaders, self._generator, 2 * CANDIDATES)[1::2]

    def _indices(self, points: Sequence[Point]) -> list[int]:
        return [self._index_of[canonical_json(point)] for point in points]

    def _sample_regrets(self, if_jumped: bool) -> Array:
        """Return samples of how far each candidate lies above the best one at full size, with a row for each."""
        mean, covariance = self._surface.belief(_places(self._rows, [self._surface.full_size]), if_jumped)
        cholesky = numpy.linalg.cholesky(covariance + JITTER * numpy.eye(len(mean)))
        normal = numpy.random.default_rng(self._sampling_seed).standard_normal((SAMPLES, len(mean)))
        heights = mean + normal @ cholesky.T
        if not self._is_beyond_a_cliff.all():
            heights[:, self._is_beyond_a_cliff] = heights.max()
        return heights - heights.min(axis=1, keepdims=True)

    @cached_property
    def _regrets(self) -> Array:
        """The samples for a full size that follows the rungs."""
        return self._sample_regrets(if_jumped=False)

    @cached_property
    def _regrets_if_jumped(self) -> Array:
        """The samples for a full size that has nothing to do with the rungs."""
        return self._sample_regrets(if_jumped=True)

    def _regrets_of_best(self, regrets: Array, points: Sequence[Point]) -> Array:
        """Return the regret of the best of some points in each sample, as a column. It is infinite for no points."""
        return regrets[:, self._indices(points)].min(axis=1, keepdims=True, initial=numpy.inf)

    def regret_of_best(self, points: Sequence[Point]) -> float:
        """Return by how much the best of these points probably misses the full-size optimum, as a loss.

        That is the median if the proxy holds, to which the risk that it does not is added in full.
        """
        doubt = self._surface.jump_probability
        regret = (1 - doubt) * numpy.median(self._regrets_of_best(self._regrets, points))
        regret += doubt * self._regrets_of_best(self._regrets_if_jumped, points).mean()
        return float(regret) * self._surface.unit(self._surface.full_size)

    def most_promising(self, tried: Sequence[Point]) -> list[Point]:
        """Return the points in the order of what a full run there would gain, beside the full runs at `tried`."""
        doubt = self._surface.jump_probability
        regrets_afterwards = numpy.zeros(len(self._points))
        for weight, regrets in ((1 - doubt, self._regrets), (doubt, self._regrets_if_jumped)):
            regrets_afterwards += weight * numpy.minimum(regrets, self._regrets_of_best(regrets, tried)).mean(axis=0)
        order = numpy.lexsort([self._regrets.mean(axis=0), regrets_afterwards])
        return [self._points[index] for index in order]

    def most_informative(self, level: int, running: Sequence[Point]) -> Lesson:
        """Return what a trial on this rung would tell of the likely full-size optima, beside those that run."""
        count = len(self._points)
        mean, covariance = self._surface.belief(_places(self._rows, [level, self._surface.full_size]))
        variances = self._surface.trial_variance(level, mean[:count] - mean[:count].min())
        for index in self._indices(running):
            column = covariance[:, index]
            covariance = covariance - numpy.outer(column, column) / (column[index] + variances[index])

        chances = numpy.bincount(self._regrets.argmin(axis=1), minlength=count) / SAMPLES
        with_full_size = covariance[count:, :count]
        with_differences = with_full_size - chances @ with_full_size
        information = chances @ with_differences**2 / (covariance.diagonal()[:count] + variances)
        order = numpy.lexsort([-information, self._is_beyond_a_cliff])
        return Lesson(
            points=[self._points[index] for index in order],
            size=math.sqrt(information[order[0]]) * self._surface.unit(level),
        )


def _places(rows: Array, levels: Sequence[int]) -> Places:
    """Return all the rows at the first of the levels, followed by all of them at the next."""
    return Places(rows=numpy.tile(rows, (len(levels), 1)), levels=numpy.repeat(levels, len(rows)))
