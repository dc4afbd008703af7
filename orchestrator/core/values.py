"""Handles the values of a spec: scalars that remember how they were typed, and trees that dotted keys address."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.core.redaction import hide_passwords

INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
OCTAL_OR_HEX = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(_[0-9]+)*(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
INFINITY_OR_NAN = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
LONGEST_NUMBER = 400  # characters. Anything longer is text
PLAIN_SCALAR_TYPES = frozenset((str, int, float, bool, type(None)))


class TypedInt(int):
    """An integer that remembers its text, so `010` is ten where a number is wanted and stays `010` where text is."""

    text: str


class TypedFloat(float):
    """A float that remembers its text, so `1.10` keeps its last zero where text is wanted."""

    text: str


class TypedBool(str):
    """A boolean that was typed as `True` or `FALSE`. It is text since bool has no subclasses, and pydantic reads it."""


def parse_scalar(text: str) -> Any:
    """Return the value of an unquoted scalar under YAML 1.2's core schema, which here also allows `1_000`."""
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
    elif OCTAL_OR_HEX.fullmatch(text):
        number = TypedInt(text, 0)
    elif FLOAT.fullmatch(text):
        number = TypedFloat(text)
    elif INFINITY_OR_NAN.fullmatch(text):
        number = TypedFloat(text.replace(".", ""))
    else:
        return text
    number.text = text
    return number


def as_text(value: Any) -> Any:
    """Return a scalar as the text that was typed. Any other value is left as it is, for validation to refuse."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | str):
        return getattr(value, "text", None) or str(value)
    return value


def to_plain(value: Any) -> Any:
    """Return the value with only built-in types in it, as JSON and users' code expect."""
    kind = type(value)
    if kind in PLAIN_SCALAR_TYPES:
        return value
    if kind is TypedInt:
        return int(value)
    if kind is TypedFloat:
        return float(value)
    if kind is TypedBool:
        return value.lower() == "true"
    if kind is dict:  # every trial's configuration passes through here, so plain items are spared the call
        return {key: item if type(item) in PLAIN_SCALAR_TYPES else to_plain(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [to_plain(item) for item in value]
    return value


def is_number(value: object) -> bool:
    """Tell whether the value is an integer or a float. A boolean is neither."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _whole_floats_as_integers(value: object) -> object:
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, dict):
        return {key: _whole_floats_as_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole_floats_as_integers(item) for item in value]
    return to_plain(value)


_sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical_json(value: object) -> str:
    """Return JSON that is the same for all equal values: 1e3 is written as 1000, and keys are sorted.

    Trial ids are hashed from this text, so changing it would change them.
    """
    return _sorted_json(_whole_floats_as_integers(value))


def exact_json(value: object) -> str:
    """Return the value as JSON with sorted keys, in which 1.0 stays apart from 1, as it does for users' code."""
    return _sorted_json(to_plain(value))


def digest(value: object, length: int = 12) -> str:
    """Return so many hex digits of a hash that is the same for all equal values."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:length]


def json_safe(value: Any) -> Any:
    """Return the value with None in place of each NaN or infinity, which JSON cannot hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested mappings by dotted key. Lists and empty mappings are leaves."""
    flat = {}
    for key, value in tree.items():
        if type(value) is dict and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn values by dotted key into nested mappings. A value that is itself a mapping is merged into its place."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            if type(branch.get(parent)) is not dict:
                branch[parent] = {}
            branch = branch[parent]
        if type(value) is dict:
            branch[name] = {**branch.get(name, {}), **value}
        else:
            branch[name] = value
    return tree


def parent_keys(key: str) -> Iterator[str]:
    """Yield the sections that hold a dotted key, from the innermost out: `a.b.c` gives `a.b` and `a`."""
    parent = key.rpartition(".")[0]
    while parent:
        yield parent
        parent = parent.rpartition(".")[0]


def is_within(key: str, sections: str | Iterable[str]) -> bool:
    """Tell whether a dotted key is one of these sections, or lies beneath one."""
    if isinstance(sections, str):
        sections = (sections,)
    for section in sections:  # noqa: SIM110 (this runs for every key of every trial, and `any` is slower)
        if key.startswith(section) and (key == section or key[len(section)] == "."):
            return True
    return False


def format_value(value: object, limit: int = 80) -> str:
    """Return a value as short text for a message or a table, cut to `limit` characters."""
    value = to_plain(value)
    if isinstance(value, float):
        text = f"{value:.6g}"
    elif isinstance(value, str):
        text = value
    else:
        text = json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > limit:
        text = hide_passwords(text)  # which could not be recognized in half of an address
    return text if len(text) <= limit else text[: limit - 1] + "…"


def format_param(key: str, value: object, limit: int = 80) -> str:
    """Return the value of a searched key as short text.

    Under `params` a whole float keeps its `.0`, since the user's code gets those values and can tell 1.0 from 1.
    """
    text = format_value(value, limit)
    looks_like_an_integer = isinstance(value, float) and value.is_integer() and INTEGER.fullmatch(text)
    return f"{text}.0" if looks_like_an_integer and is_within(key, "params") else text
