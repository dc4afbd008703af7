"""Says how a spec writes the names, ranges and choices of Optuna's `suggest_*` calls, for trials and the importer."""

import math
import re
from collections.abc import Collection
from decimal import Decimal

from orchestrator.recipes.script.arguments import protect_dots

AxisForm = dict[str, object]  # an axis as a spec writes it, such as {"uniform": [0, 1]}
BY_POSITION = re.compile(r".*@(?P<position>\d+)", re.DOTALL)


def param_key(name: str, other_names: Collection[str] = ()) -> str:
    """Return the key of the spec for a suggestion's name. Its dots are escaped only where they cannot nest."""
    cannot_nest = "" in name.split(".") or any(name.startswith(f"{other}.") for other in other_names)
    return f"params.{protect_dots(name) if cannot_nest else name}"


def range_form(low: float, high: float, *, step: float | None, log: bool, is_integer: bool) -> AxisForm:
    """Return the axis for `suggest_int` or `suggest_float`. As in Optuna, a range ends at its last whole step."""
    if step:
        exact_step = Decimal(str(step))
        whole_steps = (Decimal(str(high)) - Decimal(str(low))) // exact_step
        high = float(Decimal(str(low)) + whole_steps * exact_step)
    if is_integer:
        form: AxisForm = {"logint" if log else "int": [int(low), int(high)]}
        return form | {"step": int(step)} if step and step != 1 else form
    form = {"loguniform" if log else "uniform": [low, high]}
    return form | {"step": step} if step else form


def is_writable(choice: object) -> bool:
    """Tell whether a spec can hold a categorical choice as it is. A tuple is written as a list."""
    if type(choice) is tuple or type(choice) is list:
        return all(is_writable(item) for item in choice)
    if type(choice) is float:
        return math.isfinite(choice)
    return choice is None or type(choice) in (bool, int, str)


def written_choice(choice: object, position: int, description: str) -> object:
    """Return what a spec writes for a choice. One that it cannot hold is named by its position, as in `nn.ReLU@0`."""
    return as_lists(choice) if is_writable(choice) else f"{description}@{position}"


def as_lists(value: object) -> object:
    """Return a value with its tuples turned into lists, at any depth."""
    return [as_lists(item) for item in value] if isinstance(value, tuple | list) else value
