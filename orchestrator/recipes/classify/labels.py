"""Parses one row's label: a class, several classes, or a number. Nothing here imports torch."""

import math
import re
from collections.abc import Sequence

from orchestrator.data.cells import collection, is_null, kind_of, structure
from orchestrator.data.faults import Invalid
from orchestrator.recipes.classify.config import Data

Label = str | tuple[str, ...]  # one class, which is empty for none, or the items of a list

SEPARATORS = re.compile(r"[,;|]")
# A comma is the decimal mark, except before exactly three digits, where it could as well part thousands.
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+|\d+,(\d{1,2}|\d{4,}))(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
WHOLE_NUMBER_WITH_POINT = re.compile(r"(-?\d+)\.0+")
PROBABILITY = re.compile(r"0?\.\d+")
MAX_TARGET = 1e38  # about the largest float32


def label_text(value: object) -> str:
    """Return a cell as a class's name, in a form in which 1, 1.0 and " 1" are equal, and so are true and TRUE."""
    if is_null(value):
        return ""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    whole_number = WHOLE_NUMBER_WITH_POINT.fullmatch(text)
    return whole_number[1] if whole_number else text


def normalized(name: str) -> str:
    """Return a class's name without what a slip of the hand changes: its letter case and its white space."""
    return "".join(name.casefold().split())


def class_names(label: Label) -> tuple[str, ...]:
    """Return the classes that a label names."""
    if isinstance(label, tuple):
        return label
    return (label,) if label else ()


def parse_number(text: str) -> float | None:
    """Return the finite number that a text spells, with a point or a comma as its decimal mark, or else None."""
    if not NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def parse_target(cell: object, column: str) -> float:
    """Return a row's target for regression. Raises Invalid."""
    if isinstance(cell, list | dict):
        raise Invalid(f"this row's {column} is {kind_of(cell)}, but regression takes one number")
    text = label_text(cell)
    if not text:
        raise Invalid(f"this row has no {column}")
    value = parse_number(text)
    if value is None or abs(value) > MAX_TARGET:
        raise Invalid(f"this row's {column} is not a number")
    return value


def parse_label(cell: object, declared: Sequence[str], data: Data) -> Label:
    """Return a row's class or classes. `declared` holds the names that the row's file gives to class indices.

    Raises:
        Invalid: The cell is no label, or not one that suits `data.task`.
    """
    column = data.label
    value = _expand_list_in_text(cell, data)
    is_nested_list = isinstance(value, list) and any(isinstance(item, list | dict) for item in value)
    if isinstance(value, dict) or is_nested_list:
        raise Invalid(f"this row's {column} is {kind_of(value)}, where a class or a list of classes is wanted")
    if not isinstance(value, list):
        name = _class_name(value, declared)
        if not name and data.task != "multi_label":
            raise Invalid(f"this row has no {column}")
        return name

    listed_classes = data.labels or ()
    if any(_is_fraction(item) and label_text(item) not in listed_classes for item in value):
        raise Invalid(f"this row's {column} seems to hold a score for each class. Give the classes that apply")
    names = [_class_name(item, declared) for item in value]
    classes = tuple(name for name in names if name)
    if data.task != "single_label":
        return classes
    if len(classes) != 1:
        raise Invalid(f"this row's {column} is a list, but data.task is single_label")
    return classes[0]


def _expand_list_in_text(cell: object, data: Data) -> object:
    """Return the list that a text such as `['a', 'b']` stands for, or under `multi_label` also one such as `a, b`.

    A text stays as it is under `single_label`, or if `data.labels` lists it as a class.
    """
    listed_classes = data.labels or ()
    if data.task != "single_label" and cell not in listed_classes:
        parsed = collection(cell)
        if isinstance(parsed, list):
            return parsed
    if data.task == "multi_label" and isinstance(cell, str) and cell.strip() not in listed_classes:
        parsed = structure(cell)
        return parsed if isinstance(parsed, dict) else SEPARATORS.split(cell)
    return cell


def _is_fraction(item: object) -> bool:
    """Tell whether a list's item looks like a score. Text counts only below 1, since 2.1 may be a class's code."""
    if isinstance(item, float):
        return not item.is_integer()
    return PROBABILITY.fullmatch(label_text(item)) is not None


def _class_name(cell: object, declared: Sequence[str]) -> str:
    """Return the name that the file declares for an index, or else the cell's own text."""
    if type(cell) is int and 0 <= cell < len(declared):  # a bool is no index
        return label_text(declared[cell])
    return label_text(cell)
