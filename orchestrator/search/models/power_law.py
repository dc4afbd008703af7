"""Fits a positive amount, such as the cost of a run, to trials' encoded params."""

from collections.abc import Sequence

import numpy

from orchestrator.search.models.columns import Array

RIDGE_PENALTIES = (0.01, 0.3)
MIN_SAMPLES_FOR_SLOPES = 3
LOG_MARGIN = 1  # the logarithm of a prediction lies at most so far outside those that were seen


class PowerLaw:
    """A ridge regression of the amounts' logarithms. Where the params explain little, it predicts the mean amount."""

    def __init__(self, rows: Array, amounts: Sequence[float]) -> None:
        logs = numpy.log(amounts)
        self._mean_row = rows.mean(0)
        self._mean_log = logs.mean()
        self._lowest_log = logs.min() - LOG_MARGIN
        self._highest_log = logs.max() + LOG_MARGIN
        centred_rows = rows - self._mean_row
        centred_logs = logs - self._mean_log
        self._slopes = _fit_slopes(centred_rows, centred_logs)
        # A fit of logarithms gives a typical amount. This factor turns that into the mean amount.
        self._smearing_factor = numpy.exp(centred_logs - centred_rows @ self._slopes).mean()

    def predict(self, rows: Array) -> Array:
        """Return the expected amount for each row."""
        logs = self._mean_log + (rows - self._mean_row) @ self._slopes
        return self._smearing_factor * numpy.exp(numpy.clip(logs, self._lowest_log, self._highest_log))


def _fit_slopes(rows: Array, targets: Array) -> Array:
    """Return the slopes with the least leave-one-out error, for centred rows and targets.

    They are all zero unless they halve the error of the plain mean, or the noise of a few runs would be extrapolated.
    """
    count = len(targets)
    slopes = numpy.zeros(rows.shape[1])
    if count < MIN_SAMPLES_FOR_SLOPES:
        return slopes
    error_of_the_mean = (targets**2).mean() * (count / (count - 1)) ** 2
    error_to_beat = error_of_the_mean / 2
    for penalty in RIDGE_PENALTIES:
        solver = numpy.linalg.solve(rows.T @ rows + penalty * numpy.eye(rows.shape[1]), rows.T)
        leverage = (rows * solver.T).sum(1) + 1 / count
        residuals = targets - rows @ solver @ targets
        error = ((residuals / (1 - leverage)) ** 2).mean()
        if error < error_to_beat:
            error_to_beat = error
            slopes = solver @ targets
    return slopes
