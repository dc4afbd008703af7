"""Finds the metrics in one printed line."""

import ast
import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

LONGEST = 100_000
NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
WRAPPER = r"(?:(?:tensor|Array|array|np\.\w+)\(\[?)?"
# A unit, a date, a clock or a thousands mark after the digits means that they are not the whole value.
VALUE = rf"""["']?[ \t]*[=:][ \t]*{WRAPPER}["']?((?>{NUMBER}))(?!\w|[-.,:]\d)"""
NAME = r"[^\W\d](?:[\w/@-]|\.\w){0,100}+"
PROGRESS_BAR = re.compile(r"\d%\||\[\d[\d:]*(<[\d:?]+)?, +[\d.?]+ ?(\w+/s|s/\w+)")


@functools.cache
def _pairs(objectives: tuple[str, ...]) -> re.Pattern[str]:
    """An objective is found whatever its name holds, spaces too."""
    names = [re.escape(name) for name in sorted(objectives, key=len, reverse=True)]
    return re.compile(rf"(?<![\w/@-])(?<!\w\.)({'|'.join([*names, NAME])}){VALUE}")


def _literal(node: ast.AST) -> Any:
    """As much of a printed dict as can be a metric. Nothing is evaluated."""
    match node:
        case ast.Dict(names, items):
            return {x.value: _literal(y) for x, y in zip(names, items, strict=True) if isinstance(x, ast.Constant)}
        case ast.Constant(value):
            return value
        case ast.Call(_, [first, *_]):  # tensor(0.3), np.float64(0.3)
            return _literal(first)
        case ast.Name() | ast.UnaryOp():  # nan, -inf, -0.3
            return ast.unparse(node)
    return None


def _mapping(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _numbers(mapping: dict[Any, Any], objectives: tuple[str, ...], path: tuple[str, ...] = ()) -> Iterator[Any]:
    for key, value in mapping.items():
        names = (*path, str(key))
        if isinstance(value, dict) and len(path) < 10:
            yield from _numbers(value, objectives, names)
        # transformers prints its numbers in quotes
        elif type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(NUMBER, value)):
            with contextlib.suppress(OverflowError):
                yield ".".join(names) if ".".join(names) in objectives else "/".join(names), float(value)


def metrics(line: str, objectives: tuple[str, ...] = ()) -> dict[str, float]:
    """From a JSON object, a printed dict, or `name=value` and `name: value` pairs."""
    if len(line) > LONGEST:
        return {}
    inside = {}
    start, end = line.find("{"), line.rfind("}") + 1
    if 0 <= start < end and isinstance(mapping := _mapping(line[start:end]), dict):
        inside, line = dict(_numbers(mapping, objectives)), f"{line[:start]} ; {line[end:]}"
    if PROGRESS_BAR.search(line):  # how often a bar is drawn depends on the clock
        return inside
    return {name: float(value) for name, value in _pairs(objectives).findall(line)} | inside
