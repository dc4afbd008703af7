"""Reads and writes JSON, in such a way that a YAML reader finds the same values in it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.recipes.script.config_files.formats import BrokenFile, Change, Format, apply, float_text

INDENT = "  "


@dataclass(frozen=True)
class _Number:
    """A number of the user's file, which is written back as it was spelled."""

    text: str


def to_json(value: object, margin: str | None = None) -> str:
    """Return a value as JSON, on one line unless `margin` gives the indentation of the line on which it begins."""
    if isinstance(value, _Number):
        return value.text
    if isinstance(value, float) and math.isfinite(value):
        return float_text(value)
    if not isinstance(value, dict | list) or not value:
        return json.dumps(value)
    inner_margin = None if margin is None else margin + INDENT
    if isinstance(value, dict):
        opening, closing = "{", "}"
        items = [f"{json.dumps(name)}: {to_json(item, inner_margin)}" for name, item in value.items()]
    else:
        opening, closing = "[", "]"
        items = [to_json(item, inner_margin) for item in value]
    if margin is None:
        return opening + ", ".join(items) + closing
    lines = ",\n".join(f"{inner_margin}{item}" for item in items)
    return f"{opening}\n{lines}\n{margin}{closing}"


def _read(text: str) -> Any:
    try:
        return json.loads(text, parse_float=_Number, parse_int=_Number)
    except json.JSONDecodeError as error:
        raise BrokenFile(error.msg, error.lineno) from None


def _rewrite(text: str, changes: Sequence[Change]) -> str:
    document = _read(text)
    apply(changes, document)
    return to_json(document, margin="") + "\n"


JSON = Format(name="JSON", read=_read, rewrite=_rewrite)
