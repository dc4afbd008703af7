"""Fills in the axes `near` and `top` from the sweeps that they name."""

import dataclasses
import math

from orchestrator.core.errors import SpecError
from orchestrator.core.values import exact_json, format_value, is_number, is_within
from orchestrator.spec import needs
from orchestrator.spec.axes import Axis, Borrowed, Grid, Interval, Space, Variants
from orchestrator.spec.merging import Document
from orchestrator.spec.space import walk


def fill(document: Document) -> None:
    """The best configurations take the place of the axes that were inherited from their sweep."""
    space = document.space
    for _, key, axis in walk(document.space):
        if isinstance(axis, Borrowed) and axis.form == "top" and (upstream := document.upstream.get(axis.name)):
            taken = set() if key in upstream.axes else {x for x in upstream.axes if not _is_own(document, x, axis)}
            taken |= {"seed"} & upstream.axes if document.layer_of.get("seed", 0) < axis.layer else set()
            space = {name: x for name, x in space.items() if name not in taken}
    document.space = _filled(space, document)


def _is_own(document: Document, key: str, axis: Borrowed) -> bool:
    """Whether it is set or varied beside this axis, or in a later layer."""
    if key == "seed" and any(is_within(name, "seeds") for name in document.settings):
        return True
    return any(layer >= axis.layer and is_within(key, name) for name, layer in document.layer_of.items())


def _filled(space: Space, document: Document) -> Space:
    filled: Space = {}
    for key, axis in space.items():
        try:
            if isinstance(axis, Variants):
                axis = dataclasses.replace(axis, spaces={name: _filled(x, document) for name, x in axis.spaces.items()})
            elif isinstance(axis, Borrowed):
                axis = _borrow(key, axis, document)
            filled[key] = axis
        except SpecError as error:
            document.problems += [axis.origin.problem(f"space.{key}: {x.message}") for x in error.problems]
            document.broken.add(key)
    return filled


def _borrow(key: str, axis: Borrowed, document: Document) -> Axis:
    if not (upstream := document.upstream.get(axis.name)):
        raise SpecError(needs.lacking(axis.name, list(document.needs)))
    found = _near(key, axis, upstream, document) if axis.form == "near" else _top(key, axis, upstream, document)
    document.ever_varied.update(name for path, name, _ in walk({key: found}) if path)
    if not upstream.known:
        document.unknown |= {name: str(axis) for _, name, _ in walk({key: found})}
    return found


def _near(key: str, axis: Borrowed, upstream: needs.Upstream, document: Document) -> Interval:
    answer = upstream.best(key)
    if answer.secret or not (is_number(value := answer.value) and 1e-280 < value < 1e280):
        found = "from the environment" if answer.secret else format_value(answer.value)
        raise SpecError(f"near needs a number above zero, but the best {key} of {axis.name} is {found}.")
    low, high = (float(f"{end:.12g}") for end in (value / axis.number, value * axis.number))
    if upstream.known and answer.tried and max(answer.tried) < 1 <= high:
        beyond = f"space.{key} reaches {format_value(high)}, where {axis.name} stayed below 1. If it is a share, lower the factor."
        document.warnings.append(axis.origin.problem(beyond))
    if all(isinstance(x, int) for x in (value, *answer.tried)):  # the 1 in [0.1, 1, 10] is no count
        return Interval("logint", math.ceil(low), math.floor(high), 1, axis.origin)
    return Interval("loguniform", low, high, None, axis.origin)


def _top(key: str, axis: Borrowed, upstream: needs.Upstream, document: Document) -> Axis:
    """Under the name of one of that sweep's own axes, it gives that key's values alone."""
    distinct: dict[str, needs.Winner] = {}
    for winner in upstream.winners():
        if key in winner.labels:
            raise SpecError(f"{key} names variants in {axis.name}. Give this axis another name.")
        wanted = [key] if key in upstream.axes else [x for x in winner.values if not _is_own(document, x, axis)]
        values = {name: winner.values[name] for name in wanted if name in winner.values}
        if values or key not in upstream.axes:
            distinct.setdefault(
                exact_json({name: x.value for name, x in values.items()}), needs.Winner(values, winner.labels)
            )
        if len(distinct) == axis.number:
            break
    if not distinct:
        raise SpecError(f"no configuration of {axis.name} has a value for {key}.")
    if upstream.known and len(distinct) < axis.number:
        short = (
            f"space.{key} asks for the best {axis.number:g} of {axis.name}, which has only {len(distinct)} that differ."
        )
        document.warnings.append(axis.origin.problem(short))
    if key in upstream.axes:
        return Grid([winner.values[key] for winner in distinct.values()], axis.origin)
    spaces: dict[str, Space] = {}
    for rank, winner in enumerate(distinct.values(), start=1):
        space = spaces[f"{axis.name}-{rank}"] = {name: Grid([x], x.origin) for name, x in winner.values.items()}
        for label, variant in winner.labels.items():  # references may use them
            if not _is_own(document, label, axis):
                space[label] = Variants({variant: {}}, False, None, axis.origin)
    return Variants(spaces, False, None, axis.origin)
