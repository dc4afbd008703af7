"""Evaluates the small language of `where` and `calc`. Python parses it, and only the nodes listed here are allowed."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from orchestrator.core.values import is_number

MAX_LENGTH = 2000
MAX_RESULT = 1e300
MAX_POWER_BITS = 1000
MIN_ROUND_DIGITS = -400  # rounding to -n digits computes 10**n, and every allowed number is 0 by then

Lookup = Callable[[str], Any]  # gives the value of a dotted key, or raises LookupError
Compiled = Callable[[Lookup], Any]
BinaryOperator = Callable[[Any, Any], Any]


class ExpressionError(ValueError):
    """An expression cannot be read or evaluated."""


def _power(base: float, exponent: float) -> float:
    """Return `base ** exponent`, unless that would be huge and slow to compute, or a complex number."""
    if abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_POWER_BITS:
        raise OverflowError("the power is too large")
    if base < 0 and exponent != int(exponent):
        raise ValueError("a negative number has no such power")
    return base**exponent


def _round(number: float, digits: int | None = None) -> float:
    return round(number, None if digits is None else max(digits, MIN_ROUND_DIGITS))


ARITHMETIC: dict[type, BinaryOperator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
COMPARISONS: dict[type, BinaryOperator] = {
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
CONSTANTS = {"true": True, "false": False, "null": None}
ALLOWED = "keys, numbers, quoted text, lists, arithmetic, comparisons, and, or, not, in, min, max, round and sqrt"


def evaluate(text: str, lookup: Lookup) -> Any:
    """Return the value of an expression, whose keys `lookup` gives. Raises ExpressionError if it has none."""
    compiled = _compile_text(text)
    try:
        return compiled(lookup)
    except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
        raise ExpressionError(str(error)) from None


@lru_cache(maxsize=4096)
def _compile_text(text: str) -> Compiled:
    """Return a function that evaluates this expression. Raises ExpressionError if it is not in our language."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"an expression may have at most {MAX_LENGTH:,} characters")
    one_line = " ".join(text.strip().splitlines())
    try:
        with warnings.catch_warnings(action="ignore"):
            return _compile(ast.parse(one_line, mode="eval").body)
    except ExpressionError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ExpressionError(f"it cannot be read. An expression may use {ALLOWED}; equality is ==") from None


def _compile(node: ast.AST) -> Compiled:
    """Return a function that evaluates this node. Raises ExpressionError if the node is not allowed."""
    key = _dotted_key(node)
    if key in CONSTANTS:
        return lambda lookup: CONSTANTS[key]
    if key:
        return lambda lookup: lookup(key)
    match node:
        case ast.Constant(value) if value is None or isinstance(value, int | float | str):
            return lambda lookup: value
        case ast.List(elements) | ast.Tuple(elements):
            items = [_compile(element) for element in elements]
            return lambda lookup: [item(lookup) for item in items]
        case ast.UnaryOp(sign, operand_node) if type(sign) in UNARY:
            unary = UNARY[type(sign)]
            operand = _compile(operand_node)
            return lambda lookup: unary(operand(lookup))
        case ast.BinOp(left_node, sign, right_node) if type(sign) in ARITHMETIC:
            binary = ARITHMETIC[type(sign)]
            left = _compile(left_node)
            right = _compile(right_node)
            return lambda lookup: _arithmetic(binary, left(lookup), right(lookup))
        case ast.BoolOp(word, operands):
            return _and_or([_compile(operand) for operand in operands], deciding_truth=isinstance(word, ast.Or))
        case ast.Compare(first, signs, others) if all(type(sign) in COMPARISONS for sign in signs):
            comparisons = [COMPARISONS[type(sign)] for sign in signs]
            return _comparison_chain(comparisons, [_compile(operand) for operand in (first, *others)])
        case ast.Call(ast.Name(name), argument_nodes, []) if name in FUNCTIONS:
            arguments = [_compile(argument) for argument in argument_nodes]
            return lambda lookup: FUNCTIONS[name](*(argument(lookup) for argument in arguments))
    raise ExpressionError(f"`{ast.unparse(node)[:80]}` is not allowed. An expression may use {ALLOWED}")


def _dotted_key(node: ast.AST) -> str:
    """Return the key that a node spells, or an empty text if it spells none.

    `model.width` and `optimizer.betas[0]` are keys of the spec, and never attributes of an object.
    """
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(parent, last) | ast.Subscript(parent, ast.Constant(last)):
            parent_key = _dotted_key(parent)
            if parent_key:
                return f"{parent_key}.{last!s}"
    return ""


def _arithmetic(binary: BinaryOperator, left: object, right: object) -> float:
    """Apply an operator to two numbers. A float is rounded to 15 digits, so that 3 * 0.1 is 0.3."""
    if not all(is_number(side) or isinstance(side, bool) for side in (left, right)):
        raise TypeError("arithmetic needs numbers on both sides")
    result = binary(left, right)
    if abs(result) > MAX_RESULT:
        raise OverflowError("the result is too large")
    return float(f"{result:.15g}") if isinstance(result, float) else result


def _and_or(operands: list[Compiled], deciding_truth: bool) -> Compiled:
    """Return a function for `or`, which a true operand decides, or for `and`, which a false one decides.

    An operand may name a key that only another variant has. That is an error only if no other operand decides.

    `deciding_truth` is True for `or` and False for `and`.
    """

    def evaluate_operands(lookup: Lookup) -> object:
        missing_key = None
        for operand in operands:
            try:
                value = operand(lookup)
            except LookupError as error:
                missing_key = error
                continue
            if bool(value) == deciding_truth:
                return value
        if missing_key:
            raise missing_key
        return value

    return evaluate_operands


def _comparison_chain(comparisons: list[BinaryOperator], operands: list[Compiled]) -> Compiled:
    """Return a function for a chain such as `a < b <= c`, which compares each operand with the next."""

    def compare_all(lookup: Lookup) -> bool:
        values = [operand(lookup) for operand in operands]
        return all(compare(left, right) for compare, left, right in zip(comparisons, values, values[1:], strict=False))

    return compare_all
