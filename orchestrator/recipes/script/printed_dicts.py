"""Reads the numbers in a printed JSON object or Python dict. Nothing is evaluated."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
MAX_DEPTH = 10


def parse_dict(text: str) -> dict[Any, Any] | None:
    """Return the dict that a text spells in JSON or in Python, or None if it spells none."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = _parse_python(text)
    return value if isinstance(value, dict) else None


def _parse_python(text: str) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _literal(node: ast.AST) -> object:
    """Return the value of an expression without evaluating it, or None for a kind that cannot hold a metric.

    A call gives its first argument. A name or a signed number is returned as text, which `_is_number` accepts if it
    spells a number.
    """
    match node:
        case ast.Dict(keys, values):
            items = zip(keys, values, strict=True)
            return {key.value: _literal(value) for key, value in items if isinstance(key, ast.Constant)}
        case ast.Constant(value):
            return value
        case ast.Call(_, [first_argument, *_]):  # tensor(0.3), np.float64(0.3)
            return _literal(first_argument)
        case ast.Name() | ast.UnaryOp():  # nan, -inf, -0.3
            return ast.unparse(node)
    return None


def numbers_in(
    mapping: dict[Any, Any], objectives: tuple[str, ...], outer_keys: tuple[str, ...] = ()
) -> Iterator[tuple[str, float]]:
    """Yield the name and the value of each number in a nested dict.

    Nested keys are joined by slashes, or by dots if that gives the name of an objective.
    """
    for key, value in mapping.items():
        keys = (*outer_keys, str(key))
        if isinstance(value, dict) and len(outer_keys) < MAX_DEPTH:
            yield from numbers_in(value, objectives, keys)
        elif _is_number(value):
            dotted_name = ".".join(keys)
            name = dotted_name if dotted_name in objectives else "/".join(keys)
            with contextlib.suppress(OverflowError):
                yield name, float(value)


def _is_number(value: object) -> bool:
    """Tell whether a value is a number and no boolean. It may be in quotes, as transformers prints it."""
    if isinstance(value, str):
        return re.fullmatch(NUMBER, value) is not None
    return type(value) in (int, float)
