"""What repeats over seeds show, at 95% confidence. SciPy is slow to import, and most sweeps have no repeats."""

import math
import statistics
import warnings
from collections.abc import Sequence


def interval(values: Sequence[float]) -> list[float]:
    """The t-interval of the mean."""
    from scipy.special import stdtrit

    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return [statistics.fmean(values) - half, statistics.fmean(values) + half]


def differences(first: Sequence[float], others: Sequence[Sequence[float]]) -> list[tuple[float, float]]:
    """Welch's interval of each other mean minus the first. The others have one length, and all at least two values."""
    from scipy import stats

    with warnings.catch_warnings(action="ignore"):  # of values that are all the same
        lows, highs = stats.ttest_ind(others, [first], axis=1, equal_var=False).confidence_interval()
    gaps = [statistics.fmean(other) - statistics.fmean(first) for other in others]
    return [(low, high) if low < high else (gap, gap) for low, high, gap in zip(lows, highs, gaps, strict=True)]
