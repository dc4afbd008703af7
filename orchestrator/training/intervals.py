"""Gives 95% intervals for the metrics of a test set. They say how much a score owes to the choice of its rows.

Rows come in groups that are not independent, such as the copies of a text, so whole groups are resampled.

A share of rows gets the interval of Clopper and Pearson. Any other metric is a function of sums over the rows, and gets
a Bayesian bootstrap, which gives each group a random weight. A plain bootstrap knows only the rows that were seen, so
it is too narrow where a few bad rows decide the score and the sample happens to lack them. Each end of the interval is
therefore found with one extreme group added, here called an unseen group. For a share, that gives Clopper and Pearson's
interval again. For the mean of bounded values, it gives Gaffke's.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy

from orchestrator.core.evaluation import Measurements

TAIL = 0.025  # the chance that the truth lies beyond one end
DRAWS = 2000
DRAWS_AT_ONCE = 250
MAX_BUCKETS = 500  # more groups are merged at random into so many, which bounds the time and the memory
MIN_GROUPS = 10  # fewer say too little of the spread for a bootstrap
REACH = 2  # an unseen group may lie so many times as far out as the farthest that was seen
SEED = 0

Interval = tuple[float, float]
Statistic = Callable[[numpy.ndarray], numpy.ndarray]  # maps each row of a matrix of sums to the metric's value


class GroupedRows:
    """The rows of a test set, by their groups. The methods take arrays with one entry for each row.

    A method returns None where there are too few groups for an interval.
    """

    def __init__(self, groups: numpy.ndarray) -> None:
        """`groups` holds for each row a number that it shares with the rows that it depends on."""
        _, self._group_of_row, sizes = numpy.unique(groups, return_inverse=True, return_counts=True)
        self._group_count = len(sizes)
        self._row_count = len(groups)
        self._bucket_count = min(self._group_count, MAX_BUCKETS)
        bucket_of_group = numpy.random.default_rng(SEED).permutation(self._group_count) % self._bucket_count
        self._bucket_of_row = bucket_of_group[self._group_of_row]
        self._usual_size = _usual_size(sizes)

    def share(self, is_hit: numpy.ndarray) -> Interval:
        """Return the interval for the share of rows that are hits. The rows of a group count as if they all agreed."""
        from scipy.special import betaincinv

        independent_rows = self._row_count / self._usual_size
        hits = is_hit.mean() * independent_rows
        misses = (1 - is_hit.mean()) * independent_rows
        low = betaincinv(hits, misses + 1, TAIL) if hits else 0.0
        high = betaincinv(hits + 1, misses, 1 - TAIL) if misses else 1.0
        return float(low), float(high)

    def mean(
        self, totals: numpy.ndarray, weights: numpy.ndarray | None = None, possible: Sequence[float] = ()
    ) -> Interval | None:
        """Return the interval for the sum of `totals` over the sum of `weights`, which are 1 by default.

        `possible` holds values that an unseen group may have as its mean, beside those that the rows suggest.
        """
        if weights is None:
            weights = numpy.ones(self._row_count)
        mean = totals.sum() / weights.sum()
        usual_weight = _usual_size(numpy.bincount(self._group_of_row, weights))
        deviations = numpy.bincount(self._group_of_row, totals - mean * weights) / usual_weight
        lowest = mean + REACH * deviations.min()
        if totals.min() >= 0:
            lowest = max(lowest, 0)
        return self._ratio(totals, weights, unseen_means=[lowest, mean + REACH * deviations.max(), *possible])

    def bounded_mean(self, values: numpy.ndarray, lowest: float, highest: float) -> Interval | None:
        """Return the interval for the mean of values on a scale with these ends."""
        return self._ratio(values, numpy.ones(self._row_count), unseen_means=[lowest, highest])

    def _ratio(self, totals: numpy.ndarray, weights: numpy.ndarray, unseen_means: Sequence[float]) -> Interval | None:
        usual_weight = _usual_size(numpy.bincount(self._group_of_row, weights))
        unseen = numpy.array([[value, 1] for value in unseen_means]) * usual_weight
        return self._bootstrap(self.sums([totals, weights]), lambda sums: sums[:, 0] / sums[:, 1], unseen)

    def sums(self, columns: Sequence[numpy.ndarray]) -> numpy.ndarray:
        """Return the columns' sums in the form that `of_statistic` takes."""
        return numpy.stack([numpy.bincount(self._bucket_of_row, column) for column in columns], axis=1)

    def class_counts(self, rows: numpy.ndarray, classes: numpy.ndarray, class_count: int) -> numpy.ndarray:
        """Return sums with a column for each class, in which each of these rows counts once for its class."""
        cells = self._bucket_of_row[rows] * class_count + classes
        return numpy.bincount(cells, minlength=self._bucket_count * class_count).reshape(-1, class_count)

    def of_statistic(self, sums: numpy.ndarray, statistic: Statistic, unseen_rows: numpy.ndarray) -> Interval | None:
        """Return the interval for a function of sums. Each of `unseen_rows` is what one extreme row adds to those."""
        return self._bootstrap(sums, statistic, unseen_rows * self._usual_size)

    def _bootstrap(self, sums: numpy.ndarray, statistic: Statistic, unseen_groups: numpy.ndarray) -> Interval | None:
        """Return the widest ends that adding any one of the unseen groups gives."""
        if self._group_count < MIN_GROUPS:
            return None
        generator = numpy.random.default_rng(SEED)
        sums = sums.astype(float)
        values: list[list[numpy.ndarray]] = []
        for _ in range(DRAWS // DRAWS_AT_ONCE):
            resampled = generator.standard_exponential((DRAWS_AT_ONCE, self._bucket_count)) @ sums
            unseen_weights = generator.standard_exponential((DRAWS_AT_ONCE, 1))
            values.append([statistic(resampled + unseen_weights * unseen) for unseen in unseen_groups])
        tail = _tail_for(self._group_count)
        lows, highs = numpy.quantile(numpy.concatenate(values, axis=1), [tail, 1 - tail], axis=1)
        return float(lows.min()), float(highs.max())


def _usual_size(sizes: numpy.ndarray) -> float:
    """Return the mean size of the group that a random row is in."""
    return float(numpy.square(sizes, dtype=float).sum() / sizes.sum())


def _tail_for(group_count: int) -> float:
    """Return the quantile at which a bootstrap of so few groups is as wide as Student's interval."""
    from scipy.special import ndtr, stdtrit

    return float(ndtr(stdtrit(group_count - 1, TAIL) * math.sqrt(group_count / (group_count - 1))))


def transformed(interval: Interval | None, rising: Callable[[float], float]) -> Interval | None:
    """Return the interval for a rising function of a metric."""
    return None if interval is None else (rising(interval[0]), rising(interval[1]))


def measurements(metrics: Mapping[str, float], intervals: Mapping[str, Interval | None], sample: str) -> Measurements:
    """Return the result of a test, given its metrics and their intervals by the names that they have in validation."""
    found = Measurements(metrics={}, sample=sample)
    for validation_name, value in metrics.items():
        name = validation_name.removeprefix("eval/")
        found.metrics[name] = value
        interval = intervals.get(validation_name)
        if interval is not None:
            found.intervals[name] = (min(interval[0], value), max(interval[1], value))
    return found
