"""Encodes stored trials' params as numbers, for models of sweeps whose axes are known only from their values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy

from orchestrator.core.values import canonical_json, is_number

Array: TypeAlias = numpy.ndarray
Values = Mapping[str, Any]  # a trial's params, by dotted key

MAX_OPTIONS = 32  # a key with more distinct values than this does not get a column for each
ONE_HOT_VALUE = 0.7  # so that two options lie about as far apart as the ends of a range
MISSING_POSITION = 0.5
MAX_POSITION = 10  # in either direction, for a number far outside its range
MAX_MAGNITUDE = 1e300  # arithmetic on larger numbers could overflow


def is_usable_number(value: Any) -> bool:
    """Tell whether the value is a finite number that is small enough to compute with."""
    return is_number(value) and abs(value) < MAX_MAGNITUDE


class _Range(NamedTuple):
    low: float
    high: float


class Columns:
    """Turns params into the rows of a matrix, with columns for the keys that vary among the samples.

    Numbers span 0 to 1, by their logarithm if all are positive. Any other key has a column for each of its values.
    """

    def __init__(self, samples: Sequence[Values]) -> None:
        """Choose the columns: one for each key whose values are all numbers, and one for each value of any other key.

        A key gets no column if it has only one value, or if it is not numeric and has more than `MAX_OPTIONS` values.
        """
        self._ranges: dict[str, _Range] = {}
        self._options: dict[str, list[str]] = {}  # each as its JSON
        for key in dict.fromkeys(key for sample in samples for key in sample):
            values = [sample[key] for sample in samples if key in sample]
            distinct = list(dict.fromkeys(map(canonical_json, values)))
            if len(distinct) < 2:
                continue
            if all(map(is_usable_number, values)):
                self._ranges[key] = _Range(low=min(values), high=max(values))
            elif len(distinct) <= MAX_OPTIONS:
                self._options[key] = distinct

    @property
    def keys(self) -> list[str]:
        """The keys that have columns."""
        return [*self._ranges, *self._options]

    def rows(self, samples: Sequence[Values]) -> Array:
        """Return a row for each sample. A first column of zeros keeps the matrix from being empty."""
        columns = [numpy.zeros(len(samples))]
        for key, value_range in self._ranges.items():
            columns.append(_positions([sample.get(key) for sample in samples], value_range))
        for key, options in self._options.items():
            names = [canonical_json(sample.get(key)) for sample in samples]
            for option in options:
                columns.append(numpy.array([ONE_HOT_VALUE if name == option else 0.0 for name in names]))
        return numpy.array(columns).T

    def nearest(self, key: str, value: Any, default: Any) -> Any:
        """Return a number clipped to the key's range, an option if the samples had it, and otherwise `default`."""
        if key in self._ranges and is_usable_number(value):
            low, high = self._ranges[key]
            return min(max(value, low), high)
        if canonical_json(value) in self._options.get(key, ()):
            return value
        return default


def _positions(values: list[Any], value_range: _Range) -> Array:
    """Return where each value lies in the range, from 0 to 1 if it is inside. What is no number lies in the middle."""
    low, high = value_range
    # The ends are appended, so that they go through the same arithmetic. The test for floats is only there for speed.
    numbers = numpy.array(
        [value if type(value) is float or is_usable_number(value) else math.nan for value in (*values, low, high)],
        float,
    )
    if low > 0:
        numbers = numpy.log(numpy.where(numbers <= 0, low, numbers))
    start, stop = numbers[-2:]
    positions = (numbers[:-2] - start) / (stop - start or 1)
    return numpy.nan_to_num(positions, nan=MISSING_POSITION).clip(-MAX_POSITION, MAX_POSITION)
