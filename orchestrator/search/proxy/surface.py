"""Models the loss over a cell's space at every level of cost, from the cheapest rung up to the full size.

It is one Gaussian process. All levels share a bowl with some roughness. Moving a bowl's optimum only tilts it, so each
level adds a tilt: one part grows steadily with the logarithm of the cost, which extrapolates the drift with shrinkage,
and one part wanders. A level may also "jump", which means that it has nothing to do with the levels below it.

Each level's losses are measured from its best one, in a unit of its own. So the objective's units do not matter.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy
from scipy import linalg, special
from scipy.spatial import distance

from orchestrator.search.models.columns import Array

# The prior. Heights are in a level's unit, which is about the gap from its best loss to its median one.
CURVATURE = 12.0  # summed over the axes
CURVATURE_SPREAD = 0.6  # as a share of the curvature, and also for the coupling of two axes
ROUGHNESS = 0.2
ROUGHNESS_LENGTH = 0.3  # as a share of an axis, times the root of the number of axes
OWN_ROUGHNESS = 0.06  # of each level by itself
OFFSET = 10.0
# These are standard deviations of the optimum's place, as shares of an axis.
OPTIMUM_SPREAD = 0.25
STEADY_DRIFT = 0.045  # for each factor of e in cost
WANDERING_DRIFT = 0.03  # for the first factor of e, and growing with the root
JUMP_PROBABILITY = 0.1
NOISE_PROBABILITY = 0.1  # that a rung's losses are mere noise
NOISE_SPREADS = (0.3, 0.6, 1.2)  # of such losses, in gaps

NOISE_PROBABILITIES = {0.03: 0.3, 0.08: 0.45, 0.2: 0.2, 0.5: 0.05}  # by the standard deviation of a good trial
RELEVANCE_PROBABILITIES = {0.02: 0.1, 0.2: 0.2, 1.0: 0.5, 3.0: 0.2}
UNIT_FACTORS = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0)
UNIT_SPREAD = 0.5  # of the logarithm of a unit, around that of the level below
# Only the neighbourhood of the optimum matters, so a trial counts for less the worse it is.
DOUBT_OF_BAD_TRIALS = 0.15
WORST_HEIGHT = 4.0  # in gaps. A worse trial, or one that diverged, is taken to be this bad
SHORTEST_STEP = 0.1  # between two levels, in the logarithm of the cost
FITTING_ROUNDS = 2


class Level(NamedTuple):
    """The trials of one cell at one cost."""

    cost: float  # in full runs
    rows: Array  # their positions in the unit cube
    losses: Array  # infinite where one diverged


class Places(NamedTuple):
    """Positions in the unit cube, each at one of the levels."""

    rows: Array
    levels: Array  # the index of each one's level


class Belief(NamedTuple):
    """A normal distribution over the heights of some places."""

    mean: Array
    covariance: Array


@dataclasses.dataclass(frozen=True)
class _Fit:
    """The model's free parameters. The first holds a value for each column, and the others one for each level."""

    relevances: tuple[float, ...]  # by which the curvature along a column differs from the usual one
    unit_factors: tuple[float, ...]  # by which a level's unit differs from its gap
    noises: tuple[float, ...]
    jumps: tuple[bool, ...]

    def with_value(self, name: str, index: int, value: float) -> "_Fit":
        values = list(getattr(self, name))
        values[index] = value
        return dataclasses.replace(self, **{name: tuple(values)})


