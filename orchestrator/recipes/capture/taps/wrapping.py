"""What all taps share."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import listener


def watch(owner: Any, name: str, observe: Callable[..., Iterable[dict[str, Any]]], before: bool = False) -> None:
    """`observe` is given a call's arguments by name, and its `result` unless it comes `before`. It yields events."""
    plain = getattr(owner, name)
    signature = inspect.signature(plain)

    def tell(arguments: Any, options: Any, **result: Any) -> None:
        try:
            bound = signature.bind(*arguments, **options)
            bound.apply_defaults()
            events = list(observe(**{**bound.arguments, **result})) if listener.send else []
        except Exception as error:  # a version that we do not know must still train
            events = []
            print(f"The sweep cannot read a call to {plain.__qualname__}: {error!r}", file=sys.stderr)
        for event in events:
            if listener.send and event.get("source") in (None, *listener.sources):
                listener.send(event)

    @functools.wraps(plain)
    def watched(*arguments: Any, **options: Any) -> Any:
        if before:
            tell(arguments, options)
        result = plain(*arguments, **options)
        if not before:
            tell(arguments, options, result=result)
        return result

    setattr(owner, name, watched)


def number(value: Any) -> float | None:
    if isinstance(value, (str, bytes, bool)):
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except Exception:  # an array, an image, or a tensor of a graph that is being traced
        return None


def numbers(values: Mapping[Any, Any], joint: str = "/") -> dict[str, float]:
    found = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found.update({f"{name}{joint}{inner}": x for inner, x in numbers(value, joint).items()})
        elif (converted := number(value)) is not None:
            found[str(name)] = converted
    return found


def metrics(source: str, values: Mapping[Any, Any], step: Any = None, **more: Any) -> dict[str, Any]:
    return {"kind": "metrics", "source": source, "values": numbers(values), "step": number(step), **more}
