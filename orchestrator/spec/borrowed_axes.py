"""Fills in the axes `near` and `top` from the results of the sweeps that they name.

`{near: NAME}` searches around the best value that the sweep NAME found for a key, and `{top: NAME}` runs that sweep's
best configurations again. NAME is an entry of `needs`, and `Upstream` gives its results. Until it has finished, it
gives stand-ins: placeholder values by which the spec can be checked.

A layer is one spec file or one override. Layers are numbered in the order in which they are merged.
"""

import dataclasses
import math

from orchestrator.core.errors import SpecError
from orchestrator.core.values import exact_json, format_value, is_number, is_within
from orchestrator.spec.axes import Axis, Borrowed, Grid, Interval, Space, Variants, without_float_noise
from orchestrator.spec.document import Document
from orchestrator.spec.needs import Upstream, Winner, not_needed_message
from orchestrator.spec.space import variant_keys, walk

# `near` takes a value between these, so that no factor leads out of a float's range.
MIN_CENTRE = 1e-280
MAX_CENTRE = 1e280


def fill(document: Document) -> None:
    """Replace each `near` and `top` in a document's space by an ordinary axis."""
    replaced = _axes_replaced_by_top(document)
    space = {key: axis for key, axis in document.space.items() if key not in replaced}
    document.space = _fill_space(space, document)


def _axes_replaced_by_top(document: Document) -> set[str]:
    """Return the keys whose axes must be dropped, because a `top` axis gives them the values of the best trials.

    This concerns a spec that extends the sweep which `top` names, and so inherits its axes. An axis that the spec
    writes in the same layer as `top`, or in a later one, is kept.
    """
    replaced: set[str] = set()
    for _, key, axis in walk(document.space):
        if not isinstance(axis, Borrowed) or axis.form != "top":
            continue
        upstream = document.upstream.get(axis.name)
        if not upstream:
            continue
        # Under the key of one of that sweep's own axes, `top` takes the best values of that key alone.
        takes_whole_configurations = key not in upstream.axes
        if takes_whole_configurations:
            replaced.update(name for name in upstream.axes if not _spec_overrides(document, name, axis))
        # An inherited `seed` axis is dropped under either kind of `top`.
        if "seed" in upstream.axes and document.layer_of.get("seed", 0) < axis.layer:
            replaced.add("seed")
    return replaced


def _spec_overrides(document: Document, key: str, axis: Borrowed) -> bool:
    """Tell whether the spec gives a key values of its own, so that the `top` axis `axis` must not set that key.

    It does if it sets or varies the key in the layer that wrote `axis`, or in a later one. A spec that has `seeds`
    always chooses `seed` itself.
    """
    if key == "seed" and any(is_within(name, "seeds") for name in document.settings):
        return True
    return any(layer >= axis.layer and is_within(key, name) for name, layer in document.layer_of.items())


def _fill_space(space: Space, document: Document) -> Space:
    """Return a space with its borrowed axes filled in. One that cannot be is left out, and noted as a problem."""
    filled: Space = {}
    for key, axis in space.items():
        if isinstance(axis, Variants):
            spaces = {name: _fill_space(variant, document) for name, variant in axis.spaces.items()}
            filled[key] = dataclasses.replace(axis, spaces=spaces)
        elif isinstance(axis, Borrowed):
            try:
                filled[key] = _fill_axis(key, axis, document)
            except SpecError as error:
                for problem in error.problems:
                    document.problems.append(axis.origin.problem(f"space.{key}: {problem.message}"))
                document.broken.add(key)
        else:
            filled[key] = axis
    return filled


def _fill_axis(key: str, axis: Borrowed, document: Document) -> Axis:
    """Return the ordinary axis that takes the place of a `near` or a `top`. Raises SpecError if there is none.

    The keys that its variants set are added to `document.ever_varied`. If the needed sweep could give only placeholder
    values, all keys of the axis are added to `document.unknown`.
    """
    upstream = document.upstream.get(axis.name)
    if not upstream:
        raise SpecError(not_needed_message(axis.name, list(document.needs)))
    filled = _near(key, axis, upstream, document) if axis.form == "near" else _top(key, axis, upstream, document)
    document.ever_varied |= variant_keys({key: filled})
    if not upstream.known:
        for entry in walk({key: filled}):
            document.unknown[entry.key] = str(axis)
    return filled


