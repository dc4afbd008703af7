"""What repeats over seeds can and cannot show."""

import math
import statistics
from collections.abc import Sequence


def _quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def interval(values: Sequence[float]) -> list[float]:
    """The 95% t-interval of the mean."""
    half = _quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return [statistics.fmean(values) - half, statistics.fmean(values) + half]


def difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Welch's 95% interval of the second mean minus the first. Each needs two values."""
    gap = statistics.fmean(second) - statistics.fmean(first)
    errors = [statistics.stdev(values) / math.sqrt(len(values)) for values in (first, second)]
    if not (error := math.hypot(*errors)):
        return gap, gap
    freedom = 1 / sum((own / error) ** 4 / (len(x) - 1) for own, x in zip(errors, (first, second), strict=True))
    half = _quantile(freedom) * error
    return gap - half, gap + half
