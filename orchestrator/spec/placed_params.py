"""Tells which params reach a program that is not handed all of them.

A param is "placed" if a key outside `params`, such as `command`, refers to it or to another param that refers to it.
"""

from collections.abc import Collection

from orchestrator.core.values import is_within
from orchestrator.spec.axes import Axis, Choice, Grid, Space, Variants
from orchestrator.spec.space import walk
from orchestrator.spec.validation import overlaps


def referenced_params(links: Collection[tuple[str, str]]) -> frozenset[str]:
    """Return the placed params of a trial, given each of its keys with a reference and the key that this leads to."""
    placed: set[str] = set()
    while True:
        reached = {
            target
            for source, target in links
            if is_within(target, "params")
            and (not is_within(source, "params") or any(overlaps(source, key) for key in placed))
        }
        if reached == placed:
            return frozenset(placed)
        placed = reached


def unplaced_axes(space: Space, placed: Collection[str]) -> dict[str, Axis]:
    """Return the axes under `params` that vary and yet are not placed, by their keys."""
    return {
        key: axis
        for path, key, axis in walk(space)
        if is_within(key, "params")
        and _varies(axis, is_in_a_variant=bool(path))
        and not any(overlaps(key, placed_key) for placed_key in placed)
    }


def _varies(axis: Axis, is_in_a_variant: bool) -> bool:
    """Tell whether trials differ in an axis's key. That of variants only labels them, and is no param."""
    if isinstance(axis, Variants):
        return False
    return is_in_a_variant or not isinstance(axis, Grid | Choice) or len(axis.options) > 1