def _near(key: str, axis: Borrowed, upstream: Upstream, document: Document) -> Interval:
    """Return the log interval from best / factor to best * factor, around the needed sweep's best value for a key.

    It is an interval of integers if that sweep had only integers for the key. Raises SpecError unless the best value
    is a positive number that is no secret. Adds a warning to the document if a fraction seems to reach 1.
    """
    factor = axis.number
    best = upstream.best(key)
    if best.secret or not is_number(best.value) or not MIN_CENTRE < best.value < MAX_CENTRE:
        shown = "from the environment" if best.secret else format_value(best.value)
        raise SpecError(f"near needs a number above zero, but the best {key} of {axis.name} is {shown}.")
    low = without_float_noise(best.value / factor)
    high = without_float_noise(best.value * factor)

    # A key that was only tried below 1 may be a fraction, such as dropout, for which 1 or more makes no sense.
    may_be_fraction = upstream.known and best.tried and max(best.tried) < 1
    if may_be_fraction and high >= 1:
        message = (
            f"space.{key} reaches {format_value(high)}, where {axis.name} stayed below 1. "
            "If the key is a fraction, lower the factor."
        )
        document.warnings.append(axis.origin.problem(message))
    # Every earlier value must be an integer, since a best value of 1 may come from [0.1, 1, 10].
    if all(isinstance(value, int) for value in (best.value, *best.tried)):
        return Interval(form="logint", low=math.ceil(low), high=math.floor(high), step=1, origin=axis.origin)
    return Interval(form="loguniform", low=low, high=high, step=None, origin=axis.origin)


def _top(key: str, axis: Borrowed, upstream: Upstream, document: Document) -> Grid | Variants:
    """Return the needed sweep's best configurations as variants.

    If the key is one of that sweep's own axes, return a grid of only that key's best values.
    """
    winners = _distinct_winners(key, axis, upstream, document)
    if not winners:
        raise SpecError(f"no configuration of {axis.name} has a value for {key}.")
    if upstream.known and len(winners) < axis.number:
        message = (
            f"space.{key} asks for the best {axis.number:g} of {axis.name}, which has only {len(winners)} that differ."
        )
        document.warnings.append(axis.origin.problem(message))
    if key in upstream.axes:
        return Grid([winner.values[key] for winner in winners], axis.origin)

    spaces: dict[str, Space] = {}
    for rank, winner in enumerate(winners, start=1):
        space: Space = {name: Grid([setting], setting.origin) for name, setting in winner.values.items()}
        for label, variant in winner.labels.items():  # references may use the labels
            if not _spec_overrides(document, label, axis):
                space[label] = Variants(spaces={variant: {}}, searched=False, weights=None, origin=axis.origin)
        spaces[f"{axis.name}-{rank}"] = space
    return Variants(spaces=spaces, searched=False, weights=None, origin=axis.origin)


def _distinct_winners(key: str, axis: Borrowed, upstream: Upstream, document: Document) -> list[Winner]:
    """Return the needed sweep's best configurations, up to the count that `top` asks for.

    Each holds only the keys that this axis takes from it. Configurations that are equal in those keys count as one.
    """
    distinct: dict[str, Winner] = {}
    for winner in upstream.winners():
        if key in winner.labels:
            raise SpecError(f"{key} names variants in {axis.name}. Give this axis another name.")
        takes_whole_configurations = key not in upstream.axes
        if takes_whole_configurations:
            borrowed_keys = [name for name in winner.values if not _spec_overrides(document, name, axis)]
        elif key in winner.values:
            borrowed_keys = [key]
        else:
            continue
        values = {name: winner.values[name] for name in borrowed_keys}
        values_json = exact_json({name: setting.value for name, setting in values.items()})
        distinct.setdefault(values_json, Winner(values=values, labels=winner.labels))
        if len(distinct) == axis.number:
            break
    return list(distinct.values())
