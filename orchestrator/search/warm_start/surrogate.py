"""Prepares the inputs for a model of a search's own results, to which each source's prediction is one more feature.

A "source" is an earlier sweep or another cell. The weight of its feature is the "trust" in it, and is fitted like any
other weight. It starts high, and falls to nothing when the source's ranks do not show in this search's results.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy

from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.models.columns import Array, Values
from orchestrator.search.models.encoder import Encoder
from orchestrator.search.models.proposals import propose_points
from orchestrator.search.samplers.sobol import sobol_points
from orchestrator.search.warm_start.source_model import SourceModel, searched_values
from orchestrator.spec.space import Cell, Point

INITIAL_TRUST = 0.6  # the mean of all the sources' weights together, before any result
TRUST_DEVIATION = 0.4  # of each source's weight
OPENING_TRIALS = 8  # that are tried before a model chooses
SPARE_OPENING_POINTS = 20  # in case some are ruled out
PROPOSAL_COUNT = 128
LEADERS_TO_SEARCH_NEAR = 5  # of the search's own points, and as many again of the sources'


class SourceProvider(Protocol):
    """What a surrogate needs to know of the sweep's warm start."""

    def models_for(self, cells: Sequence[Cell]) -> list[SourceModel]:
        """Return up-to-date models of the sources for a search over these cells."""

    def seed(self, cell: Cell) -> str:
        """Return a seed for the cell's draws."""


@dataclass(eq=False)
class EncodedPoint:
    """A point of a cell, with its row for the Gaussian process."""

    cell: Cell
    point: Point
    row: Array

    @cached_property
    def values(self) -> Values:
        """The point's searched values by dotted key, as a source's model takes them."""
        return searched_values(self.cell, self.point)


class Surrogate:
    """Encodes a search's points together with its sources' predictions, and proposes the points to choose among.

    A `model` that a method takes must have been fitted to this surrogate's `inputs` and `prior`.
    """

    def __init__(self, cells: Sequence[Cell], provider: SourceProvider) -> None:
        self.encoder = Encoder(cells)
        self.sources: list[SourceModel] = []
        self._cells = cells
        self._provider = provider

    def refresh(self) -> None:
        """Update the sources. Call this before each decision, since other cells go on."""
        self.sources = self._provider.models_for(self._cells)

    def encode(self, cell: Cell, points: Sequence[Point]) -> list[EncodedPoint]:
        """Return the cell's points with their rows."""
        rows = self.encoder.rows(cell, points)
        return [EncodedPoint(cell=cell, point=point, row=row) for point, row in zip(points, rows, strict=True)]

    def inputs(self, points: Sequence[EncodedPoint]) -> gp.Inputs:
        """Return the points as a model's inputs. The features are a one, followed by each source's prediction."""
        rows = numpy.array([encoded.row for encoded in points]).reshape(-1, self.encoder.width)
        features = numpy.ones((len(points), 1 + len(self.sources)))
        if points and self.sources:
            asked = [(encoded.cell, encoded.values) for encoded in points]
            for column, source in enumerate(self.sources, start=1):
                features[:, column] = source.predict(asked)
        return gp.Inputs(rows=rows, features=features)

    @property
    def prior(self) -> gp.Prior:
        """The prior for the weights of those features. The sources start with equal shares of the trust."""
        source_priors = [
            gp.Normal(mean=INITIAL_TRUST / len(self.sources), deviation=TRUST_DEVIATION) for _ in self.sources
        ]
        return [gp.INTERCEPT_PRIOR, *source_priors]

    def trust(self, model: gp.GaussianProcess) -> float:
        """Return how much of their initial trust the sources with a completed run have kept, from 0 to 1."""
        weighted_sources = zip(model.weights[1:], self.sources, strict=True)
        earned = sum(weight for weight, source in weighted_sources if source.has_completed_run)
        return float(min(max(earned / INITIAL_TRUST, 0), 1))

    def opening_points(self, cell: Cell, trial_count: int) -> list[Point]:
        """Return the points to try, in order, for a trial that starts before there is a model.

        `trial_count` trials have started before it. Every other trial tries the sources' best points first. The rest
        get evenly spread points, without which no source could be found to be wrong. The list includes points that
        earlier trials have taken, which the caller skips.
        """
        points: list[Point] = []
        if trial_count % 2 == 1:
            leaders_by_source = [source.leaders(cell) for source in self.sources]
            for leaders_of_one_rank in zip(*leaders_by_source, strict=False):
                points.extend(leaders_of_one_rank)
        spread = sobol_points(cell, random.Random(self._provider.seed(cell)).getrandbits(32))
        points.extend(itertools.islice(spread, trial_count + SPARE_OPENING_POINTS))
        return points

    def untried_points(
        self, cell: Cell, model: gp.GaussianProcess, tried_best_first: Sequence[EncodedPoint], generator: random.Random
    ) -> list[EncodedPoint]:
        """Return new points of the cell: the trusted sources' leaders, points near any leader, and random ones."""
        tried = [encoded.point for encoded in tried_best_first if encoded.cell is cell]
        borrowed = [point for source in self._trusted_sources(model) for point in source.leaders(cell)]
        leaders = tried[:LEADERS_TO_SEARCH_NEAR] + borrowed[:LEADERS_TO_SEARCH_NEAR]
        drawn = propose_points(cell, leaders, generator, PROPOSAL_COUNT)
        tried_items = {tuple(point.items()) for point in tried}
        return self.encode(cell, [point for point in borrowed + drawn if tuple(point.items()) not in tried_items])

    def untried_winners(self, cell: Cell, model: gp.GaussianProcess, tried: Sequence[EncodedPoint]) -> list[Point]:
        """Return the trusted sources' best points that the cell has not tried, with the most promising first.

        They are meant for a cell's last trial, so that it does not lose to another cell for never trying them.
        """
        tried_points = [encoded.point for encoded in tried if encoded.cell is cell]
        winners = [source.leaders(cell)[0] for source in self._trusted_sources(model)]
        untried = self.encode(cell, [point for point in winners if point not in tried_points])
        if not untried:
            return []
        return best_first(untried, -model.mean(self.inputs(untried)))

    def _trusted_sources(self, model: gp.GaussianProcess) -> list[SourceModel]:
        return [source for weight, source in zip(model.weights[1:], self.sources, strict=True) if weight > 0]


def best_first(points: Sequence[EncodedPoint], gains: Array) -> list[Point]:
    """Return the points in the order of their gains, from the greatest down."""
    return [points[index].point for index in numpy.argsort(-gains, kind="stable")]