class Surface:
    """The model, fitted to the trials of all levels. The last level is the full size, and may have no trials yet.

    Attributes:
        full_size: The index of the last level.
    """

    def __init__(self, levels: Sequence[Level], axis_count: int) -> None:
        self.full_size = len(levels) - 1
        self._levels = levels
        self._curvature = CURVATURE / axis_count
        self._length = ROUGHNESS_LENGTH * math.sqrt(axis_count)
        steps = numpy.diff(numpy.log([level.cost for level in levels]))
        self._log_costs = numpy.append(0, numpy.maximum(steps, SHORTEST_STEP).cumsum())
        self._observed = Places(
            rows=numpy.vstack([level.rows for level in levels]),
            levels=numpy.concatenate([numpy.full(len(level.losses), index) for index, level in enumerate(levels)]),
        )
        self._gaps = _gaps(levels)
        heights = [_heights(level.losses, gap) for level, gap in zip(levels, self._gaps, strict=True)]
        self._heights_in_gaps = numpy.concatenate(heights)
        self._known_covariances: dict[object, Array] = {}
        self._fit = self._best_fit()

    def unit(self, level: int) -> float:
        """Return the loss that a height of one stands for at a level."""
        return float(self._gaps[level] * self._fit.unit_factors[level])

    def noise(self, level: int) -> float:
        """Return the standard deviation of a good trial's height at a level."""
        return self._fit.noises[level]

    def is_mere_noise(self) -> bool:
        """Tell whether the losses have nothing to do with the trials' positions. This needs a model of one level."""
        heights = self._heights_in_gaps
        as_noise = []
        for spread in NOISE_SPREADS:
            variances = spread**2 + _doubt(heights) ** 2
            as_noise.append(_log_density(*_whiten(OFFSET**2 + numpy.diag(variances), heights)))
        return float(special.logsumexp(as_noise, b=1 / len(as_noise))) + _log_odds(
            NOISE_PROBABILITY
        ) > self._log_posterior(self._fit)

    @cached_property
    def jump_probability(self) -> float:
        """The probability that the full size has nothing to do with the rungs, given its trials."""

        def log_evidence(jumps: bool) -> float:
            fit = self._fit.with_value("jumps", self.full_size, jumps)
            fits = (fit.with_value("unit_factors", self.full_size, factor) for factor in UNIT_FACTORS)
            return float(special.logsumexp(list(map(self._log_posterior, fits))))

        return float(special.expit(log_evidence(True) - log_evidence(False)))

    def is_beyond_a_cliff(self, rows: Array) -> Array:
        """Tell for each position whether the nearest trial, of any level, diverged or came out as badly."""
        if not len(self._observed.rows):
            return numpy.zeros(len(rows), bool)
        nearest = distance.cdist(rows, self._observed.rows).argmin(axis=1)
        return self._heights_in_gaps[nearest] >= WORST_HEIGHT

    def trial_variance(self, level: int, heights: Array) -> Array:
        """Return the variance around the surface with which trials of these heights above the best would be seen."""
        factor = self._fit.unit_factors[level]
        return self.noise(level) ** 2 + (_doubt(heights * factor) / factor) ** 2

    def mean(self, asked: Places) -> Array:
        """Return the predicted heights of some places, given that the full size follows the rungs."""
        cholesky, residuals = self._solve(self._fit)
        weights = linalg.solve_triangular(cholesky.T, residuals)
        return self._bowl(asked.rows, self._fit) + self._covariance(asked, self._observed, self._fit) @ weights

    def belief(self, asked: Places, if_jumped: bool = False) -> Belief:
        """Return the posterior of the heights at some places, given that the full size follows the rungs or not."""
        fit = self._fit.with_value("jumps", self.full_size, if_jumped)
        cholesky, residuals = self._solve(fit)
        explained = linalg.solve_triangular(cholesky, self._covariance(self._observed, asked, fit), lower=True)
        return Belief(
            mean=self._bowl(asked.rows, fit) + explained.T @ residuals,
            covariance=self._covariance(asked, asked, fit) - explained.T @ explained,
        )

    # The prior

    def _bowl(self, rows: Array, fit: _Fit) -> Array:
        return self._curvature * (rows - 0.5) ** 2 @ fit.relevances

    def _covariance(self, left: Places, right: Places, fit: _Fit) -> Array:
        """Return the prior covariance of each place of `left` with each of `right`."""
        stretch = numpy.sqrt(fit.relevances)
        left_rows = (left.rows - 0.5) * stretch
        right_rows = (right.rows - 0.5) * stretch
        products = left_rows @ right_rows.T
        # This is the covariance that comes of moving the optimum by a whole axis.
        tilt = (2 * self._curvature) ** 2 * (left_rows * fit.relevances) @ right_rows.T
        apart = math.sqrt(5) * distance.cdist(left_rows, right_rows) / self._length
        rough = (1 + apart + apart**2 / 3) * numpy.exp(-apart)  # Matérn 5/2
        shape = (CURVATURE_SPREAD * self._curvature * products) ** 2 + OPTIMUM_SPREAD**2 * tilt + ROUGHNESS**2 * rough

        lower_level = numpy.minimum.outer(left.levels, right.levels)
        steady = STEADY_DRIFT**2 * numpy.outer(self._log_costs[left.levels], self._log_costs[right.levels])
        wandering = WANDERING_DRIFT**2 * self._log_costs[lower_level]
        is_same_level = numpy.equal.outer(left.levels, right.levels)
        own = numpy.where(is_same_level, OFFSET**2 + OWN_ROUGHNESS**2 * rough, 0)
        jumps_below = numpy.cumsum(fit.jumps)
        are_related = numpy.equal.outer(jumps_below[left.levels], jumps_below[right.levels])
        return numpy.where(are_related, shape + (steady + wandering) * tilt, 0) + own

    # Fitting

    def _solve(self, fit: _Fit) -> tuple[Array, Array]:
        """Return the Cholesky factor of the trials' covariance, and their residuals as whitened by it."""
        observed = self._observed
        shape = (fit.relevances, fit.jumps)
        if shape not in self._known_covariances:
            self._known_covariances[shape] = self._covariance(observed, observed, fit)
        factors = numpy.array(fit.unit_factors)[observed.levels]
        variances = numpy.array(fit.noises)[observed.levels] ** 2 + (_doubt(self._heights_in_gaps) / factors) ** 2
        residuals = self._heights_in_gaps / factors - self._bowl(observed.rows, fit)
        return _whiten(self._known_covariances[shape] + numpy.diag(variances), residuals)

    def _log_likelihood(self, fit: _Fit) -> float:
        """Return the log density of the trials' heights in gaps, up to a constant."""
        # Each level's offset takes up one of its trials, whatever its unit is.
        informative_trials = [max(len(level.losses) - 1, 0) for level in self._levels]
        return _log_density(*self._solve(fit)) - float(numpy.log(fit.unit_factors) @ informative_trials)

    def _log_posterior(self, fit: _Fit) -> float:
        """Return how well some parameters explain the trials, up to a constant."""
        factors_below = (1.0, *fit.unit_factors[:-1])
        log_prior = sum(fit.jumps) * _log_odds(JUMP_PROBABILITY)
        log_prior += sum(math.log(RELEVANCE_PROBABILITIES[relevance]) for relevance in fit.relevances)
        for factor, factor_below, noise in zip(fit.unit_factors, factors_below, fit.noises, strict=True):
            log_prior += math.log(NOISE_PROBABILITIES[noise]) - (math.log(factor / factor_below) / UNIT_SPREAD) ** 2 / 2
        return self._log_likelihood(fit) + log_prior

    def _best_fit(self) -> _Fit:
        """Return the likeliest parameters that a few rounds of changing one at a time can find.

        The full size is taken not to jump. `jump_probability` weighs that against the alternative.
        """
        count = len(self._levels)
        columns = self._observed.rows.shape[1]
        usual = _Fit(
            relevances=(1.0,) * columns,
            unit_factors=(1.0,) * count,
            noises=(max(NOISE_PROBABILITIES, key=NOISE_PROBABILITIES.__getitem__),) * count,
            jumps=(False,) * count,
        )
        starts = (dataclasses.replace(usual, unit_factors=(factor,) * count) for factor in UNIT_FACTORS)
        fit = max(starts, key=self._log_posterior)
        choices: list[tuple[str, Iterable[int], Collection[float]]] = [
            ("jumps", range(1, self.full_size), (False, True)),
            ("relevances", range(columns), RELEVANCE_PROBABILITIES),
            ("noises", range(count), NOISE_PROBABILITIES),
            ("unit_factors", range(count), UNIT_FACTORS),
        ]
        for name, indices, values in choices * FITTING_ROUNDS:
            for index in indices:
                fit = max((fit.with_value(name, index, value) for value in values), key=self._log_posterior)
        return fit


