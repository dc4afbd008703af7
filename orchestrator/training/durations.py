"""Lengths of training, in steps, epochs, tokens or as a share of the run."""

import functools
import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator

from orchestrator.core.config import AMOUNT, parse_seconds
from orchestrator.core.values import is_number

PATTERN = re.compile(r"(\d[\d_,]*\.?\d*(?:e[-+]?\d{1,2})?|\.\d+)\s*([kmbt]?)\s*(step|epoch|token|%)s?", re.IGNORECASE)
SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
EXAMPLES = "500 steps, 2 epochs or 10M tokens"


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> tuple[Fraction, str]:
    """The amount and its unit: step, epoch, token or %."""
    match = PATTERN.fullmatch(text.strip()) if len(text) < 40 else None
    if not match or re.search(r",(?!\d{3}\b)", text):
        raise ValueError(f"must be a duration such as {EXAMPLES}")
    amount = Fraction(re.sub("[_,]", "", match[1])) * SUFFIXES[match[2].lower()]
    if match[3].lower() == "step" and amount.denominator != 1:
        raise ValueError("must be a whole number of steps. For a share or epochs, write the unit, as in 10%")
    return amount, match[3].lower()


def _duration(value: Any) -> str:
    """One spelling for each duration, so that equal ones give one trial id."""
    amount, unit = parse(
        f"{value!r} steps" if is_number(value) else f"{value} steps" if str(value).isdecimal() else str(value)
    )
    if unit == "%" and amount > 100:
        raise ValueError("must be a share of at most 100%")
    number = str(amount.numerator) if amount.denominator == 1 else repr(float(amount))
    return "0 steps" if amount == 0 else f"{number}%" if unit == "%" else f"{number} {unit}{'s' * (amount != 1)}"


def _length(value: Any) -> str:
    if (text := _duration(value)).endswith("%"):
        raise ValueError(f"cannot be a share of itself. Write {EXAMPLES}")
    return text


def _interval(value: Any) -> str:
    if value != "never" and (value := _duration(value)) == "0 steps":
        raise ValueError("must be above zero, or `never`")
    return str(value)


def _interval_or_time(value: Any) -> str:
    if isinstance(value, str) and not PATTERN.fullmatch(value.strip()) and value != "never":
        try:
            parse_seconds(value)
        except ValueError:
            raise ValueError(f"must be a time such as 10m, a duration such as {EXAMPLES}, or `never`") from None
        return value
    return _interval(value)


Duration = Annotated[str, BeforeValidator(_duration), AMOUNT]
Length = Annotated[str, BeforeValidator(_length), AMOUNT]
Interval = Annotated[str, BeforeValidator(_interval), AMOUNT]
IntervalOrTime = Annotated[str, BeforeValidator(_interval_or_time), AMOUNT]


def is_wall_time(text: str) -> bool:
    return text != "never" and not PATTERN.fullmatch(text)


@dataclass(frozen=True)
class RunLength:
    """Turns durations into step counts, rounded up."""

    steps_per_epoch: int
    tokens_per_step: float
    length: str

    @property
    def total(self) -> int:
        return self.steps(self.length)

    def steps(self, duration: str) -> int:
        amount, unit = parse(duration)
        if unit == "%":
            return math.ceil(amount * self.total / 100)
        if unit == "token":
            return math.ceil(amount / Fraction(self.tokens_per_step))
        return math.ceil(amount * (self.steps_per_epoch if unit == "epoch" else 1))

    def every(self, interval: str) -> int | None:
        return None if interval == "never" else max(self.steps(interval), 1)
