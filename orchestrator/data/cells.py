"""What one cell holds."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from orchestrator.data.faults import Invalid

Warn = Callable[[str], None]  # takes a sentence about "this row"
UNPARSED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# NumPy prints `array([1, 2], dtype=int8)` inside other values, and no commas between its own items.
NUMPY = re.compile(rf"""({QUOTED}|[-+.\w]+(?![\w(])|[\]}})])(\s+(?=['"\[{{\w-]))?|array(?=\()|,\s*dtype=[^)]+""")


def fold(name: str) -> str:
    """A column's name, whatever its letter case and word gaps."""
    return " ".join(name.replace("_", " ").replace("-", " ").strip("\ufeff").casefold().split())


def is_null(value: Any) -> bool:
    return value is None or value != value


def is_blank(value: Any) -> bool:
    return is_null(value) or (value.strip() in ("", "[]", "{}") if isinstance(value, str) else value in ([], {}))


def structure(value: Any) -> Any:
    """A list or a mapping that was saved as text, in JSON or as Python prints it. Anything else stays as it is."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    for parse in (lambda: json.loads(text, strict=False), lambda: _literal(text)):
        try:
            return found if isinstance(found := parse(), list | dict) else value
        except UNPARSED:
            continue
    return value


def collection(value: Any) -> Any:
    """The same, and a tuple or a set that Python printed is a list too."""
    if isinstance(value, str) and re.fullmatch(r"\(.*,.*\)|\(\)|set\(\)|\{.+\}", text := value.strip(), re.DOTALL):
        with contextlib.suppress(*UNPARSED), warnings.catch_warnings(action="ignore"):
            if isinstance(found := ast.literal_eval(text), tuple | set):
                return list(found) if isinstance(found, tuple) else sorted(found)
    return structure(value)


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        found = ast.literal_eval(NUMPY.sub(lambda x: (x[1] or "") + "," * bool(x[2]), text))
    return json.loads(json.dumps(found))  # which refuses sets, and the dots of an array that NumPy has shortened


def kind_of(value: Any) -> str:
    """For an error: what a list or a mapping seems to be."""
    if isinstance(value, dict):
        return f"a mapping with the keys {', '.join(map(str, list(value)[:6]))}" if value else "an empty mapping"
    if not isinstance(value, list):
        return "text" if isinstance(value, str) else "a single value"
    if not value:
        return "an empty list"
    if isinstance(value[0], dict):
        return "a list of messages" if {"role", "from"} & value[0].keys() else "a list of mappings"
    return f"a list of {'texts' if isinstance(value[0], str) else 'lists' if isinstance(value[0], list) else 'numbers'}"


def text_of(value: Any, name: str, warn: Warn, advice: Callable[[Any], str] = lambda _: "") -> str:
    """Where text is wanted. A null is empty, and a number or a date is its usual spelling. Raises Invalid."""
    if isinstance(value, list | dict):
        raise Invalid(f"this row's {name} is {kind_of(value)}, where text is wanted{advice(value)}")
    if is_null(value):
        return ""
    try:
        if isinstance(value, bytes):  # Parquet from older writers does not mark its strings
            return value.decode()
        if isinstance(value, str):
            return value if value.isascii() else value.encode().decode()
    except UnicodeError:
        raise Invalid(f"this row's {name} is not valid Unicode text") from None
    kind = "true or false" if isinstance(value, bool) else "a number" if hasattr(value, "real") else "a date or a time"
    warn(f"this row's {name} is {kind}, not text. It is read as it is spelled")
    return str(value)


def shown(value: Any) -> str:
    """For a table that people read, never for training."""
    if is_null(value):
        return ""
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return text.encode(errors="replace").decode()
