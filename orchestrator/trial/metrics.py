"""Turns what users' code reports or returns into numbers."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from orchestrator.core.errors import TrialError


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if getattr(value, "ndim", None) == 1 and hasattr(value, "to_dict"):  # a pandas Series
        return dict(value.to_dict())
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def to_metrics(metrics: Any, required: tuple[str, ...] = ()) -> dict[str, float]:
    """Tensors and NumPy scalars become floats, and nested mappings get names such as `eval/loss`."""
    if (named := _as_mapping(metrics)) is None:
        raise TrialError(f"Metrics must be a dict of numbers, such as {{'loss': 0.3}}, not a {type(metrics).__name__}.")
    found: dict[str, float] = {}
    for name, value in named.items():
        if isinstance(value, Mapping):
            found |= {f"{name}/{inner}": number for inner, number in to_metrics(value).items()}
            continue
        try:
            found[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            if name in required:
                raise TrialError(f"The objective {name} must be one number, not a {type(value).__name__}.") from None
    return found


def are_finite(metrics: Mapping[str, float], names: tuple[str, ...]) -> bool:
    """A report that fails this waits for the driver, which may end the trial there."""
    return all(math.isfinite(metrics.get(name, math.nan)) for name in names)


def metrics_from_result(result: Any, objectives: tuple[str, ...]) -> dict[str, float] | None:
    """What a function returned, as a last report. None if it is no such thing."""
    named = _as_mapping(result)
    if named is not None and (named is result or not named.keys().isdisjoint(objectives)):
        return to_metrics(named, objectives)
    if isinstance(result, list | tuple) or (named is None and getattr(result, "ndim", None) == 1):
        return (
            to_metrics(dict(zip(objectives, result, strict=True)), objectives)
            if len(result) == len(objectives)
            else None
        )
    if hasattr(result, "__float__") and not isinstance(result, bool) and named is None:
        return to_metrics(dict.fromkeys(objectives[:1], result), objectives)
    return None


def describe_result(result: Any) -> str | None:
    if result is None:
        return None
    kind = f"a value of type {type(result).__name__}"
    if (named := _as_mapping(result)) is not None:
        return f"a {type(result).__name__} with {', '.join(map(str, list(named)[:20])) or 'nothing in it'}"
    if isinstance(result, list | tuple) and all(isinstance(item, int | float) for item in result[:8]):
        return f"a {type(result).__name__} of {len(result)} numbers" + f", {result}" * (len(result) <= 8)
    if isinstance(result, list | tuple):
        return f"a {type(result).__name__} of {len(result)} values"
    return f"{kind} and shape {tuple(shape)}" if isinstance(shape := getattr(result, "shape", None), tuple) else kind
