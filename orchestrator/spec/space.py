"""Expands a space into cells: one for each combination of the grid's values, each with a search of its own.

A variant is a named set of values or axes, such as an optimizer with its own options. A label is the key whose value is
the variant's name. A dimension is one searched axis of a cell, and a point gives the dimensions their values.
"""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.core.redaction import hide_passwords, lacks_password
from orchestrator.core.values import as_text, canonical_json, exact_json, to_plain
from orchestrator.spec.axes import (
    Axis,
    Borrowed,
    Choice,
    Grid,
    Interval,
    Recommended,
    RecommendedSearch,
    Searched,
    Setting,
    Space,
    Variants,
)

# A point maps the name of each dimension to its value, and a choice's value is the index of its option.
# A dimension is named by its key, after the searched variants that lead to it: `optimizer=1/optimizer.momentum`.
Point = dict[str, Any]
Pick = Callable[[str, Searched], Any]  # chooses the value of a dimension, given its name and its axis
VARIANT_PREFIXES = re.compile(r"^.*=\d+/")  # a key may have a slash of its own
VARIANT_INDEX = re.compile(r"=(?P<index>\d+)/")


@dataclass(frozen=True)
class Branches:
    """A searched choice between variants, with the cell that each option leads to."""

    choice: Choice
    cells: list["Cell"]


@dataclass(frozen=True, eq=False)
class Cell:
    """One combination of the grid's values, with the axes that are searched within it.

    A searched variant is a nested cell. The methods call themselves on it with a `prefix` such as `optimizer=1/`, which
    goes before the names of its dimensions.
    """

    fixed: dict[str, Setting] = field(default_factory=dict)
    labels: frozenset[str] = frozenset()  # the keys that only name a variant
    searched: dict[str, Searched | Branches] = field(default_factory=dict)
    recommended: dict[str, RecommendedSearch] = field(default_factory=dict)  # planning moves these into `searched`

    def __or__(self, other: "Cell") -> "Cell":
        """Return a cell with the keys of both. For a key that both have, the other cell decides."""
        fixed = {key: setting for key, setting in self.fixed.items() if key not in other.searched}
        searched = {key: axis for key, axis in self.searched.items() if key not in other.fixed}
        recommended = {key: axis for key, axis in self.recommended.items() if key not in other.fixed}
        return Cell(
            fixed=fixed | other.fixed,
            labels=self.labels | other.labels,
            searched=searched | other.searched,
            recommended=recommended | other.recommended,
        )

    def draw(self, pick: Pick, prefix: str = "") -> Point:
        """Return the point that `pick` chooses. It is asked only for the dimensions of the variants that it picks."""
        point: Point = {}
        for key, axis in self.searched.items():
            name = prefix + key
            if isinstance(axis, Branches):
                index = pick(name, axis.choice)
                point[name] = index
                point |= axis.cells[index].draw(pick, variant_prefix(name, index))
            else:
                point[name] = pick(name, axis)
        return point

    def dimensions(self, prefix: str = "") -> dict[str, Searched]:
        """Return the axis of every dimension by its name, for all variants."""
        axes: dict[str, Searched] = {}
        for key, axis in self.searched.items():
            name = prefix + key
            if isinstance(axis, Branches):
                axes[name] = axis.choice
                for index, variant in enumerate(axis.cells):
                    axes |= variant.dimensions(variant_prefix(name, index))
            else:
                axes[name] = axis
        return axes

    def variants_above(self, dimension: str) -> dict[str, str]:
        """Return the name of each searched variant in which a dimension lies, by its label."""
        axes = self.dimensions()
        variants = {}
        for match in VARIANT_INDEX.finditer(dimension):
            label = dimension[: match.start()]
            choice = axes[label]
            assert isinstance(choice, Choice)
            variants[key_of(label)] = choice.options[int(match["index"])].value
        return variants

    def fill(self, point: Point, prefix: str = "") -> "Cell":
        """Return the cell with each searched axis fixed at its value in the point."""
        if not self.searched:
            return self
        fixed = dict(self.fixed)
        labels = self.labels
        for key, axis in self.searched.items():
            name = prefix + key
            value = point[name]
            if isinstance(axis, Branches):
                variant = axis.cells[value].fill(point, variant_prefix(name, value))
                fixed[key] = axis.choice.options[value]
                fixed |= variant.fixed
                labels = labels | {key} | variant.labels
            elif isinstance(axis, Choice):
                fixed[key] = axis.options[value]
            else:
                fixed[key] = Setting(value, axis.origin)
        return Cell(fixed=fixed, labels=labels)

    def find(self, values: Mapping[str, Any], otherwise: Pick | None = None) -> Point | None:
        """Return the point that has these values by key, or None if one of them lies outside its axis.

        `otherwise` picks for a key that has no value. Without it, a missing value gives None too.
        """

        def pick(name: str, axis: Searched) -> Any:
            key = key_of(name)
            if key not in values and otherwise:
                return otherwise(name, axis)
            return _coordinate(axis, values[key])

        try:
            return self.draw(pick)
        except KeyError:
            return None

    def size(self) -> float:
        """Return how many points the search has, which is infinity if an axis is continuous."""
        total = 1.0
        for axis in self.searched.values():
            if isinstance(axis, Branches):
                total *= sum(variant.size() for variant in axis.cells)
            elif isinstance(axis, Choice):
                total *= len(axis.options)
            else:
                total *= axis.count or math.inf
        return total

    def points(self, prefix: str = "") -> Iterator[Point]:
        """Yield every point of a finite search."""
        columns = [list(_axis_points(prefix + key, axis)) for key, axis in self.searched.items()]
        for parts in itertools.product(*columns):
            yield {name: value for part in parts for name, value in part.items()}

    def probes(self, prefix: str = "") -> Iterator[Point]:
        """Yield a partial point for each end of each range and each option of each choice, at which to check a spec.

        Each sets only that one dimension, and the choices of variant that lead to it.
        """
        for key, axis in self.searched.items():
            name = prefix + key
            if isinstance(axis, Branches):
                for index, variant in enumerate(axis.cells):
                    yield {name: index}
                    for inner in variant.probes(variant_prefix(name, index)):
                        yield {name: index, **inner}
            elif isinstance(axis, Choice):
                yield from _axis_points(name, axis)
            else:
                for end in axis.ends():
                    yield {name: end}


