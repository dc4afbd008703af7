"""Translates between a point's coordinates and the values that a user's Optuna sampler or Tune searcher sees.

A coordinate is the index of a choice's option, and the number itself on any other axis.
"""

import contextlib
from collections import Counter
from typing import Any

from orchestrator.core.values import canonical_json, exact_json, format_value, to_plain
from orchestrator.spec.axes import Choice, Interval, Searched

BOUND_TOLERANCE = 1e-9  # relative to the bound, since a sampler's arithmetic may round past it


def options(axis: Choice) -> list[Any]:
    """Return a choice's options as the libraries can take them.

    Both take only scalars, and hold 1, 1.0 and true to be one value. So lists, mappings and options that equal
    another are given as their JSON.
    """
    values = [to_plain(option.value) for option in axis.options]
    scalar_counts = Counter(value for value in values if not isinstance(value, list | dict))
    shown = []
    for value in values:
        needs_json = isinstance(value, list | dict) or scalar_counts[value] > 1
        shown.append(exact_json(value) if needs_json else value)
    return shown


def to_value(axis: Searched, coordinate: Any) -> Any:
    """Return what the sampler sees for a coordinate. A normal axis is given as its quantile, as not all have those."""
    if isinstance(axis, Choice):
        return options(axis)[coordinate]
    if isinstance(axis, Interval):
        return coordinate
    return axis.position(coordinate)


def to_coordinate(key: str, axis: Searched, value: Any) -> Any:
    """Return the coordinate for a value that the sampler gave. Raise ValueError if the axis has no such value."""
    if hasattr(value, "item"):  # a NumPy scalar
        value = value.item()
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(axis, Choice):
            return [canonical_json(option) for option in options(axis)].index(canonical_json(value))
        if not isinstance(axis, Interval):
            return axis.value(value)
        if axis.low - BOUND_TOLERANCE * abs(axis.low) <= value <= axis.high + BOUND_TOLERANCE * abs(axis.high):
            return axis.nearest(value)
    raise ValueError(f"it gave {key} = {format_value(value)}, which is not on that axis ({axis})")
