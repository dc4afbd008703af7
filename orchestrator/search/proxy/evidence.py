"""Gathers what the trials of one cell have shown on every rung of a proxy, and fits the model to that."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy

from orchestrator.core.errors import SpecError
from orchestrator.search.candidate import Candidate
from orchestrator.search.models.columns import Array
from orchestrator.search.models.encoder import Encoder
from orchestrator.search.models.gaussian_process import one_thread
from orchestrator.search.proxy.forecast import Forecast
from orchestrator.search.proxy.observations import cell_key, final_loss
from orchestrator.search.proxy.surface import Level, Surface
from orchestrator.spec.space import Cell, Point
from orchestrator.spec.sweep import Spec

RESULTS_TO_JUDGE = 7  # and one more for each axis
SMALL_SHARE_OF_UNIT = 0.15
SMALL_SHARE_OF_LOSS = 0.005


class Results(NamedTuple):
    """The trials of the cell at one cost that have an outcome."""

    cost: float
    points: list[Point]
    losses: list[float]


class Assessment(NamedTuple):
    """What follows from all results so far."""

    surface: Surface
    forecast: Forecast


class CellEvidence:
    """The results of one cell in this sweep and on the rungs below it, and the model that is fitted to them.

    Attributes:
        results_to_judge: How many results a rung needs to show that it is mere noise, or that it is done.
    """

    def __init__(self, spec: Spec, cell: Cell, trials: list[Candidate], cost: float) -> None:
        """`trials` is the cell's own list, which grows with the sweep. `cost` is that of one, in full runs."""
        self._spec = spec
        self._cell = cell
        self._trials = trials
        self._cost = cost
        self.results_to_judge = RESULTS_TO_JUDGE + len(cell.dimensions())
        self._encoder = Encoder([cell])
        self._latest: tuple[object, Assessment] | None = None

    @cached_property
    def cheaper_results(self) -> list[Results]:
        """The cell's results on each rung below this sweep whose losses depend on the settings."""
        key = cell_key(self._cell)
        rungs = []
        for rung in self._spec.ladder.cheaper:
            results = Results(cost=rung.cost, points=[], losses=[])
            for observation in rung.observations:
                point = self._cell.find(observation.values) if observation.cell == key else None
                if point is not None:
                    results.points.append(point)
                    results.losses.append(observation.loss)
            if self._shows_a_surface(results):
                rungs.append(results)
        return rungs

    def _shows_a_surface(self, results: Results) -> bool:
        """Tell whether a rung's losses are neither all the same nor known to be mere noise."""
        if len(set(results.losses)) < 2:
            return False
        if len(results.losses) < self.results_to_judge:
            return True
        with one_thread():
            return not self._fit([results]).is_mere_noise()

    def _fit(self, ladder: Sequence[Results]) -> Surface:
        levels = [Level(cost, self._encode(points), numpy.array(losses)) for cost, points, losses in ladder]
        return Surface(levels, axis_count=len(self._cell.dimensions()))

    def own_results(self) -> Results:
        """Return the results of this sweep's trials that ran to their end or diverged."""
        results = Results(cost=self._cost, points=[], losses=[])
        for trial in self._trials:
            loss = None if trial.active else final_loss(trial.record, self._spec.settings.objective)
            if loss is not None:
                results.points.append(trial.spec.point)
                results.losses.append(loss)
        return results

    def running_points(self) -> list[Point]:
        """Return the points of the trials that are queued or running."""
        return [trial.spec.point for trial in self._trials if trial.active]

    def assess(self) -> Assessment:
        """Fit the model to all results so far. The latest fit is kept until a trial starts or ends."""
        ladder = [*self.cheaper_results, self.own_results()]
        if self._spec.ladder.own_rung:
            ladder.append(Results(cost=1.0, points=[], losses=[]))
        state = (len(self._trials), [results.losses for results in ladder])
        if self._latest and self._latest[0] == state:
            return self._latest[1]
        known = [point for results in ladder for point in results.points]
        known += [trial.spec.point for trial in self._trials]
        with one_thread():
            surface = self._fit(ladder)
            forecast = Forecast(
                surface=surface,
                cell=self._cell,
                encode=self._encode,
                is_allowed=self._is_allowed,
                known=known,
                seed=f"{self._spec.settings.search.seed} {len(known)}",
            )
        self._latest = (state, Assessment(surface=surface, forecast=forecast))
        return self._latest[1]

    def _encode(self, points: Sequence[Point]) -> Array:
        """Return a row for each point, without the columns that are the same throughout the cell."""
        rows = self._encoder.rows(self._cell, points).reshape(len(points), self._encoder.width)
        return rows[:, 1 + len(self._cell.fixed) :]

    def _is_allowed(self, point: Point) -> bool:
        """Tell whether the spec's `where` lets a point run."""
        if not self._spec.document.where:
            return True
        with contextlib.suppress(SpecError):
            return self._spec.trial(self._cell, point) is not None
        return False


def default_tolerance(surface: Surface, level: int, best_loss: float) -> float:
    """Return the gain at a level that is not worth more compute, where the spec does not say.

    That is the noise that the last rung shows, or else a gain that is small beside both the loss and its range.
    """
    unit = surface.unit(level)
    small_gain = min(SMALL_SHARE_OF_UNIT * unit, SMALL_SHARE_OF_LOSS * abs(best_loss))
    return max(surface.noise(surface.full_size - 1) * unit, small_gain)
