"""What a column of labels means: one class, several, or a number. Nothing here imports torch."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.cells import collection, is_null, kind_of, structure
from orchestrator.data.faults import Invalid, Place
from orchestrator.recipes.classify.config import Data

Label = str | tuple[str, ...]  # as a row has it
UNLABELLED = {"-1", "-100", "-", "?", "unlabelled", "unlabeled", "unknown", "none", "null", "nan", "na", "n/a", "#n/a"}
FLAGS = {"0", "1", "true", "false"}
SEPARATORS = re.compile(r"[,;|]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+|\d+,(\d{1,2}|\d{4,}))(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
SHOWN = 30


def label_text(value: Any) -> str:
    """1, 1.0 and " 1" are one class, and so are true and TRUE."""
    text = (
        "" if is_null(value) else (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    )
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def number(text: str) -> float | None:
    """A comma is the decimal mark, except where it could as well part thousands."""
    return value if NUMBER.fullmatch(text) and math.isfinite(value := float(text.replace(",", "."))) else None


def score(cell: Any, name: str) -> float:
    """For regression. Raises Invalid."""
    if isinstance(cell, list | dict):
        raise Invalid(f"this row's {name} is {kind_of(cell)}, but regression takes one number")
    if not (text := label_text(cell)):
        raise Invalid(f"this row has no {name}")
    if (value := number(text)) is None or abs(value) > 1e38:
        raise Invalid(f"this row's {name} is not a number")
    return value


def read(cell: Any, declared: Sequence[str], data: Data) -> Label:
    """`declared` names the file's indices. Raises Invalid."""
    name, given = data.label, data.labels or ()
    if data.task != "single_label" and cell not in given and isinstance(listed := collection(cell), list):
        cell = listed
    elif data.task == "multi_label" and isinstance(cell, str) and cell.strip() not in given:
        cell = structure(cell) if isinstance(structure(cell), dict) else SEPARATORS.split(cell)
    if isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(x, list | dict) for x in cell)):
        raise Invalid(f"this row's {name} is {kind_of(cell)}, where a class or a list of classes is wanted")
    if not isinstance(cell, list):
        if text := _class_of(cell, declared):
            return text
        if data.task != "multi_label":
            raise Invalid(f"this row has no {name}")
        return ""
    if any(_is_fraction(x) and label_text(x) not in given for x in cell):
        raise Invalid(f"this row's {name} seems to hold a score for each class. Give the classes that apply")
    classes = tuple(text for item in cell if (text := _class_of(item, declared)))
    if data.task == "single_label" and len(classes) != 1:
        raise Invalid(f"this row's {name} is a list, but data.task is single_label")
    return classes[0] if data.task == "single_label" else classes


def _is_fraction(item: Any) -> bool:
    """Text such as 2.1 may well be a class's code."""
    return not item.is_integer() if isinstance(item, float) else bool(re.fullmatch(r"0?\.\d+", label_text(item)))


def _class_of(cell: Any, declared: Sequence[str]) -> str:
    return label_text(declared[cell] if type(cell) is int and 0 <= cell < len(declared) else cell)


@dataclass
class Column:
    """The distinct labels of one split, so that a row needs only a number."""

    codes: dict[Label, int] = field(default_factory=dict)
    counts: Counter[Label] = field(default_factory=Counter)
    firsts: dict[Label, Place] = field(default_factory=dict)

    def add(self, label: Label, place: Place) -> int:
        self.counts[label] += 1
        self.firsts.setdefault(label, place)
        return self.codes.setdefault(label, len(self.codes))

    @property
    def has_lists(self) -> bool:
        return any(isinstance(label, tuple) for label in self.codes)