def variant_prefix(dimension: str, index: int) -> str:
    """Return what goes before the names of the dimensions inside one option of a choice between variants."""
    return f"{dimension}={index}/"


def key_of(dimension: str) -> str:
    """Return the key that a dimension sets, which is its name without the variants that lead to it."""
    return VARIANT_PREFIXES.sub("", dimension) if "=" in dimension else dimension


def _coordinate(axis: Searched, value: Any) -> Any:
    """Return a value as a point holds it: its index for a choice, and the number itself otherwise.

    Raises KeyError if the axis cannot give that value.
    """
    if isinstance(axis, Choice):
        # Prefer the option that is spelled the same, then an equal one (1 for 1.0), and last the value as a text.
        for text in (exact_json(value), canonical_json(value)):
            if text in axis.positions:
                return axis.positions[text]
        if lacks_password(exact_json(value)):  # the value is a stored one
            positions = {hide_passwords(text): position for text, position in axis.positions.items()}
            return positions[exact_json(value)]
        return axis.positions[canonical_json(as_text(value))]
    if axis.position(value) is None:
        raise KeyError(value)
    return int(value) if "int" in axis.form else to_plain(value)


def _axis_points(name: str, axis: Searched | Branches) -> Iterator[Point]:
    """Yield a partial point for each value of one axis, with every point of the variant that the value leads to."""
    if isinstance(axis, Branches):
        for index, variant in enumerate(axis.cells):
            for inner in variant.points(variant_prefix(name, index)):
                yield {name: index, **inner}
    elif isinstance(axis, Choice):
        for index in range(len(axis.options)):
            yield {name: index}
    elif isinstance(axis, Interval):
        for index in range(axis.count or 0):
            yield {name: axis.nth(index)}


