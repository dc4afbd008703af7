"""Sums up a series of any length in a fixed amount of memory, and compares numbers that may have been rounded."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

REMEMBERED_VALUES = 128  # at each end of a series
SINGLE_PRECISION = 1e-6  # a library may be given a value with fewer bits than the one that is printed
# A number with few digits, such as 0.3, is more likely to be exact than to stand for all of 0.25 to 0.35.
LARGEST_ROUNDING = 0.005
LARGEST_RELATIVE_ROUNDING = 0.01


class Value(NamedTuple):
    """A number, with its text if it was printed."""

    number: float
    text: str = ""

    @property
    def rounding(self) -> float:
        """The most by which the number may differ from the one that the program has computed."""
        least = abs(self.number) * SINGLE_PRECISION
        if not self.text or not math.isfinite(self.number):
            return least
        digits, _, exponent = self.text.lower().partition("e")
        decimals = len(digits.partition(".")[2])
        half_of_last_digit = float(f"5e{int(exponent or 0) - decimals - 1}")
        most = max(LARGEST_ROUNDING, abs(self.number) * LARGEST_RELATIVE_ROUNDING)
        return least + min(half_of_last_digit, most)

    def matches(self, other: "Value") -> bool:
        """Tell whether the two may be one number, of which one or both were rounded."""
        distance = abs(self.number - other.number)
        if not math.isfinite(distance):
            return repr(self.number) == repr(other.number)
        if distance > 2 * (LARGEST_ROUNDING + abs(self.number) * LARGEST_RELATIVE_ROUNDING):
            return False  # this is quicker than working out the roundings
        coarse = max(self.rounding, other.rounding)
        fine = min(self.rounding, other.rounding)
        # If both were rounded, the finer one must still round to the coarser one.
        return distance <= coarse + fine / 100

    def scaled(self, factor: float) -> "Value":
        """Return the value times a factor, as if it had not been printed."""
        return Value(self.number * factor)


NO_VALUE = Value(math.nan)


@dataclass(slots=True)
class Summary:
    """The count, the sum, the ends and the extremes of some values."""

    count: int = 0
    total: float = 0.0
    first: Value = NO_VALUE
    last: Value = NO_VALUE
    lowest: Value = NO_VALUE
    highest: Value = NO_VALUE
    earliest: list[Value] = field(default_factory=list)
    latest: deque[Value] = field(default_factory=lambda: deque(maxlen=REMEMBERED_VALUES))

    def add(self, value: Value) -> None:
        """Take in the next value."""
        number = value.number
        if self.count < REMEMBERED_VALUES:
            self.earliest.append(value)
            if not self.count:
                self.first = self.lowest = self.highest = value
        if number < self.lowest.number:
            self.lowest = value
        elif number > self.highest.number:
            self.highest = value
        self.count += 1
        self.total += number
        self.last = value
        self.latest.append(value)

    @property
    def is_flat(self) -> bool:
        """Whether all values are the same."""
        return self.lowest.number == self.highest.number

    def ends_or_peaks_at(self, value: Value) -> bool:
        """Tell whether a value is the last, the lowest or the highest one, as a closing line would repeat it."""
        return value.matches(self.last) or value.matches(self.lowest) or value.matches(self.highest)

    def score(self, scored_by: str) -> Value:
        """Return the value that gives the score under "min" or "max", and otherwise the last."""
        return {"min": self.lowest, "max": self.highest}.get(scored_by, self.last)


def is_mean_of(value: Value, parts: list[Value]) -> bool:
    """Tell whether a value is the mean of two or more others, allowing for the rounding of all."""
    if len(parts) < 2:
        return False
    mean = sum(part.number for part in parts) / len(parts)
    rounding_of_parts = sum(part.rounding for part in parts) / len(parts)
    return abs(value.number - mean) <= value.rounding + rounding_of_parts
