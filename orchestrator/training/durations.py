"""Parses lengths of training, which are given in steps, epochs or tokens, or as a percentage of the run."""

import functools
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

from orchestrator.core.config import AMOUNT, parse_seconds
from orchestrator.core.values import is_number

ZERO = "0 steps"  # the canonical spelling of every duration of zero
SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}

_DURATION = re.compile(
    r"(?P<number>\d[\d_,]*\.?\d*(?:e[-+]?\d{1,2})?|\.\d+)\s*(?P<suffix>[kmbt]?)\s*(?P<unit>step|epoch|token|%)s?",
    re.IGNORECASE,
)
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)")  # a comma that does not separate thousands
_MAX_CHARACTERS = 39
_EXAMPLES = "500 steps, 2 epochs or 10M tokens"


class ParsedDuration(NamedTuple):
    """A duration as a number and a unit."""

    amount: Fraction
    unit: str  # "step", "epoch", "token" or "%"


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> ParsedDuration:
    """Return the amount and the unit of a duration such as `1.5k steps`, or raise ValueError."""
    match = _DURATION.fullmatch(text.strip()) if len(text) <= _MAX_CHARACTERS else None
    if not match or _DECIMAL_COMMA.search(text):
        raise ValueError(f"must be a duration such as {_EXAMPLES}")
    number = Fraction(re.sub("[_,]", "", match["number"]))
    amount = number * SUFFIXES[match["suffix"].lower()]
    unit = match["unit"].lower()
    if unit == "step" and amount.denominator != 1:
        raise ValueError("must be a whole number of steps. For a share or epochs, write the unit, as in 10%")
    return ParsedDuration(amount=amount, unit=unit)


def canonical_duration(value: object) -> str:
    """Return the one spelling that all equal durations share, so that they give the same trial id.

    A number without a unit counts steps.
    """
    if is_number(value):
        text = f"{value!r} steps"
    elif str(value).isdecimal():
        text = f"{value} steps"
    else:
        text = str(value)
    amount, unit = parse(text)
    if unit == "%" and amount > 100:
        raise ValueError("must be a share of at most 100%")
    if amount == 0:
        return ZERO
    number = str(amount.numerator) if amount.denominator == 1 else repr(float(amount))
    if unit == "%":
        return f"{number}%"
    return f"{number} {unit}" if amount == 1 else f"{number} {unit}s"


def _canonical_length(value: object) -> str:
    """Return the canonical spelling of a whole run's length, which cannot be a percentage."""
    duration = canonical_duration(value)
    if duration.endswith("%"):
        raise ValueError(f"cannot be a share of itself. Write {_EXAMPLES}")
    return duration


def _canonical_interval(value: object) -> str:
    """Return the canonical spelling of an interval, which is a duration above zero or `never`."""
    if value == "never":
        return "never"
    duration = canonical_duration(value)
    if duration == ZERO:
        raise ValueError("must be above zero, or `never`")
    return duration


def _canonical_interval_or_time(value: object) -> str:
    """Return a wall-clock time such as `10m` as it is written, and any other interval in its canonical spelling."""
    if not isinstance(value, str) or value == "never" or _DURATION.fullmatch(value.strip()):
        return _canonical_interval(value)
    try:
        parse_seconds(value)
    except ValueError:
        raise ValueError(f"must be a time such as 10m, a duration such as {_EXAMPLES}, or `never`") from None
    return value


Duration = Annotated[str, BeforeValidator(canonical_duration), AMOUNT]
Length = Annotated[str, BeforeValidator(_canonical_length), AMOUNT]
Interval = Annotated[str, BeforeValidator(_canonical_interval), AMOUNT]
IntervalOrTime = Annotated[str, BeforeValidator(_canonical_interval_or_time), AMOUNT]


def is_wall_time(interval: str) -> bool:
    """Tell whether a validated IntervalOrTime is a wall-clock time, such as `10m`."""
    return interval != "never" and not _DURATION.fullmatch(interval)


def is_due(step: int, every: int | None) -> bool:
    """Tell whether something that happens every so many steps happens at this step. None stands for never."""
    return bool(every and step % every == 0)


@dataclass(frozen=True)
class RunLength:
    """Converts durations into numbers of steps, for a run whose data and length are known."""

    steps_per_epoch: int
    tokens_per_step: float
    length: str  # the value of `train.duration`

    @property
    def total(self) -> int:
        """The number of steps in the whole run."""
        return self.steps(self.length)

    def steps(self, duration: str) -> int:
        """Return the number of steps in a duration, rounded up."""
        amount, unit = parse(duration)
        if unit == "%":
            return math.ceil(amount * self.total / 100)
        if unit == "token":
            return math.ceil(amount / Fraction(self.tokens_per_step))
        if unit == "epoch":
            return math.ceil(amount * self.steps_per_epoch)
        return math.ceil(amount)

    def every(self, interval: str) -> int | None:
        """Return the number of steps in an interval, which is at least 1, or None for `never`."""
        return None if interval == "never" else max(self.steps(interval), 1)
