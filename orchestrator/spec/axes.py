"""The kinds of axis. A searched number maps to and from a position in 0..1, which is what samplers see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from statistics import NormalDist
from typing import Any

from orchestrator.core.errors import Problem
from orchestrator.core.values import canonical_json, exact_json, format_value, is_number
from orchestrator.spec.reading import Origin

TAIL = 1e-6  # a normal axis leaves out this much of each tail


@dataclass(frozen=True, slots=True)
class Setting:
    value: Any
    origin: Origin


@dataclass(frozen=True)
class Grid:
    """Each value in turn. A fixed value is a grid of one."""

    options: Sequence[Setting]
    origin: Origin
    doubt: Problem | None = None  # that its one value was meant as an axis

    def __str__(self) -> str:
        return _listing([option.value for option in self.options])


@dataclass(frozen=True)
class Recommended:
    """A grid that the recipe fills in."""

    origin: Origin


@dataclass(frozen=True)
class Borrowed:
    """`near` or `top`, which a needed sweep fills in."""

    form: str
    name: str
    number: float  # the factor, or the count
    origin: Origin
    layer: int = 0

    def __str__(self) -> str:
        if self.form == "near":
            return f"within a factor of {format_value(self.number)} of the best of {self.name}"
        return f"the best {format_value(self.number)} of {self.name}"


@dataclass(frozen=True)
class Choice:
    options: Sequence[Setting]
    weights: Sequence[float] | None
    origin: Origin
    positions: dict[str, int] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        positions = {
            name(item.value): at for name in (canonical_json, exact_json) for at, item in enumerate(self.options)
        }
        object.__setattr__(self, "positions", positions)

    def __str__(self) -> str:
        return f"choice of {_listing([option.value for option in self.options])}"


def stepped(start: float, step: float, count: int) -> float:
    """start + count * step in decimal, so that steps of 0.1 do not drift."""
    if isinstance(start, int) and isinstance(step, int):
        return start + count * step
    return float(Decimal(repr(start)) + count * Decimal(repr(step)))


def steps_between(low: float, high: float, step: float) -> int:
    """A step such as 1/300 has been rounded, which must not lose the upper end."""
    return int((Decimal(repr(high)) - Decimal(repr(low))) / Decimal(repr(step)) + Decimal("1e-9"))


@dataclass(frozen=True)
class Interval:
    """uniform, loguniform, int and logint. With a step, each value owns the half step on either side."""

    form: str
    low: float
    high: float
    step: float | None
    origin: Origin

    def __str__(self) -> str:
        step = f", step {format_value(self.step)}" if self.step and (self.step != 1 or "int" not in self.form) else ""
        return f"{self.form} {format_value(self.low)} to {format_value(self.high)}{step}"

    @property
    def log(self) -> bool:
        return self.form.startswith("log")

    @property
    def count(self) -> int | None:
        return None if self.step is None else steps_between(self.low, self.high, self.step) + 1

    def nth(self, index: int) -> float:
        assert self.step is not None
        return min(stepped(self.low, self.step, index), self.high)

    @cached_property
    def _span(self) -> tuple[float, float]:
        low, high = self.low, self.high
        if self.step is not None and self.count:
            low, high = low - self.step / 2, self.nth(self.count - 1) + self.step / 2
        return (math.log(max(low, self.low / 2)), math.log(high)) if self.log else (low, high)

    def value(self, position: float) -> float:
        start, end = self._span
        exact = start + position * (end - start)
        return self.nearest(math.exp(exact) if self.log else exact)

    def nearest(self, exact: float) -> float:
        if self.step is not None and self.count:
            return self.nth(min(max(round((exact - self.low) / self.step), 0), self.count - 1))
        return float(min(max(float(f"{exact:.12g}"), self.low), self.high))

    def position(self, value: Any) -> float | None:
        """None when the axis cannot give this value."""
        if not is_number(value) or not self.low <= value <= self.high:
            return None
        if self.step is not None and self.nth(round((value - self.low) / self.step)) != value:
            return None
        start, end = self._span
        return (
            0.5 if start == end else min(max(((math.log(value) if self.log else value) - start) / (end - start), 0), 1)
        )

    def ends(self) -> list[float]:
        return [self.low, self.nth(self.count - 1) if self.count else self.high]


@dataclass(frozen=True)
class Normal:
    """normal and lognormal. The position is the quantile."""

    form: str
    mean: float
    deviation: float
    step: float | None
    origin: Origin
    count = None

    def __str__(self) -> str:
        return f"{self.form}, mean {format_value(self.mean)}, deviation {format_value(self.deviation)}"

    @property
    def log(self) -> bool:
        return self.form == "lognormal"

    def _round(self, exact: float) -> float:
        return float(f"{exact:.12g}") if self.step is None else stepped(0, self.step, round(exact / self.step))

    def value(self, position: float) -> float:
        exact = NormalDist(self.mean, self.deviation).inv_cdf(min(max(position, TAIL), 1 - TAIL))
        return self._round(math.exp(exact) if self.log else exact)

    def position(self, value: Any) -> float | None:
        if not is_number(value) or not math.isfinite(value) or (self.step and self._round(value) != value):
            return None
        if self.log and value <= 0:
            return 0.0 if value == 0 and self.step else None
        return NormalDist(self.mean, self.deviation).cdf(math.log(value) if self.log else value)

    def ends(self) -> list[float]:
        """It has none, so two deviations stand in. A rare draw that is invalid is skipped."""
        return [self.value(0.025), self.value(0.975)]


@dataclass(frozen=True)
class Variants:
    """Named small spaces, as a grid or as a choice."""

    spaces: dict[str, "Space"]
    searched: bool
    weights: Sequence[float] | None
    origin: Origin

    def __str__(self) -> str:
        return ("choice of " if self.searched else "") + _listing(list(self.spaces))


Searched = Choice | Interval | Normal
Axis = Grid | Recommended | Borrowed | Variants | Searched
Space = dict[str, Axis]


def _listing(values: list[Any]) -> str:
    shown = ", ".join(format_value(value, 50) for value in values[:8])
    return shown if len(values) <= 8 else f"{shown}, … ({len(values):,} values)"