def _whiten(covariance: Array, residuals: Array) -> tuple[Array, Array]:
    """Return the Cholesky factor of a covariance, and some residuals as whitened by it."""
    cholesky = numpy.linalg.cholesky(covariance)
    return cholesky, linalg.solve_triangular(cholesky, residuals, lower=True, check_finite=False)


def _log_density(cholesky: Array, whitened: Array) -> float:
    return float(-(whitened @ whitened) / 2 - numpy.log(cholesky.diagonal()).sum())


def _log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))


def own_gap(losses: Array) -> float:
    """Return the gap from the best of some losses to the median of the worse ones, or zero if there are no such."""
    finite = losses[numpy.isfinite(losses)]
    if not len(finite) or finite.min() == finite.max():
        return 0.0
    return float(numpy.quantile(finite[finite > finite.min()], 0.5, method="lower") - finite.min())


def _gaps(levels: Sequence[Level]) -> list[float]:
    """Return the typical gap between losses at each level.

    The first level shows its own. A later one has too few trials for that, and takes the gap of the level below. Where
    losses are large beside their gaps, that gap counts as a share of the best loss.
    """
    gaps = [own_gap(levels[0].losses) or 1.0]
    best_below = levels[0].losses.min(initial=math.inf)
    for level in levels[1:]:
        best = level.losses.min(initial=math.inf)
        is_relative = 0 < best < math.inf and 2 * gaps[-1] < best_below < math.inf
        gaps.append(gaps[-1] * best / best_below if is_relative else gaps[-1])
        best_below = best if best < math.inf else best_below
    return gaps


def _heights(losses: Array, gap: float) -> Array:
    """Return by how many gaps each loss lies above the best one."""
    finite = losses[numpy.isfinite(losses)]
    best = finite.min() if len(finite) else 0.0
    return numpy.minimum((losses - best) / gap, WORST_HEIGHT)


def _doubt(heights_in_gaps: Array) -> Array:
    """Return the standard deviation, in gaps, that is added to trials for being so far above the best."""
    return DOUBT_OF_BAD_TRIALS * numpy.clip(heights_in_gaps, 0, WORST_HEIGHT) ** 1.5
