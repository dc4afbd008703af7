"""The small language of `where` and `calc`. Python parses it, and only the nodes listed here are evaluated."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from orchestrator.core.values import is_number

MAX_LENGTH = 2000
Lookup = Callable[[str], Any]
Evaluate = Callable[[Lookup], Any]


class ExpressionError(ValueError):
    pass


def _power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > 1000:
        raise OverflowError("the power is too large")
    if base < 0 and exponent != int(exponent):
        raise ValueError("a negative number has no such power")
    return base**exponent


def _round(number: float, digits: int | None = None) -> float:
    return round(number, None if digits is None else max(digits, -400))


ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
UNARY: dict[type, Callable[[Any], Any]] = {ast.Not: operator.not_, ast.USub: operator.neg, ast.UAdd: operator.pos}
FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "round": _round, "sqrt": math.sqrt}
WORDS = {"true": True, "false": False, "null": None}
ALLOWED = "keys, numbers, quoted text, lists, arithmetic, comparisons, and, or, not, in, min, max, round and sqrt"


def _calculate(action: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if not all(is_number(side) or isinstance(side, bool) for side in (left, right)):
        raise TypeError("arithmetic needs numbers on both sides")
    result = action(left, right)
    if abs(result) > 1e300:
        raise OverflowError("the result is too large")
    return float(f"{result:.15g}") if isinstance(result, float) else result  # so that 3 * 0.1 is 0.3


def _key(node: ast.AST) -> str | None:
    """`model.width` and `optimizer.betas[0]` are keys of the spec, never attributes of an object."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(parent, last) | ast.Subscript(parent, ast.Constant(last)) if start := _key(parent):
            return f"{start}.{last!s}"
    return None


def _compile(node: ast.AST) -> Evaluate:
    if name := _key(node):
        return (lambda _: WORDS[name]) if name in WORDS else (lambda lookup: lookup(name))
    match node:
        case ast.Constant(value) if value is None or isinstance(value, int | float | str):
            return lambda _: value
        case ast.List(items) | ast.Tuple(items):
            parts = [_compile(item) for item in items]
            return lambda lookup: [part(lookup) for part in parts]
        case ast.UnaryOp(sign, operand) if type(sign) in UNARY:
            unary, inner = UNARY[type(sign)], _compile(operand)
            return lambda lookup: unary(inner(lookup))
        case ast.BinOp(first, action, second) if type(action) in ARITHMETIC:
            binary, left, right = ARITHMETIC[type(action)], _compile(first), _compile(second)
            return lambda lookup: _calculate(binary, left(lookup), right(lookup))
        case ast.BoolOp(word, items):
            return _logic(isinstance(word, ast.Or), [_compile(item) for item in items])
        case ast.Compare(first, tests, others) if all(type(test) in COMPARISONS for test in tests):
            return _chain([COMPARISONS[type(test)] for test in tests], [_compile(item) for item in (first, *others)])
        case ast.Call(ast.Name(called), items, []) if called in FUNCTIONS:
            arguments = [_compile(item) for item in items]
            return lambda lookup: FUNCTIONS[called](*(argument(lookup) for argument in arguments))
    raise ExpressionError(f"`{ast.unparse(node)[:80]}` is not allowed. An expression may use {ALLOWED}")


def _logic(ends_on: bool, parts: list[Evaluate]) -> Evaluate:
    def evaluate(lookup: Lookup) -> Any:
        unknown = None  # a key of another variant matters only if no other part decides
        for part in parts:
            try:
                if bool(value := part(lookup)) == ends_on:
                    return value
            except LookupError as error:
                unknown = error
        if unknown:
            raise unknown
        return value

    return evaluate


def _chain(tests: list[Callable[[Any, Any], Any]], parts: list[Evaluate]) -> Evaluate:
    def evaluate(lookup: Lookup) -> bool:
        values = [part(lookup) for part in parts]
        return all(test(left, right) for test, left, right in zip(tests, values, values[1:], strict=False))

    return evaluate


@lru_cache(maxsize=4096)
def _parse(text: str) -> Evaluate:
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"an expression may have at most {MAX_LENGTH:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            return _compile(ast.parse(" ".join(text.strip().splitlines()), mode="eval").body)
    except ExpressionError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ExpressionError(f"it cannot be read. An expression may use {ALLOWED}; equality is ==") from None


def evaluate(text: str, lookup: Lookup) -> Any:
    compiled = _parse(text)
    try:
        return compiled(lookup)
    except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
        raise ExpressionError(str(error)) from None
