"""Holds what all taps share: the wrapping of a library's function, and the building of events."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from . import listener

if TYPE_CHECKING:
    from .events import Event, MetricsEvent


def watch(owner: object, name: str, observe: Callable[..., Iterable[Event] | None], before: bool = False) -> None:
    """Wrap the function `name` of a class or a module, so that `observe` sees each call and can yield events.

    `observe` is given the call's arguments by name, and its `result` too unless it runs `before` the call.

    It is not called while nothing listens, and events from a source that is not read are dropped. An error in `observe`
    is only printed, but one from the listener reaches the library's caller.
    """
    original = getattr(owner, name)
    signature = inspect.signature(original)

    def send_events(args: tuple[object, ...], kwargs: dict[str, object], **result: object) -> None:
        events: list[Event] = []
        try:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if listener.send:
                events = list(observe(**{**bound.arguments, **result}) or ())
        except Exception as error:  # a version that we do not know must still train
            print(f"The sweep cannot read a call to {original.__qualname__}: {error!r}", file=sys.stderr)
        for event in events:
            if listener.send and event.get("source") in (None, *listener.sources):
                listener.send(event)

    @functools.wraps(original)
    def watched(*args: object, **kwargs: object) -> object:
        if before:
            send_events(args, kwargs)
        result = original(*args, **kwargs)
        if not before:
            send_events(args, kwargs, result=result)
        return result

    setattr(owner, name, watched)


def to_number(value: Any) -> float | None:
    """Return a number, a NumPy scalar or a tensor of one element as a float, and None for anything else."""
    if isinstance(value, (str, bytes, bool)):
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except Exception:  # an array, an image, or a tensor of a graph that is being traced
        return None


def flat_numbers(values: Mapping[str, object], separator: str = "/") -> dict[str, float]:
    """Return the numbers in a nested mapping, each under its keys joined by the separator."""
    numbers: dict[str, float] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            for inner_name, inner_number in flat_numbers(value, separator).items():
                numbers[f"{name}{separator}{inner_name}"] = inner_number
            continue
        number = to_number(value)
        if number is not None:
            numbers[str(name)] = number
    return numbers


def metrics_event(
    source: str,
    values: Mapping[str, object],
    step: object = None,
    *,
    phase: str = "",
    run: str = "",
    other_run: bool = False,
) -> MetricsEvent:
    """Return the event for the numbers among the values that a library was given."""
    return {
        "kind": "metrics",
        "source": source,
        "values": flat_numbers(values),
        "step": to_number(step),
        "phase": phase,
        "run": run,
        "other_run": other_run,
    }
