"""Defines the kinds of axis. A searched number maps to and from a position in 0..1, which is what samplers see.

An axis is a key under `space` with the values that it may take. Every value of a grid axis is run, while a sampler
chooses the values of a searched one. A variant is a named set of values or axes that go together, such as an optimizer
with its own options. The key whose value is the variant's name is called a label.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from statistics import NormalDist
from typing import Any, TypeVar

from orchestrator.core.errors import Problem
from orchestrator.core.values import canonical_json, exact_json, format_value, is_number
from orchestrator.spec.nodes import Origin

NORMAL_TAIL = 1e-6  # a normal axis leaves out this much of each tail
MAX_LISTED_VALUES = 8

Number = TypeVar("Number", int, float)

# The text of an axis is hashed into the ids of PBT's trials, so no `__str__` here may change.


@dataclass(frozen=True, slots=True)
class Setting:
    """A value as a spec writes it, with the place at which it is written."""

    value: Any
    origin: Origin


@dataclass(frozen=True)
class Grid:
    """An axis that runs each of its values in turn. A fixed value is a grid of one."""

    options: Sequence[Setting]
    origin: Origin
    warning: Problem | None = None  # set if its one value is a text that looks like an axis, such as "1,2,3"

    def __str__(self) -> str:
        return _format_values([option.value for option in self.options])


@dataclass(frozen=True)
class Recommended:
    """A grid whose values the recipe fills in."""

    origin: Origin


@dataclass(frozen=True)
class RecommendedSearch:
    """A searched axis whose range the recipe gives, for each cell."""

    origin: Origin

    def __str__(self) -> str:
        return "recommended"


@dataclass(frozen=True)
class Borrowed:
    """An axis whose values come from the results of a needed sweep, which is one that the spec lists in `needs`."""

    form: str  # "near" or "top"
    name: str  # of the needed sweep
    number: float  # the factor of `near`, or the count of `top`
    origin: Origin
    layer: int = 0  # the number of the file or the override that wrote it

    def __str__(self) -> str:
        if self.form == "near":
            return f"within a factor of {format_value(self.number)} of the best of {self.name}"
        return f"the best {format_value(self.number)} of {self.name}"


@dataclass(frozen=True)
class Choice:
    """A searched axis over listed values."""

    options: Sequence[Setting]
    weights: Sequence[float] | None
    origin: Origin
    # The index of each option by its JSON, both canonical and exact. Where 1 and 1.0 are options, exact JSON decides.
    positions: dict[str, int] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        positions: dict[str, int] = {}
        for to_json in (canonical_json, exact_json):
            for index, option in enumerate(self.options):
                positions[to_json(option.value)] = index
        object.__setattr__(self, "positions", positions)

    def __str__(self) -> str:
        return f"choice of {_format_values([option.value for option in self.options])}"


def without_float_noise(number: float) -> float:
    """Return a number rounded to 12 significant digits, so that exp(log(0.001)) is 0.001 again."""
    return float(f"{number:.12g}")


def stepped(start: float, step: float, count: int) -> float:
    """Return `start + count * step`, computed in decimal so that steps of 0.1 do not drift."""
    if isinstance(start, int) and isinstance(step, int):
        return start + count * step
    return float(Decimal(repr(start)) + count * Decimal(repr(step)))


def steps_between(low: float, high: float, step: float) -> int:
    """Return how many whole steps fit between two bounds."""
    steps = (Decimal(repr(high)) - Decimal(repr(low))) / Decimal(repr(step))
    return int(steps + Decimal("1e-9"))  # a step such as 1/300 has been rounded, which must not lose the upper end


@dataclass(frozen=True)
class Interval:
    """A searched axis between two bounds.

    With a step, the range is widened by half a step at each end and a draw is rounded to the nearest step. So on a
    linear axis the two end values are as likely as the others.
    """

    form: str  # "uniform", "loguniform", "int" or "logint"
    low: float
    high: float
    step: float | None
    origin: Origin

    def __str__(self) -> str:
        text = f"{self.form} {format_value(self.low)} to {format_value(self.high)}"
        if self.step and not self.has_implied_step:
            text += f", step {format_value(self.step)}"
        return text

    @property
    def log(self) -> bool:
        """Whether values are spread evenly in their logarithm."""
        return self.form.startswith("log")

    @property
    def has_implied_step(self) -> bool:
        """Whether this is an axis of integers with the step of 1 that a spec need not write."""
        return "int" in self.form and self.step == 1

    @property
    def count(self) -> int | None:
        """The number of values, or None if the axis is continuous."""
        return None if self.step is None else steps_between(self.low, self.high, self.step) + 1

    def nth(self, index: int) -> float:
        """Return the value that lies `index` steps above the lower bound, but at most the upper bound."""
        assert self.step is not None
        return min(stepped(self.low, self.step, index), self.high)

    @cached_property
    def _span(self) -> tuple[float, float]:
        """The numbers at the positions 0 and 1, or their logarithms on a log axis."""
        start = self.low
        end = self.high
        if self.step is not None and self.count:
            start = self.low - self.step / 2
            end = self.nth(self.count - 1) + self.step / 2
        if self.log:
            positive_start = max(start, self.low / 2)  # half a step may reach down to zero
            return math.log(positive_start), math.log(end)
        return start, end

    def value(self, position: float) -> float:
        """Return the value at a position in 0..1."""
        start, end = self._span
        scaled = start + position * (end - start)
        return self.nearest(math.exp(scaled) if self.log else scaled)

    def nearest(self, exact: float) -> float:
        """Return the value of this axis that is closest to a number."""
        if self.step is not None and self.count:
            index = round((exact - self.low) / self.step)
            return self.nth(_clamp(index, 0, self.count - 1))
        return float(_clamp(without_float_noise(exact), self.low, self.high))

    def position(self, value: Any) -> float | None:
        """Return the position of a value in 0..1, or None if the axis cannot give this value."""
        if not is_number(value) or not self.low <= value <= self.high:
            return None
        if self.step is not None and self.nth(round((value - self.low) / self.step)) != value:
            return None
        start, end = self._span
        if start == end:
            return 0.5
        scaled = math.log(value) if self.log else value
        return _clamp((scaled - start) / (end - start), 0, 1)

    def ends(self) -> list[float]:
        """Return the smallest and the largest value that the axis can give."""
        return [self.low, self.nth(self.count - 1) if self.count else self.high]


@dataclass(frozen=True)
class Normal:
    """A searched axis with a normal or log-normal distribution. A value's position is its quantile."""

    form: str  # "normal" or "lognormal"
    mean: float
    deviation: float
    step: float | None
    origin: Origin
    count = None  # it has no bounds, so its values cannot be counted even with a step

    def __str__(self) -> str:
        return f"{self.form}, mean {format_value(self.mean)}, deviation {format_value(self.deviation)}"

    @property
    def log(self) -> bool:
        """Whether the mean and the deviation are those of the value's logarithm."""
        return self.form == "lognormal"

    def _round(self, exact: float) -> float:
        if self.step is None:
            return without_float_noise(exact)
        return stepped(0, self.step, round(exact / self.step))

    def value(self, position: float) -> float:
        """Return the value at a quantile."""
        quantile = _clamp(position, NORMAL_TAIL, 1 - NORMAL_TAIL)
        scaled = NormalDist(self.mean, self.deviation).inv_cdf(quantile)
        return self._round(math.exp(scaled) if self.log else scaled)

    def position(self, value: Any) -> float | None:
        """Return the quantile of a value, or None if the axis cannot give this value."""
        if not is_number(value) or not math.isfinite(value):
            return None
        if self.step and self._round(value) != value:
            return None
        if self.log and value <= 0:
            was_rounded_to_zero = value == 0 and self.step
            return 0.0 if was_rounded_to_zero else None
        return NormalDist(self.mean, self.deviation).cdf(math.log(value) if self.log else value)

    def ends(self) -> list[float]:
        """Return the 2.5% and 97.5% quantiles, which serve as the ends of this unbounded axis.

        Loading validates a sample trial at each of these values. A rare draw beyond them that is invalid is skipped.
        """
        return [self.value(0.025), self.value(0.975)]


@dataclass(frozen=True)
class Variants:
    """An axis whose values are named small spaces. It is a choice if it is `searched`, and a grid otherwise."""

    spaces: dict[str, "Space"]
    searched: bool
    weights: Sequence[float] | None
    origin: Origin

    def __str__(self) -> str:
        names = _format_values(list(self.spaces))
        return f"choice of {names}" if self.searched else names


Searched = Choice | Interval | Normal
Axis = Grid | Recommended | RecommendedSearch | Borrowed | Variants | Searched
Space = dict[str, Axis]


def _clamp(number: Number, low: Number, high: Number) -> Number:
    return min(max(number, low), high)


def _format_values(values: Sequence[object]) -> str:
    """Return the first few values with commas between them, and the number of all values if there are more."""
    shown = ", ".join(format_value(value, 50) for value in values[:MAX_LISTED_VALUES])
    return shown if len(values) <= MAX_LISTED_VALUES else f"{shown}, … ({len(values):,} values)"
