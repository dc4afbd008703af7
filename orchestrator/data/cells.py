"""Interprets single cells of a table: nulls, text, and lists or mappings that were saved as text."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from orchestrator.data.faults import Invalid

Warn = Callable[[str], None]  # takes a sentence about "this row"

PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
MAX_KEYS_SHOWN = 6
PRINTED_TUPLE_OR_SET = re.compile(r"\(.*,.*\)|\(\)|set\(\)|\{.+\}", re.DOTALL)
QUOTED_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# NumPy prints `array([1, 2], dtype=int8)` inside other values, and no commas between its own items.
NUMPY_SYNTAX = re.compile(
    # An item is a whole string (so that its text is left alone), a number or a bare word, or a closing bracket.
    rf"""(?P<item>{QUOTED_STRING}|[-+.\w]+(?![\w(])|[\]}})])"""
    # If only white space parts the item from the next one, a comma is missing.
    r"""(?P<gap_before_next_item>\s+(?=['"\[{\w-]))?"""
    # The word `array` and the dtype are dropped, which leaves a list in harmless parentheses.
    r"|array(?=\()"
    r"|,\s*dtype=[^)]+"
)


def fold(name: str) -> str:
    """Return a column's name in lower case with single spaces between its words, so that spellings compare equal."""
    spaced = name.replace("_", " ").replace("-", " ").strip("\ufeff")
    return " ".join(spaced.casefold().split())


def is_null(value: object) -> bool:
    """Tell whether a cell is None or NaN."""
    return value is None or value != value


def is_blank(value: object) -> bool:
    """Tell whether a cell is null, white space, or an empty list or mapping, even one that was saved as text."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return is_null(value) or value in ([], {})


def structure(value: Any) -> Any:
    """Parse a list or a mapping that was saved as text, in JSON or as Python prints it. Return other cells as is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    first_and_last = text[:1] + text[-1:]
    if first_and_last not in ("[]", "{}"):
        return value
    try:
        parsed = json.loads(text, strict=False)
    except PARSE_ERRORS:
        try:
            parsed = _parse_python_literal(text)
        except PARSE_ERRORS:
            return value
    return parsed if isinstance(parsed, list | dict) else value


def collection(value: Any) -> Any:
    """Parse a cell as `structure` does, and also turn a tuple or a set that Python printed into a list."""
    if isinstance(value, str) and PRINTED_TUPLE_OR_SET.fullmatch(value.strip()):
        with contextlib.suppress(*PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(value.strip())
            if isinstance(parsed, tuple):
                return list(parsed)
            if isinstance(parsed, set):
                return sorted(parsed)
    return structure(value)


def _parse_python_literal(text: str) -> object:
    """Parse a value that Python or NumPy printed.

    Raise one of PARSE_ERRORS if the text is no such value, or if JSON could not hold the value.
    """
    # Python's parser would warn about the cell as if it were source code, such as for an unknown backslash escape.
    with warnings.catch_warnings(action="ignore"):
        parsed = ast.literal_eval(NUMPY_SYNTAX.sub(_as_python_syntax, text))
    # The round trip through JSON turns tuples into lists and keys into text. It raises TypeError for a set, for bytes,
    # and for the `...` that NumPy prints in place of the middle of a long array.
    return json.loads(json.dumps(parsed))


def _as_python_syntax(match: re.Match[str]) -> str:
    """Return the replacement for a match of NUMPY_SYNTAX: an item gets its missing comma, and the rest is dropped."""
    item = match["item"] or ""
    return f"{item}," if match["gap_before_next_item"] else item


def kind_of(value: object) -> str:
    """Describe a cell for an error message, such as "a list of texts"."""
    if isinstance(value, dict):
        keys = ", ".join(map(str, list(value)[:MAX_KEYS_SHOWN]))
        return f"a mapping with the keys {keys}" if value else "an empty mapping"
    if not isinstance(value, list):
        return "text" if isinstance(value, str) else "a single value"
    if not value:
        return "an empty list"
    first = value[0]
    if isinstance(first, dict):
        return "a list of messages" if "role" in first or "from" in first else "a list of mappings"
    if isinstance(first, str):
        return "a list of texts"
    return "a list of lists" if isinstance(first, list) else "a list of numbers"


def text_of(value: object, name: str, warn: Warn, advice: Callable[[Any], str] = lambda _: "") -> str:
    """Return a cell of the column `name` as text.

    A null becomes the empty string. A number, a boolean or a date is converted with `str`, and `warn` is told of that.

    Raises:
        Invalid: The cell is broken Unicode, a list or a mapping. For a list or a mapping, `advice(value)` is appended
            to the message.
    """
    if isinstance(value, list | dict):
        raise Invalid(f"this row's {name} is {kind_of(value)}, where text is wanted{advice(value)}")
    if is_null(value):
        return ""
    try:
        if isinstance(value, bytes):  # Parquet from older writers does not mark its strings
            return value.decode()
        if isinstance(value, str):
            if not value.isascii():
                value.encode()  # fails on a lone surrogate, which JSON can hold
            return value
    except UnicodeError:
        raise Invalid(f"this row's {name} is not valid Unicode text") from None
    warn(f"this row's {name} is {_kind_of_scalar(value)}, not text. It is read as it is spelled")
    return str(value)


def _kind_of_scalar(value: object) -> str:
    if isinstance(value, bool):
        return "true or false"
    return "a number" if hasattr(value, "real") else "a date or a time"


def display_text(value: object) -> str:
    """Return any cell as text for a table that people read. It is never used for training."""
    if is_null(value):
        return ""
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return text.encode(errors="replace").decode()
