"""Carries out Python's operators, built-in functions and methods, as far as their operands are known."""

import ast
import builtins
import math
import operator
from collections.abc import Callable

from orchestrator.importers.optuna.walk.memory import Memory
from orchestrator.importers.optuna.walk.values import CODE_TYPES, SCALAR_TYPES, Call, External, Unknown
from orchestrator.spec.expressions import ARITHMETIC, COMPARISONS

Operation = Callable[..., object]

MAX_ITEMS = 10_000  # a longer sequence is not built
MAX_EXPONENT = 1024

OPERATORS: dict[type[ast.AST], Operation] = {
    **ARITHMETIC,
    **COMPARISONS,
    ast.Pow: operator.pow,  # Python's own, in place of the one that a spec's expressions use
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
VALUE_FUNCTIONS = ("abs", "all", "any", "bool", "float", "int", "max", "min", "range", "round", "sorted", "str", "sum")
MATH_FUNCTIONS = ("ceil", "exp", "floor", "log", "log10", "log2", "pow", "sqrt")
SHAPE_FUNCTIONS = ("dict", "enumerate", "len", "list", "reversed", "tuple", "zip")  # these do not look at the items
READING_METHODS = ("copy", "get", "items", "keys", "values", "index", "count")
COPY_FUNCTIONS = ("copy.copy", "copy.deepcopy")


class Operations:
    """Computes with a walk's values. The result is unknown wherever an operand that matters is."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def truth(self, value: object) -> bool | None:
        """Return whether a value counts as true, or None if that is not known."""
        if isinstance(value, CODE_TYPES):
            return True
        if isinstance(value, SCALAR_TYPES) or self._memory.is_whole(value):
            return bool(value)
        return None

    def items(self, value: object) -> list[object] | None:
        """Return what a loop over a value goes through, or None if that is not known."""
        if not self._memory.is_whole(value) or not isinstance(value, list | tuple | dict | str | range):
            return None
        is_too_long = bool(value[MAX_ITEMS:]) if isinstance(value, range) else len(value) > MAX_ITEMS
        return None if is_too_long else list(value)

    def apply(self, symbol: ast.AST, *operands: object) -> object:
        """Return the result of an operator."""
        operation = OPERATORS.get(type(symbol))
        if isinstance(symbol, ast.In | ast.NotIn) and isinstance(operands[1], dict):
            operands = (operands[0], self.items(operands[1]) or operands[1])
        if operation is None or _is_too_large(symbol, operands) or not self._can_apply(symbol, operands):
            return self._memory.unknown(*operands)
        return self._attempt(operation, *operands)

    def _can_apply(self, symbol: ast.AST, operands: tuple[object, ...]) -> bool:
        """Tell whether enough is known of the operands for this operator."""
        memory = self._memory
        if all(memory.is_known(operand) for operand in operands):
            return True
        if isinstance(symbol, ast.Add | ast.Mult | ast.BitOr):
            return all(memory.is_whole(operand) or type(operand) is int for operand in operands)
        if isinstance(symbol, ast.Is | ast.IsNot) and any(operand is None for operand in operands):
            return any(isinstance(operand, (*CODE_TYPES, list, tuple, dict)) for operand in operands)
        if isinstance(symbol, ast.Eq | ast.NotEq):
            return isinstance(operands[0], External) and operands[0] == operands[1]
        return False

    def subscript(self, container: object, key: object) -> object:
        """Return `container[key]`."""
        is_readable = isinstance(container, dict) or self._memory.is_whole(container)
        if not is_readable or not self._memory.is_known(key):
            return self._memory.unknown(container, key)
        return self._attempt(operator.getitem, container, key)

    def set_item(self, container: object, key: object, value: object) -> None:
        """Carry out `container[key] = value`."""
        memory = self._memory
        if isinstance(container, dict) and isinstance(key, str | int | float):
            memory.store(container, key, value)
        elif isinstance(container, list | dict):
            self._change_in_unknown_way(container, key, value)

    def function(self, name: str, call: Call) -> object:
        """Return the result of a function of Python's own, or NotImplemented if it is none that is worked out."""
        module, _, short_name = name.rpartition(".")
        if module == "builtins" and short_name in SHAPE_FUNCTIONS:
            is_possible = all(self.items(value) is not None or type(value) is int for value in call.arguments)
        elif (module == "builtins" and short_name in VALUE_FUNCTIONS) or (
            module == "math" and short_name in MATH_FUNCTIONS
        ):
            is_possible = self._memory.is_known(call.values) and not any(map(_is_long_range, call.values))
        elif name in COPY_FUNCTIONS and call.arguments:
            return self._copy(call.arguments[0], is_deep=short_name == "deepcopy")
        else:
            return NotImplemented
        if call.hidden or not is_possible:
            return self._memory.unknown(call.values, call.hidden)
        function = getattr(math if module == "math" else builtins, short_name)
        return self._attempt(function, *call.arguments, **call.keywords)

    def _copy(self, value: object, is_deep: bool) -> object:
        if not self._memory.is_whole(value):
            return value if isinstance(value, SCALAR_TYPES) else self._memory.unknown(value)
        if isinstance(value, dict):
            return {key: self._copy(item, is_deep) if is_deep else item for key, item in value.items()}
        if isinstance(value, list):
            return [self._copy(item, is_deep) if is_deep else item for item in value]
        return value

    def method(self, receiver: object, name: str, call: Call) -> object:
        """Call a method of a text, a number or a container, and return its result."""
        memory = self._memory
        if isinstance(receiver, list | dict) and name not in READING_METHODS:
            return self._change(receiver, name, call)
        if isinstance(receiver, dict):
            is_possible = memory.is_whole(receiver) and memory.is_known(call.arguments[:1])
        else:
            is_possible = memory.is_known([receiver, call.values]) or (name == "copy" and memory.is_whole(receiver))
        if call.hidden or not is_possible or name.startswith("_") or not hasattr(receiver, name):
            return memory.unknown(receiver, call.values, call.hidden)
        return self._attempt(getattr(receiver, name), *call.arguments, **call.keywords)

    def _change(self, container: list[object] | dict[object, object], name: str, call: Call) -> object:
        """Call a method that changes a list or a dict."""
        memory = self._memory
        if isinstance(container, dict) and name == "update" and not call.hidden:
            mappings = [value for value in call.arguments if isinstance(value, dict) and memory.is_whole(value)]
            if len(mappings) == len(call.arguments):
                for mapping in [*mappings, call.keywords]:
                    for key, value in list(mapping.items()):
                        memory.store(container, key, value)
                return None
        if name == "extend":
            is_possible = all(self.items(value) is not None for value in call.arguments)
        else:
            is_possible = name == "append" or (name != "sort" and memory.is_known(call.arguments[:1]))
        if memory.doubts or call.hidden or not is_possible or not memory.is_whole(container):
            self._change_in_unknown_way(container, *call.values)
            return memory.unknown(container)
        return self._attempt(lambda: getattr(container, name)(*call.arguments, **call.keywords))

    def _change_in_unknown_way(self, container: list[object] | dict[object, object], *causes: object) -> None:
        self._memory.spoil(container, *causes)
        if isinstance(container, list):
            container.extend(causes)  # so that it is still seen what the list may hold, such as the trial
            return
        for key, value in list(container.items()):
            if not isinstance(value, CODE_TYPES):
                self._memory.store(container, key, self._memory.unknown(value, *causes))

    def _attempt(self, operation: Operation, /, *arguments: object, **keywords: object) -> object:
        """Return an operation's result, with an iterator as a list. It is unknown if the operation fails."""
        try:
            result = operation(*arguments, **keywords)
            is_view = type(result).__name__.startswith("dict_") or hasattr(result, "__next__")
            return list(result) if is_view else result  # type: ignore[call-overload]
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return Unknown(deciders=self._memory.unknown(*arguments).deciders)


def _is_long_range(value: object) -> bool:
    return isinstance(value, range) and bool(value[MAX_ITEMS:])


def _is_too_large(symbol: ast.AST, operands: tuple[object, ...]) -> bool:
    """Tell whether a result would take much time or memory, as a list of a billion zeros does."""
    counts = [operand for operand in operands if isinstance(operand, int)]
    if isinstance(symbol, ast.Pow | ast.LShift):
        return isinstance(operands[1], int) and operands[1] > MAX_EXPONENT
    repeats_sequence = isinstance(symbol, ast.Mult) and any(isinstance(item, list | tuple | str) for item in operands)
    return repeats_sequence and max(counts, default=0) > MAX_ITEMS
