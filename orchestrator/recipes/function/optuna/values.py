"""Gives a `suggest_*` call the value that the spec has for its name."""

import enum
import json
from collections.abc import Mapping, Sequence

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from orchestrator.core.errors import UnusableParam
from orchestrator.core.values import format_value
from orchestrator.recipes.function.optuna import spelling
from orchestrator.recipes.script.arguments import protect_dots

_ABSENT = object()


def suggested_value(params: Mapping[str, object], name: str, distribution: BaseDistribution) -> object:
    """Return a param in the type that the call gives, also if it lies outside the call's range.

    Raises UnusableParam if the spec lacks it, or if it cannot have that type.
    """
    value = _look_up(params, name)
    if value is _ABSENT and not distribution.single():
        axis = json.dumps(_axis_for(distribution)).replace('{"', "{").replace('": ', ": ").replace(', "step', ", step")
        key = spelling.param_key(name)
        raise UnusableParam(
            f"The objective asks for {name}, which the spec does not give to this trial. Add this line under `space`, "
            f"and list the name under `params` if the spec has those:\n  {key}: {axis}"
        )
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[0] if value is _ABSENT else _choice(name, value, distribution.choices)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    if value is _ABSENT:
        return distribution.low
    return None if value is None else _number(name, value, is_integer=isinstance(distribution, IntDistribution))


def _look_up(params: Mapping[str, object], name: str) -> object:
    """Return the param of this name. A spec reads the dots in a name as nesting, unless they are escaped."""
    for key in (protect_dots(name), name):
        if key in params:
            return params[key]
    first, _, rest = name.partition(".")
    section = params.get(first)
    return _look_up(section, rest) if rest and isinstance(section, Mapping) else _ABSENT


def _axis_for(distribution: BaseDistribution) -> spelling.AxisForm:
    if isinstance(distribution, CategoricalDistribution):
        choices = enumerate(distribution.choices)
        return {
            "choice": [spelling.written_choice(_plain(choice), place, _name_of(choice)) for place, choice in choices]
        }
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    is_integer = isinstance(distribution, IntDistribution)
    return spelling.range_form(
        distribution.low, distribution.high, step=distribution.step, log=distribution.log, is_integer=is_integer
    )


def _number(name: str, value: object, is_integer: bool) -> float:
    if isinstance(value, int | float) and (not is_integer or isinstance(value, int) or value.is_integer()):
        return int(value) if is_integer else float(value)
    wanted = "a whole number. Use an `int` axis" if is_integer else "a number"
    raise UnusableParam(f"params.{name} is {format_value(value)}, but the objective asks for {wanted}.")


def _choice(name: str, value: object, choices: Sequence[object]) -> object:
    """Return the choice that a value of the spec stands for: the same one, or the one of that name or position."""
    written = [spelling.as_lists(_plain(choice)) for choice in choices]
    for spellings, wanted in (([repr(item) for item in written], repr(value)), (written, value)):
        for choice, spelled in zip(choices, spellings, strict=True):
            if (spelled == wanted) is True:  # an array would compare item by item
                return choice
    named = [choice for choice in choices if _name_of(choice) == str(value)]
    if len(named) == 1:
        return named[0]
    by_position = spelling.BY_POSITION.fullmatch(value) if isinstance(value, str) else None
    if by_position and int(by_position["position"]) < len(choices):
        return choices[int(by_position["position"])]
    if isinstance(value, list) and any(isinstance(choice, tuple) for choice in choices):
        return tuple(value)
    if not by_position and (not isinstance(value, str) or all(map(spelling.is_writable, written))):
        return value
    options = [spelling.written_choice(item, place, _name_of(item)) for place, item in enumerate(written)]
    raise UnusableParam(f"params.{name} is {format_value(value)}, which is none of its choices: {json.dumps(options)}.")


def _plain(choice: object) -> object:
    """Return a NumPy scalar as Python's own, and any other choice as it is."""
    item = getattr(choice, "item", None)
    return item() if callable(item) and getattr(choice, "ndim", None) == 0 else choice


def _name_of(choice: object) -> str:
    """Return the name of a class, a function or an enum's member, a text or a number as text, or an object's class."""
    if isinstance(choice, enum.Enum):
        return choice.name
    if spelling.is_writable(choice):
        return str(choice)
    return str(getattr(choice, "__name__", type(choice).__name__))
