"""95% confidence intervals over seeds. SciPy's statistics are slow to import, and most sweeps have no repeats."""

import statistics
import warnings
from collections.abc import Sequence


def interval(values: Sequence[float]) -> list[float]:
    """The t-interval of the mean."""
    from scipy import stats

    mean, error = statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5
    return [float(end) for end in stats.t.interval(0.95, len(values) - 1, mean, error)] if error else [mean, mean]


def difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Welch's interval of the second mean minus the first. Each needs two values."""
    from scipy import stats

    with warnings.catch_warnings(action="ignore"):  # of values that are all the same
        low, high = stats.ttest_ind(second, first, equal_var=False).confidence_interval()
    gap = statistics.fmean(second) - statistics.fmean(first)
    return (float(low), float(high)) if len({*first}) > 1 or len({*second}) > 1 else (gap, gap)
