"""Computes 95% confidence intervals from repeats over seeds.

SciPy is imported on use, since it is slow to import and most sweeps have no repeats.
"""

import math
import statistics
import warnings
from collections.abc import Sequence
from typing import NamedTuple

UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


class Interval(NamedTuple):
    """The bounds within which a value is expected."""

    low: float
    high: float

    @property
    def half_width(self) -> float:
        """The distance from the middle to either bound."""
        return (self.high - self.low) / 2


def interval(values: Sequence[float]) -> Interval:
    """Return Student's t-interval of the mean of two or more values."""
    from scipy.special import stdtrit

    critical_t = float(stdtrit(len(values) - 1, UPPER_QUANTILE))
    half_width = critical_t * statistics.stdev(values) / math.sqrt(len(values))
    mean = statistics.fmean(values)
    return Interval(low=mean - half_width, high=mean + half_width)


def differences(first: Sequence[float], others: Sequence[Sequence[float]]) -> list[Interval]:
    """Return Welch's interval for the mean of each other sample minus the mean of the first.

    The other samples must all have the same length, and every sample needs at least two values.
    """
    from scipy import stats

    with warnings.catch_warnings(action="ignore"):  # SciPy warns of samples whose values are all the same
        lows, highs = stats.ttest_ind(others, [first], axis=1, equal_var=False).confidence_interval()
    intervals = []
    for other, low, high in zip(others, lows, highs, strict=True):
        if low < high:
            intervals.append(Interval(low=low, high=high))
        else:  # neither sample varies, so the difference is exact
            difference = statistics.fmean(other) - statistics.fmean(first)
            intervals.append(Interval(low=difference, high=difference))
    return intervals
