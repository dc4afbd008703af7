"""A small Gaussian process that ranks candidate points, for `scheduler: auto` and for learning from other searches.

Optuna's own needs torch and takes tenths of a second for each suggestion. This one takes milliseconds.
Its covariance is a Matérn kernel over the points, plus a linear term in further features of them.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy
from scipy import linalg, optimize, special
from threadpoolctl import ThreadpoolController

from orchestrator.search.models.columns import Array


class Normal(NamedTuple):
    """A normal distribution."""

    mean: float
    deviation: float


class Inputs(NamedTuple):
    """What a model knows of some points, with a row for each."""

    rows: Array  # positions in the space, on which the target depends smoothly
    features: Array  # further values, on which it depends linearly


Prior = Sequence[Normal]  # for the weight of each feature

INTERCEPT_PRIOR = Normal(mean=0.0, deviation=1.0)  # for a first feature that is always one
LOG_SCALE_PRIOR = Normal(mean=-0.4, deviation=0.9)  # for the logarithm of each length scale
LOG_NOISE_PRIOR = Normal(mean=-2.0, deviation=1.0)  # for the logarithm of the noise's variance
LOG_SCALE_BOUNDS = (-3, 3)
LOG_NOISE_BOUNDS = (-6, 1)
MAX_FIT_EVALUATIONS = 12
MAX_MODELLED_TRIALS = 96  # this bounds the time that a decision takes
MIN_VARIANCE = 1e-9

_threads = ThreadpoolController()


def one_thread() -> AbstractContextManager[object]:
    """Return a context in which linear algebra uses one thread, since more only slow such small matrices down."""
    return _threads.limit(limits=1)


def normal_scores(losses: Sequence[float] | Array, weights: Sequence[int] | None = None) -> Array:
    """Return the losses' ranks on the scale of a standard normal, so that a diverged trial is merely the worst.

    `weights` says for how many trials each loss stands, which is one by default. Equal losses share their mean rank.
    """
    _, levels = numpy.unique(losses, return_inverse=True)
    trials_at_level = numpy.bincount(levels, weights)
    trials_up_to_level = trials_at_level.cumsum()
    middle_ranks = trials_up_to_level - trials_at_level / 2
    return special.ndtri(middle_ranks[levels] / trials_at_level.sum())


def subsample(scores: Array, weights: Sequence[int] | None = None) -> Array:
    """Return the indices of at most MAX_MODELLED_TRIALS scores: half are the lowest, and half span the rest evenly.

    `weights` says for how many trials each score stands, which is one by default.
    """
    order = numpy.argsort(scores, kind="stable")
    half = MAX_MODELLED_TRIALS // 2
    rest = order[half:]
    rest_weights = numpy.ones(len(rest), int) if weights is None else numpy.asarray(weights)[rest]
    trials_in_rest = int(rest_weights.sum())
    stride = max(math.ceil(trials_in_rest / half), 1)
    picked = numpy.searchsorted(rest_weights.cumsum(), numpy.arange(0, trials_in_rest, stride), side="right")
    return numpy.append(order[:half], rest[numpy.unique(picked)])


def _matern(squared_distances: Array) -> tuple[Array, Array]:
    """Return the Matérn 5/2 kernel, and its derivative by the squared distance."""
    distance = numpy.sqrt(5 * numpy.maximum(squared_distances, 0))
    decay = numpy.exp(-distance)
    kernel = (1 + distance + distance**2 / 3) * decay
    derivative = -5 / 6 * (1 + distance) * decay
    return kernel, derivative


def _squared_distances(left: Array, right: Array) -> Array:
    """Return the squared distance from each row of `left` to each row of `right`."""
    return (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T


def fit_hyperparameters(data: Inputs, targets: Array, prior: Prior, start: Array | None = None) -> Array:
    """Return the logarithm of each column's length scale, followed by that of the noise's variance.

    They are found by a few steps towards the mode of their posterior, from `start` or from their prior's mean.
    """
    sample_count, column_count = data.rows.shape
    weight_means, weight_deviations = numpy.array(prior).T
    prior_means, prior_deviations = numpy.array([LOG_SCALE_PRIOR] * column_count + [LOG_NOISE_PRIOR]).T
    identity = numpy.eye(sample_count)
    residuals = targets - data.features @ weight_means
    scaled_features = data.features * weight_deviations
    linear_covariance = scaled_features @ scaled_features.T

    def negative_log_posterior(hyperparameters: Array) -> tuple[float, Array]:
        """Return the value, up to a constant, and its gradient."""
        scaled_rows = data.rows / numpy.exp(hyperparameters[:-1])
        noise = numpy.exp(hyperparameters[-1])
        kernel, kernel_derivative = _matern(_squared_distances(scaled_rows, scaled_rows))
        cholesky = linalg.cho_factor(kernel + linear_covariance + noise * identity, lower=True)
        dual_weights = linalg.cho_solve(cholesky, residuals)
        likelihood_term = residuals @ dual_weights / 2 + numpy.log(cholesky[0].diagonal()).sum()
        prior_term = (((hyperparameters - prior_means) / prior_deviations) ** 2).sum() / 2

        # The chain rule, from twice the derivative of the likelihood term by each entry of the covariance.
        by_covariance = linalg.cho_solve(cholesky, identity) - numpy.outer(dual_weights, dual_weights)
        by_distance = by_covariance * kernel_derivative
        by_scale = 2 * ((by_distance @ scaled_rows) * scaled_rows).sum(0) - 2 * by_distance.sum(1) @ scaled_rows**2
        by_noise = noise * by_covariance.trace() / 2
        prior_gradient = (hyperparameters - prior_means) / prior_deviations**2
        return likelihood_term + prior_term, numpy.append(by_scale, by_noise) + prior_gradient

    result = optimize.minimize(
        negative_log_posterior,
        prior_means if start is None else start,
        jac=True,
        method="L-BFGS-B",
        bounds=[LOG_SCALE_BOUNDS] * column_count + [LOG_NOISE_BOUNDS],
        options={"maxfun": MAX_FIT_EVALUATIONS},
    )
    return result.x


class GaussianProcess:
    """The posterior for some data and hyperparameters. Lower targets are better.

    Attributes:
        hyperparameters: As `fit_hyperparameters` gives them.
        weights: The posterior mean of each feature's weight.
    """

    def __init__(self, data: Inputs, targets: Array, hyperparameters: Array, prior: Prior) -> None:
        self.hyperparameters = hyperparameters
        self._length_scales = numpy.exp(hyperparameters[:-1])
        self._noise = numpy.exp(hyperparameters[-1])
        self._weight_means, self._weight_deviations = numpy.array(prior).T
        self._condition(data, targets)
        denoised_targets = targets - self._noise * self._dual_weights
        self._best = denoised_targets.min()
        self.weights = self._weight_means + self._weight_deviations**2 * (data.features.T @ self._dual_weights)

    def _condition(self, data: Inputs, targets: Array) -> None:
        """Make this the posterior for these observations, in place of any earlier ones."""
        self._data = data
        self._targets = targets
        covariance = self._covariance_with_data(data) + self._noise * numpy.eye(len(targets))
        self._cholesky = linalg.cholesky(covariance, lower=True)
        self._dual_weights = linalg.cho_solve((self._cholesky, True), targets - data.features @ self._weight_means)

    def _covariance_with_data(self, asked: Inputs) -> Array:
        """Return the prior covariance of each asked point with each observed one."""
        distances = _squared_distances(asked.rows / self._length_scales, self._data.rows / self._length_scales)
        kernel, _ = _matern(distances)
        return kernel + (asked.features * self._weight_deviations**2) @ self._data.features.T

    def add_pending(self, running: Inputs) -> None:
        """Take running trials to turn out as predicted, so that parallel slots do not pick alike."""
        if not len(running.rows):
            return
        predictions = self.mean(running)
        self._best = min(self._best, predictions.min())
        combined = Inputs(
            rows=numpy.vstack([self._data.rows, running.rows]),
            features=numpy.vstack([self._data.features, running.features]),
        )
        self._condition(combined, numpy.append(self._targets, predictions))

    def mean(self, asked: Inputs) -> Array:
        """Return the predicted target of each point."""
        return self._covariance_with_data(asked) @ self._dual_weights + asked.features @ self._weight_means

    def predict(self, asked: Inputs) -> tuple[Array, Array]:
        """Return the mean and the variance of the target that each point would show, with its noise."""
        covariance = self._covariance_with_data(asked)
        prior_variance = 1 + ((asked.features * self._weight_deviations) ** 2).sum(1)
        explained_variance = (linalg.solve_triangular(self._cholesky, covariance.T, lower=True) ** 2).sum(0)
        mean = covariance @ self._dual_weights + asked.features @ self._weight_means
        return mean, numpy.maximum(prior_variance - explained_variance, 0) + self._noise

    def expected_improvement(self, asked: Inputs) -> Array:
        """Return by how much each point is expected to fall below the best target so far, apart from noise."""
        mean, variance = self.predict(asked)
        return expected_improvement(self._best - mean, variance - self._noise)


def expected_improvement(lead: Array, variance: Array) -> Array:
    """Return the expected positive part of normal variables, each with a mean in `lead`."""
    deviation = numpy.sqrt(numpy.maximum(variance, MIN_VARIANCE))
    z_score = lead / deviation
    density = numpy.exp(-(z_score**2) / 2) / numpy.sqrt(2 * numpy.pi)
    return deviation * (z_score * special.ndtr(z_score) + density)
