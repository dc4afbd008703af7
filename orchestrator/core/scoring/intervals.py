"""Computes confidence intervals from repeats over seeds and folds.

SciPy is imported on use, since it is slow to import and most sweeps have no repeats.
"""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

ERROR_RATE = 0.05  # of a two-sided 95% interval


class Interval(NamedTuple):
    """The bounds within which a value is expected."""

    low: float
    high: float

    @classmethod
    def around(cls, middle: float, half_width: float) -> "Interval":
        """Return the interval that reaches equally far to both sides."""
        return cls(low=middle - half_width, high=middle + half_width)

    @property
    def half_width(self) -> float:
        """The distance from the middle to either bound."""
        return (self.high - self.low) / 2

    def times(self, sign: int) -> "Interval":
        """Return the interval of the value multiplied by 1 or -1, which turns losses into scores."""
        low, high = sorted((sign * self.low + 0.0, sign * self.high + 0.0))  # adding zero turns -0.0 into 0.0
        return Interval(low=low, high=high)


@functools.lru_cache(maxsize=1024)
def critical_t(degrees_of_freedom: int, error_rate: float) -> float:
    """Return the number of standard errors that Student's t exceeds, on either side, with this probability."""
    from scipy.special import stdtrit

    return -float(stdtrit(degrees_of_freedom, error_rate / 2))


def standard_error(spread: float, count: int, folds: int) -> float:
    """Return the standard error of a mean of `count` replicates that have this standard deviation.

    Folds share most of their training rows, so their scores vary less than independent ones would. The term for them
    is Nadeau and Bengio's correction. `folds` is 0 without cross-validation.
    """
    overlap = 1 / (folds - 1) if folds else 0.0
    return spread * math.sqrt(1 / count + overlap)


def degrees_of_freedom(count: int, folds: int) -> int:
    """Return the degrees of freedom of `count` replicates. Further seeds on the same folds add none."""
    return min(count, folds or count) - 1


def interval(values: Sequence[float], folds: int) -> Interval:
    """Return the 95% t-interval of the mean of two or more replicates. `folds` is 0 without cross-validation."""
    error = standard_error(statistics.stdev(values), len(values), folds)
    half_width = critical_t(degrees_of_freedom(len(values), folds), ERROR_RATE) * error
    return Interval.around(statistics.fmean(values), half_width)
