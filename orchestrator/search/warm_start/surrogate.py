"""A model of a search's own results, to which each source's prediction is one more input.

The weight of that input is fitted like any other, so trust is earned: it starts high, and falls to nothing
when the source's ranks do not show in this search's results.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy

from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array, Values
from orchestrator.search.samplers.base import Sampler, sobol_points
from orchestrator.search.warm_start.source_model import Source, searched_values
from orchestrator.spec.space import Cell, Point

if TYPE_CHECKING:
    from orchestrator.search.warm_start.sources import Sources

TRUST = 0.6, 0.4  # the mean of all the sources' weights together, and the deviation of each, before any result
CANDIDATES = 128
OPENING = 8  # points that are tried before the model chooses


@dataclass(eq=False)
class Place:
    cell: Cell
    point: Point
    row: Array

    @cached_property
    def values(self) -> Values:
        return searched_values(self.cell, self.point)


class Surrogate:
    def __init__(self, cells: Sequence[Cell], sources: "Sources") -> None:
        self.cells, self.encoder, self._sources = cells, gp.Encoder(cells), sources
        self.sources: list[Source] = []

    def refresh(self) -> None:
        """Call before each decision, since other cells go on."""
        self.sources = self._sources.of(self.cells)

    def places(self, cell: Cell, points: Sequence[Point]) -> list[Place]:
        return [Place(cell, *pair) for pair in zip(points, self.encoder.rows(cell, points), strict=True)]

    def inputs(self, places: Sequence[Place]) -> gp.Inputs:
        asked = [(place.cell, place.values) for place in places] if self.sources else []
        predictions = [source.predict(asked) for source in self.sources] if asked else [[]] * len(self.sources)
        features = numpy.column_stack([numpy.ones(len(places)), *predictions])
        return gp.Inputs(numpy.array([place.row for place in places]).reshape(-1, self.encoder.width), features)

    @property
    def prior(self) -> gp.Prior:
        count = len(self.sources)
        return gp.LEVEL + [(TRUST[0] / max(count, 1), TRUST[1])] * count

    def trust(self, model: gp.GaussianProcess) -> float:
        """From 0 to 1, in the sources that have seen a whole run."""
        earned = sum(weight for weight, x in zip(model.weights[1:], self.sources, strict=True) if x.whole)
        return float(min(max(earned / TRUST[0], 0), 1))

    def opening(self, cell: Cell, number: int) -> list[Point]:
        """The sources' winners take turns with points spread evenly, without which no source could be found out."""
        leaders = zip(*(source.leaders(cell) for source in self.sources), strict=False) if number % 2 else ()
        spread = sobol_points(cell, random.Random(self._sources.seed(cell)).getrandbits(32))
        return [*(point for points in leaders for point in points), *itertools.islice(spread, number + 20)]

    def candidates(
        self, cell: Cell, model: gp.GaussianProcess, ranked: Sequence[Place], generator: random.Random
    ) -> list[Place]:
        """Untried points. `ranked` has all that were tried, best first."""
        own = [place.point for place in ranked if place.cell is cell]
        trusted = (x for weight, x in zip(model.weights[1:], self.sources, strict=True) if weight > 0)
        borrowed = [point for source in trusted for point in source.leaders(cell)]
        drawn = gp.candidates(cell, own[:5] + borrowed[:5], generator, CANDIDATES)
        tried = {tuple(point.items()) for point in own}
        return self.places(cell, [point for point in borrowed + drawn if tuple(point.items()) not in tried])

    def winners(self, cell: Cell, model: gp.GaussianProcess, tried: Sequence[Place]) -> list[Point]:
        """For a cell's last trial: the best points of the others, so that it does not lose for never trying them."""
        own = [place.point for place in tried if place.cell is cell]
        trusted = (x for weight, x in zip(model.weights[1:], self.sources, strict=True) if weight > 0)
        places = self.places(cell, [point for x in trusted if (point := x.leaders(cell)[0]) not in own])
        return best_first(places, -model.mean(self.inputs(places))) if places else []


def best_first(places: Sequence[Place], gains: Array) -> list[Point]:
    return [places[at].point for at in numpy.argsort(-gains, kind="stable")]


def guide(surrogate: Surrogate, cell: Cell, sampler: Sampler, generator: random.Random, last: bool) -> list[Point]:
    """For a sampler with a model of its own: in place of its random start, and then of every other point."""
    surrogate.refresh()
    number = len(sampler.points)
    told = {name: outcome[0] for name, outcome in sampler.outcomes.items() if outcome and name in sampler.points}
    if len(told) < OPENING // 2 or not surrogate.sources:
        return surrogate.opening(cell, number) if number < OPENING else []
    started = sampler.search.kind and number >= max(sampler.search.kind.startup, OPENING)
    if started and not last and (number % 2 or len(sampler.objectives) > 1):
        return []
    ranked = sorted(sampler.points, key=lambda name: (name not in told, told.get(name, 0)))
    places = surrogate.places(cell, [sampler.points[name] for name in ranked])
    running = [place for name, place in zip(ranked, places, strict=True) if name not in sampler.outcomes]
    kept = gp.thinned(scores := gp.normal_scores([told[name] for name in ranked[: len(told)]]))
    data, prior = surrogate.inputs([places[at] for at in kept]), surrogate.prior
    with gp.one_thread():
        model = gp.GaussianProcess(data, scores[kept], gp.fit_hyperparameters(data, scores[kept], prior), prior)
        if last and (winners := surrogate.winners(cell, model, places)):
            return winners
        if max(model.weights[1:]) < TRUST[0] / len(surrogate.sources) / 2:
            return []
        fresh = surrogate.candidates(cell, model, places, generator)
        model.expect(surrogate.inputs(running[-gp.MODELLED :]))
        return best_first(fresh, model.expected_improvement(surrogate.inputs(fresh))) if fresh else []