@dataclass
class Classes:
    names: list[str]
    several: bool  # for each row
    is_declared: bool
    as_flags: bool  # whether a list holds a 0 or a 1 for each class

    def __post_init__(self) -> None:
        self._places = {name: at for at, name in enumerate(self.names)}

    @classmethod
    def of(cls, column: Column, declared: Sequence[str], data: Data, several: bool) -> "Classes":
        """From the training data."""
        given = [label_text(name) for name in data.labels or declared]
        # Most rows decide, so that an odd one is a bad row. As indices, most rows would have both of two classes.
        sizes = Counter[int]()
        for label, count in column.counts.items():
            sizes[len(label) if isinstance(label, tuple) and set(label) <= FLAGS else 0] += count
        repeats = any(isinstance(x, tuple) and set(x) <= FLAGS and len(set(x)) < len(x) for x in column.codes)
        size = max(sizes.keys() - {0, 1}, key=lambda x: sizes[x], default=0)
        if size and (sizes[size] > sizes.total() * (0.5 if repeats else 0.9)):
            return cls(given or [str(at) for at in range(size)], True, bool(given), True)
        names = sorted({name for label in column.codes for name in _each(label)})
        with contextlib.suppress(ValueError):
            names = sorted(names, key=float)
        return cls(given or names, several, bool(given), False)

    def indices(self, label: Label) -> list[int] | None:
        """None for a row that is marked as unlabelled. Raises Invalid."""
        if self.as_flags:
            if not isinstance(label, tuple) or len(label) != len(self.names) or set(label) - FLAGS:
                raise Invalid(f"this row's label is not a list of {len(self.names)} zeros and ones, one for each class")
            return [at for at, flag in enumerate(label) if flag in ("1", "true")]
        unknown = [name for name in _each(label) if name not in self._places]
        if unknown and self.is_declared and all(name.lower() in UNLABELLED for name in _each(label)):
            return None
        if unknown:
            advice = ". If it means unlabelled, list the classes in data.labels" * (unknown[0].lower() in UNLABELLED)
            known = ", ".join(self.names[:SHOWN])
            raise Invalid(f"this row has the label {unknown[0][:80]!r}, which is none of {known}{advice}")
        return sorted({self._places[name] for name in _each(label)})

    def doubts(self, column: Column, data: Data) -> Iterator[str]:
        """About classes that were taken from the data, and that may not be meant as such."""
        if self.is_declared or self.as_flags:
            return
        counts, firsts = Counter[str](), dict[str, Place]()
        for label, count in column.counts.items():
            for name in set(_each(label)):
                counts[name] += count
                firsts.setdefault(name, column.firsts[label])
        for name in (name for name in self.names if name.lower() in UNLABELLED):
            yield (
                f"{firsts[name]}: the label {name!r}, in {counts[name]:,} rows, is learned as a class. If it means "
                "unlabelled, list the real classes in data.labels, and those rows are left out."
            )
        spellings: dict[str, list[str]] = {}
        for name in sorted(self.names, key=lambda x: -counts[x]):
            spellings.setdefault("".join(name.casefold().split()), []).append(name)
        for usual, rare, *_ in [names for names in spellings.values() if len(names) > 1][:3]:
            yield (
                f"{firsts[rare]}: the labels {usual!r} and {rare!r} differ only in case or spaces, and are learned as "
                "two classes. Spell them alike, or list both in data.labels."
            )
        if data.task is None and not self.several:
            yield from (
                f"{firsts[self.names[0]].file}: {x}" for x in self._other_task(sum(counts.values()), data.label)
            )

    def _other_task(self, rows: int, name: str) -> Iterator[str]:
        values = [number(x) for x in self.names if x.lower() not in UNLABELLED]
        numbers = [value for value in values if value is not None]
        joined = [x for x in self.names if SEPARATORS.search(x)]
        joined = [x for x in joined if all(part.strip() in self._places for part in SEPARATORS.split(x))]
        said = f"is learned as {len(self.names):,} classes. If so, set data.task to"
        if mapping := next((x for x in self.names if x[:1] == "{" and isinstance(structure(x), dict)), None):
            yield f"the column {name} looks like mappings, such as {mapping[:80]}, but each is learned as a class."
        elif joined:
            yield f"the column {name} looks like lists, such as {joined[0]!r}, but {said} multi_label."
        elif numbers and len(numbers) == len(values):
            is_sparse = len(numbers) > 10 and (max(numbers) - min(numbers) > len(numbers) or len(numbers) > rows / 5)
            if is_sparse or not all(value.is_integer() for value in numbers):
                yield f"the column {name} looks like scores, but {said} regression."


def _each(label: Label) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (label,) * bool(label)