def at_random(generator: random.Random, given: Point | None = None) -> Pick:
    """Return a Pick that draws each dimension from its axis's distribution, except those that are `given`."""

    def pick(name: str, axis: Searched) -> Any:
        if given and name in given:
            return given[name]
        if isinstance(axis, Choice):
            return generator.choices(range(len(axis.options)), axis.weights)[0]
        return axis.value(generator.random())

    return pick


def at_middle(given: Point | None = None) -> Pick:
    """Return a Pick that takes the middle of each range and of each list of options, except those that are `given`."""

    def pick(name: str, axis: Searched) -> Any:
        if given and name in given:
            return given[name]
        return (len(axis.options) - 1) // 2 if isinstance(axis, Choice) else axis.value(0.5)

    return pick


def count_cells(space: Space) -> int:
    """Return how many cells `expand` yields, without making them."""
    total = 1
    for axis in space.values():
        if isinstance(axis, Grid):
            total *= len(axis.options)
        elif isinstance(axis, Variants):
            counts = [count_cells(variant) for variant in axis.spaces.values()]
            # A cell holds all searched variants at once, so the grids inside them multiply. See `_partial_cells`.
            total *= math.prod(counts) if axis.searched else sum(counts)
    return total


def expand(space: Space) -> Iterator[Cell]:
    """Yield the cells of a space, with the last axis varying fastest."""
    columns = [_partial_cells(key, axis) for key, axis in space.items()]
    for parts in itertools.product(*columns):
        fixed: dict[str, Setting] = {}
        searched: dict[str, Searched | Branches] = {}
        recommended: dict[str, RecommendedSearch] = {}
        labels: frozenset[str] = frozenset()
        for part in parts:
            fixed.update(part.fixed)
            searched.update(part.searched)
            recommended.update(part.recommended)
            labels |= part.labels
        yield Cell(fixed=fixed, labels=labels, searched=searched, recommended=recommended)


def _partial_cells(key: str, axis: Axis) -> list[Cell]:
    """Return the cells that a space of only this axis would have."""
    assert not isinstance(axis, Recommended | Borrowed), "loading fills these in"
    if isinstance(axis, Grid):
        return [Cell(fixed={key: option}) for option in axis.options]
    if isinstance(axis, RecommendedSearch):
        return [Cell(recommended={key: axis})]
    if not isinstance(axis, Variants):
        return [Cell(searched={key: axis})]
    if axis.searched:  # a grid inside a searched variant still makes cells
        names = [Setting(name, axis.origin) for name in axis.spaces]
        choice = Choice(options=names, weights=axis.weights, origin=axis.origin)
        combinations = itertools.product(*(expand(variant) for variant in axis.spaces.values()))
        return [Cell(searched={key: Branches(choice=choice, cells=list(cells))}) for cells in combinations]
    cells: list[Cell] = []
    for name, variant in axis.spaces.items():
        label = Cell(fixed={key: Setting(name, axis.origin)}, labels=frozenset([key]))
        cells += [label | cell for cell in expand(variant)]
    return cells


class SpaceEntry(NamedTuple):
    """An axis, and where in a space it lies."""

    path: str  # the variants above it, such as "optimizer=sgd ", or nothing at the top
    key: str
    axis: Axis


def walk(space: Space, path: str = "") -> Iterator[SpaceEntry]:
    """Yield every axis of a space, with those inside variants."""
    for key, axis in space.items():
        yield SpaceEntry(path=path, key=key, axis=axis)
        if isinstance(axis, Variants):
            for name, variant in axis.spaces.items():
                yield from walk(variant, f"{path}{key}={name} ")


def axis_keys(space: Space) -> set[str]:
    """Return the key of every axis of a space, with those inside variants."""
    return {entry.key for entry in walk(space)}


def variant_keys(space: Space) -> set[str]:
    """Return the keys that the variants of a space set."""
    return {entry.key for entry in walk(space) if entry.path}


def is_searched(axis: Axis) -> bool:
    """Tell whether a sampler chooses this axis's values."""
    return axis.searched if isinstance(axis, Variants) else not isinstance(axis, Grid)
