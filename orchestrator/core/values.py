"""Scalars that remember how they were typed, and trees addressed by dotted keys."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
BASED = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
SPECIAL = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
LONGEST_NUMBER = 400
ALREADY_PLAIN = frozenset((str, int, float, bool, type(None)))


class TypedInt(int):
    """`010` is ten where a number is wanted, and stays `010` where text is."""

    text: str


class TypedFloat(float):
    text: str


class TypedBool(str):
    """`True` or `FALSE`. bool has no subclasses, and pydantic reads this text as one."""


def scalar(text: str) -> Any:
    """The value of an unquoted scalar under YAML 1.2's core schema, plus `1_000`."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text in ("true", "false"):
        return text == "true"
    if text in ("True", "TRUE", "False", "FALSE"):
        return TypedBool(text)
    if len(text) > LONGEST_NUMBER:
        return text
    number: TypedInt | TypedFloat
    if INTEGER.fullmatch(text):
        number = TypedInt(text)
    elif BASED.fullmatch(text):
        number = TypedInt(text, 0)
    elif FLOAT.fullmatch(text):
        number = TypedFloat(text)
    elif SPECIAL.fullmatch(text):
        number = TypedFloat(text.replace(".", ""))
    else:
        return text
    number.text = text
    return number


def as_text(value: Any) -> Any:
    """A scalar as it was typed. Anything else is left for validation to refuse."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | str):
        return getattr(value, "text", None) or str(value)
    return value


def plain(value: Any) -> Any:
    """Only built-in types, as JSON and users' code expect."""
    kind = type(value)
    if kind in ALREADY_PLAIN:
        return value
    if kind is TypedInt:
        return int(value)
    if kind is TypedFloat:
        return float(value)
    if kind is TypedBool:
        return value.lower() == "true"
    if kind is dict:
        return {key: item if type(item) in ALREADY_PLAIN else plain(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [plain(item) for item in value]
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _whole(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole(item) for item in value]
    return plain(value)


_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical(value: Any) -> str:
    """One spelling for equal values: 1e3 is 1000, and the order of keys is lost. Trial ids rest on it."""
    return _encode(_whole(value))


def spelled(value: Any) -> str:
    """The same, but 1.0 stays apart from 1, as it does for users' code."""
    return _encode(plain(value))


def digest(value: Any, length: int = 12) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()[:length]


def strict(value: Any) -> Any:
    """For JSON, which has no NaN or infinity: they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Lists and empty mappings are leaves."""
    flat = {}
    for key, value in tree.items():
        if type(value) is dict and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        branch = tree
        for parent in parents:
            if type(branch.get(parent)) is not dict:
                branch[parent] = {}
            branch = branch[parent]
        if type(value) is dict:
            branch[last] = {**branch.get(last, {}), **value}
        else:
            branch[last] = value
    return tree


def parents(key: str) -> Iterator[str]:
    while key := key.rpartition(".")[0]:
        yield key


def within(key: str, sections: str | Iterable[str]) -> bool:
    """Whether the key is one of these, or lies beneath one."""
    for name in (sections,) if isinstance(sections, str) else sections:
        if key.startswith(name) and key[len(name) : len(name) + 1] in ("", "."):
            return True
    return False


def show(value: Any, limit: int = 80) -> str:
    """A value for a message or a table."""
    value = plain(value)
    if isinstance(value, float):
        text = f"{value:.6g}"
    else:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def show_param(key: str, value: Any, limit: int = 80) -> str:
    """Under `params` a whole float keeps its point."""
    text = show(value, limit)
    whole = isinstance(value, float) and value.is_integer() and INTEGER.fullmatch(text)
    return f"{text}.0" if whole and within(key, "params") else text


def keeps_null(key: str) -> bool:
    """Whether null is a value of this key. Elsewhere it brings the default back."""
    return key.startswith(("params.", "evaluation.judge.request."))
