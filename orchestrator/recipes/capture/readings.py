"""What a source gives, and how far each kind of it is trusted."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.recipes.capture.config import SOURCES

OWN = "code"  # a function's own reports, and what it returns
# How a value was given. Plain output, and all that a library is given, has no shape.
PATTERN, PLAIN, LOOSE, MEAN, BAR, OTHER_RUN = "pattern", "", "loose", "mean", "bar", "run"
DOUBT = {PATTERN: -1, PLAIN: 0, LOOSE: 1, MEAN: 2, BAR: 4, OTHER_RUN: 5}
HYDRA_DOUBT = 3  # it has one value, at the end
PHASES = ("val", "test", "", "train")  # the likeliest to be meant comes first
HELD_OUT = PHASES[:2]
PHASE_WORDS = {
    "val": r"val|valid|validat(?:e|ing|ion)|eval|evaluat(?:e|ing|ion)|dev",
    "test": r"test|testing",
    "train": r"train|(?<!before )(?<!after )training",
}
ANY_PHASE = "|".join(f"(?P<{phase}>{words})" for phase, words in PHASE_WORDS.items())
_IN_A_NAME = re.compile(rf"(?<![a-z])(?:{ANY_PHASE})(?![a-z])", re.IGNORECASE)
_WHOLE = re.compile(ANY_PHASE, re.IGNORECASE)
STEPS = ("step", "global_step")
COUNTERS = ("epoch", *STEPS, "iter", "iteration")


def phase_of(word: str) -> str:
    return str(found.lastgroup) if (found := _WHOLE.fullmatch(word)) else ""


def names_a_phase(name: str) -> bool:
    return bool(_IN_A_NAME.search(name))


class Stream(NamedTuple):
    """Values of one name belong to one curve only if they are of one stream."""

    source: str
    shape: str = PLAIN
    phase: str = ""

    def __str__(self) -> str:
        place = {BAR: "a progress bar", OTHER_RUN: f"other runs in {self.source}"}.get(self.shape, self.source)
        return "the function itself" if self.source == OWN else place

    @property
    def description(self) -> str:
        """With all that tells it from other streams of its source."""
        shape = {PATTERN: "metrics.patterns", LOOSE: "prose", MEAN: "an average"}.get(self.shape)
        details = ", ".join(filter(None, [shape, self.phase]))
        return f"{self} ({details})" if details else str(self)


class Value(NamedTuple):
    name: str
    number: float
    stream: Stream


@dataclass
class Reading:
    """One line, or one call to a library."""

    values: list[Value]
    step: int | None = None
    position: tuple[float, ...] = ()  # how far the program says that it has come, such as its epoch and its step
    line: str = ""

    @classmethod
    def of_event(cls, event: dict[str, Any]) -> "Reading":
        stream = Stream(event["source"], OTHER_RUN if event.get("other_run") else PLAIN, event.get("phase", ""))
        step = whole(event.get("step"))
        values = [Value(name, number, stream) for name, number in event["values"].items()]
        return cls(values, step, () if step is None else (step,))


def whole(step: float | None) -> int | None:
    return int(step) if step is not None and 0 <= step < 2**53 and step == int(step) else None


class Trust:
    """`asked` is `metrics.from`. Without it, a doubtful shape of output gives way to every library."""

    def __init__(self, asked: Sequence[str] | None, first: str | None = None) -> None:
        self.asked = asked is not None
        self.sources = list(dict.fromkeys(filter(None, [first, *SOURCES])) if asked is None else asked)

    def __call__(self, stream: Stream) -> tuple[int, ...]:
        """The lowest is trusted most."""
        if stream.source == OWN:
            return (-2,)
        place = self.sources.index(stream.source) if stream.source in self.sources else len(SOURCES)
        doubt = HYDRA_DOUBT if stream.source == "hydra" else DOUBT[stream.shape]
        if stream.shape == LOOSE and stream.phase in HELD_OUT:  # the others' namesake is likely that of training
            doubt = DOUBT[PLAIN]
        return (*((place, doubt) if self.asked else (doubt, place)), PHASES.index(stream.phase))
