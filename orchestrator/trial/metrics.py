"""Turns what users' code reports or returns into numbers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.records import Metrics

MAX_DESCRIBED_KEYS = 20
MAX_DESCRIBED_NUMBERS = 8


def to_metrics(values: object, required: tuple[str, ...] = ()) -> Metrics:
    """Return reported values as floats.

    Tensors and NumPy scalars count, and nested mappings give names like `eval/loss`.

    A value that is no single number is left out, unless its name is `required`, in which case this raises TrialError.
    """
    named_values = _as_mapping(values)
    if named_values is None:
        raise TrialError(f"Metrics must be a dict of numbers, such as {{'loss': 0.3}}, not a {type(values).__name__}.")
    metrics: Metrics = {}
    for name, value in named_values.items():
        if isinstance(value, Mapping):
            for inner_name, number in to_metrics(value).items():
                metrics[f"{name}/{inner_name}"] = number
            continue
        try:
            metrics[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            if name in required:
                raise TrialError(f"The objective {name} must be one number, not a {type(value).__name__}.") from None
    return metrics


def metrics_from_result(result: Any, objectives: tuple[str, ...]) -> Metrics | None:
    """Return a function's return value as metrics, or None if it is no result.

    A result is a dict, a record with a field named like an objective, one number for each objective, or a number.
    """
    named_values = _as_mapping(result)
    if named_values is not None:
        names_an_objective = not named_values.keys().isdisjoint(objectives)
        if isinstance(result, Mapping) or names_an_objective:
            return to_metrics(named_values, objectives)
    is_vector = named_values is None and getattr(result, "ndim", None) == 1
    if isinstance(result, list | tuple) or is_vector:
        if len(result) != len(objectives):
            return None
        return to_metrics(dict(zip(objectives, result, strict=True)), objectives)
    if named_values is None and hasattr(result, "__float__") and not isinstance(result, bool):
        return to_metrics(dict.fromkeys(objectives[:1], result), objectives)
    return None


def describe_result(result: object) -> str | None:
    """Describe a return value that is no result, to continue the sentence "It returned ...".

    None has no description.
    """
    if result is None:
        return None
    type_name = type(result).__name__
    named_values = _as_mapping(result)
    if named_values is not None:
        names = [str(name) for name in list(named_values)[:MAX_DESCRIBED_KEYS]]
        return f"a {type_name} with {', '.join(names) or 'nothing in it'}"
    if isinstance(result, list | tuple):
        if not all(isinstance(item, int | float) for item in result[:MAX_DESCRIBED_NUMBERS]):
            return f"a {type_name} of {len(result)} values"
        if len(result) > MAX_DESCRIBED_NUMBERS:
            return f"a {type_name} of {len(result)} numbers"
        return f"a {type_name} of {len(result)} numbers, {result}"
    shape = getattr(result, "shape", None)
    if isinstance(shape, tuple):
        return f"a value of type {type_name} and shape {tuple(shape)}"
    return f"a value of type {type_name}"


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the named fields of a mapping, a pandas Series, a named tuple or a dataclass, or else None."""
    if isinstance(value, Mapping):
        return value
    if getattr(value, "ndim", None) == 1 and hasattr(value, "to_dict"):
        return dict(value.to_dict())
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None
