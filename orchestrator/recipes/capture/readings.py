"""Defines what a source of metrics gives: numbers, each with a name and a label that says how it was given."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.recipes.capture.taps.events import MetricsEvent

OUTPUT = "output"  # the source of printed lines
TRAINING_LOOPS = ("trainer", "lightning")  # these sources know when their loop evaluates, and on what

# A value's shape says how it was written.
PATTERN = "pattern"  # matched by `metrics.patterns`
PLAIN = ""  # printed as `loss=0.3` or in a mapping, or given to a library
LOOSE = "loose"  # printed as `loss 0.3`, or in a table
BRACKETS = "brackets"  # the second number of `0.3 (0.4)`
RUNNING_MEAN = "running-mean"  # the same, on a line for one batch. Only the last of each pass over the data is read
UNNAMED = "unnamed"  # a mean without the objective's name. It counts only if it equals the mean of a series
BAR = "bar"  # shown by a progress bar
OTHER_RUN = "nested"  # logged to another tracker run than the trial's own

# A value's role is what the words before it say that it is.
OVERALL = "overall"  # a mean or a total
BEST = "best"
FINAL = "final"
INITIAL = "initial"  # measured before training
ASIDE = "aside"  # a baseline's score, or a standard deviation

HELD_OUT = ("val", "test")
PHASE_WORDS = {
    "val": r"vali?|valid(?:_\d+)?|validat(?:e|ing|ion)(?:_\d+)?|eval|evaluat(?:e|ing|ion)|dev",
    "test": r"test|testing",
    "train": r"train|(?<!before )(?<!after )training",
}
ANY_PHASE = "|".join(f"(?P<{phase}>{words})" for phase, words in PHASE_WORDS.items())
_PHASE_IN_A_NAME = re.compile(rf"(?<![a-z])(?:{ANY_PHASE})(?![a-z])", re.IGNORECASE)
_PHASE_WORD = re.compile(ANY_PHASE, re.IGNORECASE)

EXACT_INTEGER_LIMIT = 2**53  # from here on, a float cannot hold every whole number
MAX_CACHED_LAYOUTS = 4096

# How far a program says that it has come, such as its epoch and its step.
Position = tuple[float, ...]
# The earliest and the latest time at which a script may have given a value, on its own clock.
Times = tuple[float, float] | None


def phase_of(word: str) -> str:
    """Return the phase that a word such as `validation` stands for, or "" if it stands for none."""
    match = _PHASE_WORD.fullmatch(word)
    return str(match.lastgroup) if match else ""


def phase_in_name(name: str) -> str:
    """Return the phase that a metric's name holds, as `val_loss` does, or "" if it holds none."""
    match = _PHASE_IN_A_NAME.search(name)
    return str(match.lastgroup) if match else ""


class Label(NamedTuple):
    """Says how a value was given. Values of one name belong to one series only if their labels agree."""

    source: str
    shape: str = PLAIN
    phase: str = ""  # "train", "val" or "test", if the program has said so
    role: str = ""
    words: tuple[str, ...] = ()  # those of its line, which tell one kind of line from another
    is_per_batch: bool = False
    rank: int = 0


class Field(NamedTuple):
    """Describes one number of a reading."""

    name: str
    label: Label
    title: str = ""  # the words that lead up to it in a line, from which its series gets a name
    part: str = ""  # the fold or the class that its line names, such as "fold-2"


@dataclass(eq=False, slots=True)
class Layout:
    """What all readings of one kind have in common. It is compared by identity, so that it is quick to look up."""

    fields: tuple[Field, ...]
    has_epoch: bool = False  # the position begins with an epoch


@dataclass(slots=True)
class Reading:
    """The numbers of one printed line, or of one call to a library."""

    layout: Layout
    numbers: list[float]  # one for each field of the layout
    step: int | None = None
    position: Position = ()
    line: str = ""  # empty for a call to a library
    texts: tuple[str, ...] = ()  # the numbers as they were printed, which shows how they were rounded
    run: str = ""  # names the tracker's run, or the fold or the seed that a heading has announced
    heading_epoch: float | None = None  # the epoch that a line of its own has announced

    @classmethod
    def from_event(cls, event: MetricsEvent) -> "Reading":
        """Return the reading for a call that a tap has seen."""
        source = event["source"]
        shape = OTHER_RUN if event.get("other_run") else PLAIN
        label = Label(source=source, shape=shape, phase=event.get("phase", ""))
        step = as_step(event.get("step"))
        fold = event["values"].get("fold")
        return cls(
            layout=layout_of(tuple(event["values"]), label, part="" if fold is None else f"fold-{fold:g}"),
            numbers=list(event["values"].values()),
            step=step,
            position=() if step is None else (step,),
            run=event.get("run", ""),
        )


@functools.lru_cache(MAX_CACHED_LAYOUTS)
def layout_of(names: tuple[str, ...], label: Label, part: str = "") -> Layout:
    """Return the layout for values that all have one label, and are of one part."""
    if part:
        label = label._replace(words=("fold",))
    return Layout(fields=tuple(Field(name=name, label=label, part=part) for name in names))


def lacks_step(label: Label, position: Position) -> bool:
    """Tell whether a position may only be the step 0 that MLflow gives to a call without one."""
    return position == (0,) and label.source == "mlflow"


def as_step(number: float | None) -> int | None:
    """Return a number as a step, or None unless it is a whole number from 0 up."""
    if number is not None and 0 <= number < EXACT_INTEGER_LIMIT and number == int(number):
        return int(number)
    return None
