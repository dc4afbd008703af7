"""Defines the values that a source of metrics gives, and how far each kind of value is trusted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.recipes.capture.config import SOURCES
from orchestrator.recipes.capture.taps.events import MetricsEvent

FROM_CODE = "code"  # the source of a function's own reports, and of what it returns

# A value's shape says how it was given. These texts are stored in checkpoints.
PATTERN = "pattern"  # matched by `metrics.patterns`
PLAIN = ""  # printed as `loss=0.3` or in a mapping, or given to a library
LOOSE = "loose"  # printed as `loss 0.3`, or in a table
MEAN = "mean"  # a running mean, printed in brackets
BAR = "bar"  # shown by a progress bar
OTHER_RUN = "run"  # logged to another tracker run than the trial's own
SHAPE_RANKS = {PATTERN: -1, PLAIN: 0, LOOSE: 1, MEAN: 2, BAR: 4, OTHER_RUN: 5}  # the lowest is trusted most
HYDRA_RANK = 3  # in place of a shape's rank. It is low in trust, since a Hydra app gives only one value, at its end
CODE_RANK = -2  # a function's own reports are trusted above all else

PHASES = ("val", "test", "", "train")  # the likeliest to be meant comes first
HELD_OUT = ("val", "test")
PHASE_WORDS = {
    "val": r"val|valid|validat(?:e|ing|ion)|eval|evaluat(?:e|ing|ion)|dev",
    "test": r"test|testing",
    "train": r"train|(?<!before )(?<!after )training",
}
ANY_PHASE = "|".join(f"(?P<{phase}>{words})" for phase, words in PHASE_WORDS.items())
_PHASE_IN_A_NAME = re.compile(rf"(?<![a-z])(?:{ANY_PHASE})(?![a-z])", re.IGNORECASE)
_PHASE_WORD = re.compile(ANY_PHASE, re.IGNORECASE)

EXACT_INTEGER_LIMIT = 2**53  # from here on, a float cannot hold every whole number


def phase_of(word: str) -> str:
    """Return the phase that a word such as `validation` stands for, or "" if it stands for none."""
    match = _PHASE_WORD.fullmatch(word)
    return str(match.lastgroup) if match else ""


def names_a_phase(name: str) -> bool:
    """Tell whether a metric's name holds its phase, as `val_loss` does."""
    return bool(_PHASE_IN_A_NAME.search(name))


class Stream(NamedTuple):
    """The source, shape and phase of a value. Values of one name make one curve only if they are of one stream."""

    source: str
    shape: str = PLAIN
    phase: str = ""

    def __str__(self) -> str:
        if self.source == FROM_CODE:
            return "the function itself"
        if self.shape == BAR:
            return "a progress bar"
        if self.shape == OTHER_RUN:
            return f"other runs in {self.source}"
        return self.source

    @property
    def description(self) -> str:
        """The stream's name, with all that tells it from the other streams of its source."""
        shape = {PATTERN: "metrics.patterns", LOOSE: "prose", MEAN: "an average"}.get(self.shape)
        details = ", ".join(detail for detail in (shape, self.phase) if detail)
        return f"{self} ({details})" if details else str(self)


class Value(NamedTuple):
    """One number that a program gave for a metric."""

    name: str
    number: float
    stream: Stream


@dataclass
class Reading:
    """The values of one printed line, or of one call to a library."""

    values: list[Value]
    step: int | None = None
    position: tuple[float, ...] = ()  # how far the program says that it has come, such as its epoch and its step
    line: str = ""  # empty for a call to a library

    @classmethod
    def from_event(cls, event: MetricsEvent) -> "Reading":
        """Return the reading for a call that a tap has seen."""
        shape = OTHER_RUN if event.get("other_run") else PLAIN
        stream = Stream(source=event["source"], shape=shape, phase=event.get("phase", ""))
        values = [Value(name=name, number=number, stream=stream) for name, number in event["values"].items()]
        step = as_step(event.get("step"))
        return cls(values=values, step=step, position=() if step is None else (step,))


def as_step(number: float | None) -> int | None:
    """Return a number as a step, or None unless it is a whole number from 0 up."""
    if number is not None and 0 <= number < EXACT_INTEGER_LIMIT and number == int(number):
        return int(number)
    return None


class Trust:
    """The order in which streams are trusted.

    If the user has set `metrics.from`, the source counts first and the shape second. Otherwise the shape counts first,
    so that a doubtful shape of printed output gives way to every library.
    """

    def __init__(self, chosen_sources: Sequence[str] | None, preferred: str | None = None) -> None:
        """`chosen_sources` is `metrics.from`. Without it all sources are read, and `preferred` comes first."""
        self.is_set_by_user = chosen_sources is not None
        if chosen_sources is not None:
            self.sources = list(chosen_sources)
        elif preferred:
            self.sources = [preferred, *(source for source in SOURCES if source != preferred)]
        else:
            self.sources = list(SOURCES)

    def rank(self, stream: Stream) -> tuple[int, ...]:
        """Return a key that sorts the most trusted stream first."""
        if stream.source == FROM_CODE:
            return (CODE_RANK,)
        source_rank = self.sources.index(stream.source) if stream.source in self.sources else len(SOURCES)
        shape_rank = HYDRA_RANK if stream.source == "hydra" else SHAPE_RANKS[stream.shape]
        if stream.shape == LOOSE and stream.phase in HELD_OUT:
            # A plain value of the same name is probably that of training, so it must not win by its shape.
            shape_rank = SHAPE_RANKS[PLAIN]
        phase_rank = PHASES.index(stream.phase)
        if self.is_set_by_user:
            return source_rank, shape_rank, phase_rank
        return shape_rank, source_rank, phase_rank
