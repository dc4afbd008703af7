"""Spreads points evenly over a cell, by a Sobol sequence."""

import bisect
import itertools
import warnings
from collections.abc import Iterator, Mapping

from orchestrator.search.samplers.interface import SUGGESTIONS_PER_POINT, Accept, Sampler, Suggestion
from orchestrator.spec.axes import Choice, Searched
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import Cell, Point


class SobolSampler(Sampler[None]):
    """Goes through one sequence, and takes its first point that is new and allowed."""

    def __init__(self, cell: Cell, settings: Settings) -> None:
        super().__init__(cell, settings)
        self._sequence = sobol_points(cell, self._seed("sobol"))
        self._drawn = 0

    def _suggestions(self, accept: Accept) -> Iterator[Suggestion[None]]:
        # The bound grows with the points, since after a restart the sequence first repeats all the stored ones.
        while self._drawn < SUGGESTIONS_PER_POINT * (len(self.points) + 1):
            self._drawn += 1
            yield Suggestion(handle=None, point=next(self._sequence))


def sobol_points(cell: Cell, seed: int) -> Iterator[Point]:
    """Yield the cell's points in the order of a scrambled Sobol sequence, without end."""
    from scipy.stats import qmc

    names = list(cell.dimensions())
    sequence = qmc.Sobol(len(names), seed=seed)
    while True:
        with warnings.catch_warnings(action="ignore"):  # SciPy warns that counts should be powers of two
            quantiles = sequence.random()[0].tolist()
        yield _point_at_quantiles(cell, dict(zip(names, quantiles, strict=True)))


def _point_at_quantiles(cell: Cell, quantiles: Mapping[str, float]) -> Point:
    """Return the point that lies at the given quantile of each axis. A choice's options count by their weights."""

    def pick(name: str, axis: Searched) -> object:
        if not isinstance(axis, Choice):
            return axis.value(quantiles[name])
        cumulative_weights = list(itertools.accumulate(axis.weights or [1.0] * len(axis.options)))
        return bisect.bisect_right(cumulative_weights, quantiles[name] * cumulative_weights[-1])

    return cell.draw(pick)
