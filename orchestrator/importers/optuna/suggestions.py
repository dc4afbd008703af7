"""Reads one `suggest_*` call into the axis that it asks for."""

import ast
import math
from dataclasses import dataclass, field
from decimal import Decimal

from orchestrator.core.values import exact_json
from orchestrator.importers.optuna.walk.operations import Operations
from orchestrator.importers.optuna.walk.values import Built, Call, Class, External, Function, Unknown
from orchestrator.recipes.function.optuna.spelling import AxisForm, range_form, written_choice

MAX_DECIDER_VALUES = 64  # of a range. One with more values does not become a set of variants
METHODS = (
    "suggest_float",
    "suggest_int",
    "suggest_categorical",
    "suggest_uniform",
    "suggest_loguniform",
    "suggest_discrete_uniform",
)


@dataclass(frozen=True)
class Suggestion:
    """The axis of one name. Two suggestions are equal if a spec would write them alike."""

    form: AxisForm = field(compare=False)
    text: str  # the form as JSON, which tells 1 from 1.0 and from true
    values: tuple[object, ...] = field(compare=False)  # what the call may return, or nothing if that is too many
    written: tuple[object, ...] = field(compare=False)  # those values as a spec writes them


class Unreadable(Exception):
    """A call's range or choices are not known. `cause` is the value that is in the way."""

    def __init__(self, cause: object) -> None:
        super().__init__()
        self.cause = cause


def read_suggestion(method: str, call: Call, operations: Operations) -> Suggestion:
    """Return the axis that a call asks for, or raise Unreadable."""
    if method == "suggest_categorical":
        return choice_of(call.get("choices", 1), operations)
    is_integer = method == "suggest_int"
    low = call.get("low", 1)
    high = call.get("high", 2)
    step = call.get("q" if method == "suggest_discrete_uniform" else "step", 3, default=1 if is_integer else None)
    log = method == "suggest_loguniform" or call.get("log", 4, default=False)
    if not isinstance(low, int | float) or not isinstance(high, int | float):
        raise Unreadable([low, high])
    if not isinstance(step, int | float | None) or not isinstance(log, int):
        raise Unreadable([step, log])
    is_valid = math.isfinite(high - low) and low <= high and (low > 0 or not log) and (step is None or step > 0)
    if not is_valid or (step and (high - low) / step > 2**53):
        raise Unreadable(None)
    form = range_form(low, high, step=step, log=bool(log), is_integer=is_integer)
    values = tuple(map(int if is_integer else float, _steps(low, high, step)))
    return Suggestion(form=form, text=exact_json(form), values=values, written=values)


def _steps(low: float, high: float, step: float | None) -> list[Decimal]:
    """Return the values of a range, or none if it has too many."""
    first = Decimal(str(low))
    if low == high:
        return [first]
    if not step or (high - low) / step >= MAX_DECIDER_VALUES:
        return []
    count = int((Decimal(str(high)) - first) // Decimal(str(step))) + 1
    return [first + index * Decimal(str(step)) for index in range(count)]


def choice_of(choices: object, operations: Operations) -> Suggestion:
    """Return the axis over a list of choices, or raise Unreadable if it is not known how many there are."""
    items = operations.items(choices)
    if not items or any(isinstance(item, Unknown) and item.deciders for item in items):
        raise Unreadable(choices)
    written = tuple(written_choice(item, position, _describe(item)) for position, item in enumerate(items))
    form: AxisForm = {"choice": list(written)}
    return Suggestion(form=form, text=exact_json(form), values=tuple(items), written=written)


def _describe(choice: object) -> str:
    """Return a name for a choice that a spec cannot hold, which is only for people to read."""
    if isinstance(choice, External | Built):
        return choice.name.rpartition(".")[2]
    if isinstance(choice, Function | Class) and not isinstance(choice.node, ast.Lambda):
        return choice.node.name
    return "choice"
