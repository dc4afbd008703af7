"""Stored trials' params as numbers, for models of sweeps whose axes are known only from their values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from orchestrator.core.values import canonical_json, is_number

Array = Any
Values = Mapping[str, Any]
MOST_OPTIONS = 32
APART = 0.7  # so that two options lie about as far apart as the ends of a range


def _is_finite(value: Any) -> bool:
    return is_number(value) and abs(value) < 1e300


class Columns:
    """Numbers span 0 to 1, by their logarithm where all are positive. Each other option has a column."""

    def __init__(self, samples: Sequence[Values]) -> None:
        self.ranges: dict[str, tuple[bool, float, float]] = {}
        self.options: dict[str, list[str]] = {}
        for key in dict.fromkeys(key for sample in samples for key in sample):
            seen = [sample[key] for sample in samples if key in sample]
            if len(distinct := list(dict.fromkeys(map(canonical_json, seen)))) < 2:
                continue
            if all(map(_is_finite, seen)):
                self.ranges[key] = min(seen) > 0, min(seen), max(seen)
            elif len(distinct) <= MOST_OPTIONS:
                self.options[key] = distinct

    @property
    def keys(self) -> list[str]:
        return [*self.ranges, *self.options]

    def rows(self, samples: Sequence[Values]) -> Array:
        """A number outside its range lies outside 0 to 1, and a missing one in the middle."""
        columns = [numpy.zeros(len(samples))]
        columns += [self._positions(key, [sample.get(key) for sample in samples]) for key in self.ranges]
        for key, options in self.options.items():
            names = [canonical_json(sample.get(key)) for sample in samples]
            columns += [APART * numpy.array([name == option for name in names]) for option in options]
        return numpy.array(columns).T

    def _positions(self, key: str, values: list[Any]) -> Array:
        log, low, high = self.ranges[key]
        numbers = numpy.array(
            [x if type(x) is float or _is_finite(x) else math.nan for x in (*values, low, high)], float
        )
        numbers = numpy.log(numpy.where(numbers <= 0, low, numbers)) if log else numbers
        positions = (numbers[:-2] - numbers[-2]) / (numbers[-1] - numbers[-2] or 1)
        return numpy.nan_to_num(positions, nan=0.5).clip(-10, 10)

    def nearest(self, key: str, value: Any, otherwise: Any) -> Any:
        """The value, brought within what was seen."""
        if key in self.ranges and _is_finite(value):
            return min(max(value, self.ranges[key][1]), self.ranges[key][2])
        return value if canonical_json(value) in self.options.get(key, ()) else otherwise


class Trend:
    """A positive amount, such as a run's cost, as a power law of its params. Where they explain little, its mean."""

    def __init__(self, rows: Array, amounts: Sequence[float]) -> None:
        logs = numpy.log(amounts)
        self._centre, self._mean, self._bounds = rows.mean(0), logs.mean(), (logs.min() - 1, logs.max() + 1)
        rows, logs = rows - self._centre, logs - self._mean
        least, self._slopes = (logs**2).mean() * (len(logs) / max(len(logs) - 1, 1)) ** 2 / 2, 0 * self._centre
        # Slopes must halve the error on runs that are left out, or the noise of a few would be extrapolated.
        for penalty in (0.01, 0.3) if len(logs) > 2 else ():
            solver = numpy.linalg.solve(rows.T @ rows + penalty * numpy.eye(rows.shape[1]), rows.T)
            leverage = (rows * solver.T).sum(1) + 1 / len(logs)
            if (error := (((logs - rows @ solver @ logs) / (1 - leverage)) ** 2).mean()) < least:
                least, self._slopes = error, solver @ logs
        self._lift = numpy.exp(logs - rows @ self._slopes).mean()  # from a typical amount to the mean one

    def __call__(self, rows: Array) -> Array:
        return self._lift * numpy.exp(numpy.clip(self._mean + (rows - self._centre) @ self._slopes, *self._bounds))
