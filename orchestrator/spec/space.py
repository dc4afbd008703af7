"""Expands a space into cells: one for each combination of the grid, each with a search of its own."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.values import as_text, canonical_json, exact_json, to_plain
from orchestrator.spec.axes import Borrowed, Choice, Grid, Recommended, Searched, Setting, Space, Variants

# A dimension's name to its value. A choice's value is the index of its option.
Point = dict[str, Any]
Pick = Callable[[str, Searched], Any]


@dataclass(frozen=True)
class Branches:
    """A searched choice between variants."""

    choice: Choice
    cells: list["Cell"]


@dataclass(frozen=True, eq=False)
class Cell:
    fixed: dict[str, Setting] = field(default_factory=dict)
    labels: frozenset[str] = frozenset()  # the keys that only name a variant
    searched: dict[str, Searched | Branches] = field(default_factory=dict)

    def __or__(self, other: "Cell") -> "Cell":
        fixed = {key: value for key, value in self.fixed.items() if key not in other.searched} | other.fixed
        searched = {key: axis for key, axis in self.searched.items() if key not in other.fixed} | other.searched
        return Cell(fixed, self.labels | other.labels, searched)

    def draw(self, pick: Pick, prefix: str = "") -> Point:
        """Ask `pick` for each dimension that is active, given the variants picked so far."""
        point: Point = {}
        for key, axis in self.searched.items():
            name = prefix + key
            point[name] = pick(name, axis.choice if isinstance(axis, Branches) else axis)
            if isinstance(axis, Branches):
                point |= axis.cells[point[name]].draw(pick, f"{name}={point[name]}/")
        return point

    def dimensions(self, prefix: str = "") -> dict[str, Searched]:
        found: dict[str, Searched] = {}
        for key, axis in self.searched.items():
            found[prefix + key] = axis.choice if isinstance(axis, Branches) else axis
            for index, cell in enumerate(axis.cells if isinstance(axis, Branches) else []):
                found |= cell.dimensions(f"{prefix}{key}={index}/")
        return found

    def fill(self, point: Point, prefix: str = "") -> "Cell":
        """The cell with its searched axes set."""
        if not self.searched:
            return self
        cell = Cell(self.fixed, self.labels)
        for key, axis in self.searched.items():
            value = point[prefix + key]
            if isinstance(axis, Branches):
                cell |= Cell({key: axis.choice.options[value]}, frozenset([key]))
                cell |= axis.cells[value].fill(point, f"{prefix}{key}={value}/")
            else:
                cell |= Cell({key: axis.options[value] if isinstance(axis, Choice) else Setting(value, axis.origin)})
        return cell

    def find(self, values: Mapping[str, Any], otherwise: Pick | None = None) -> Point | None:
        """The point with these values by key, or None when one lies outside its axis or is missing."""

        def pick(name: str, axis: Searched) -> Any:
            if (key := key_of(name)) not in values and otherwise:
                return otherwise(name, axis)
            value = values[key]
            if isinstance(axis, Choice):
                known = (name for name in (exact_json(value), canonical_json(value)) if name in axis.positions)
                return axis.positions[next(known, canonical_json(as_text(value)))]
            if axis.position(value) is None:
                raise KeyError(key)
            return int(value) if "int" in axis.form else to_plain(value)

        try:
            return self.draw(pick)
        except KeyError:
            return None

    def size(self) -> float:
        """How many points the search has: infinity when an axis is continuous."""
        total = 1.0
        for axis in self.searched.values():
            if isinstance(axis, Branches):
                total *= sum(cell.size() for cell in axis.cells)
            else:
                total *= len(axis.options) if isinstance(axis, Choice) else axis.count or math.inf
        return total

    def points(self, prefix: str = "") -> Iterator[Point]:
        """Every point of a finite search."""
        columns = []
        for key, axis in self.searched.items():
            name = prefix + key
            if isinstance(axis, Branches):
                inner = [cell.points(f"{name}={index}/") for index, cell in enumerate(axis.cells)]
                columns.append([{name: index, **rest} for index, points in enumerate(inner) for rest in points])
            elif isinstance(axis, Choice):
                columns.append([{name: index} for index in range(len(axis.options))])
            else:
                columns.append([{name: axis.nth(index)} for index in range(axis.count or 0)])  # type: ignore[union-attr]
        for parts in itertools.product(*columns):
            yield {name: value for part in parts for name, value in part.items()}

    def probes(self, prefix: str = "") -> Iterator[Point]:
        """Each end of each range and each option of each choice, with the variants that lead to it."""
        for key, axis in self.searched.items():
            name = prefix + key
            if isinstance(axis, Branches):
                for index, cell in enumerate(axis.cells):
                    yield {name: index}
                    yield from ({name: index, **rest} for rest in cell.probes(f"{name}={index}/"))
            else:
                yield from (
                    {name: end} for end in (range(len(axis.options)) if isinstance(axis, Choice) else axis.ends())
                )


def key_of(dimension: str) -> str:
    """Without the variants above it."""
    return dimension.rpartition("/")[2] if "=" in dimension else dimension


def at_random(generator: random.Random, given: Point | None = None) -> Pick:
    def pick(name: str, axis: Searched) -> Any:
        if given and name in given:
            return given[name]
        if isinstance(axis, Choice):
            return generator.choices(range(len(axis.options)), axis.weights)[0]
        return axis.value(generator.random())

    return pick


def count_cells(space: Space) -> int:
    total = 1
    for axis in space.values():
        if isinstance(axis, Grid):
            total *= len(axis.options)
        elif isinstance(axis, Variants):
            counts = [count_cells(inner) for inner in axis.spaces.values()]
            total *= math.prod(counts) if axis.searched else sum(counts)
    return total


def expand(space: Space) -> Iterator[Cell]:
    """The cells, with the last axis varying fastest."""
    columns = []
    for key, axis in space.items():
        assert not isinstance(axis, Recommended | Borrowed)
        if isinstance(axis, Grid):
            columns.append([Cell({key: option}) for option in axis.options])
        elif not isinstance(axis, Variants):
            columns.append([Cell(searched={key: axis})])
        elif axis.searched:  # a grid inside a searched variant still makes cells
            choice = Choice([Setting(name, axis.origin) for name in axis.spaces], axis.weights, axis.origin)
            combinations = itertools.product(*(expand(inner) for inner in axis.spaces.values()))
            columns.append([Cell(searched={key: Branches(choice, list(cells))}) for cells in combinations])
        else:
            labels = {name: Cell({key: Setting(name, axis.origin)}, frozenset([key])) for name in axis.spaces}
            columns.append([labels[name] | cell for name, inner in axis.spaces.items() for cell in expand(inner)])
    for parts in itertools.product(*columns):
        cell = Cell({}, frozenset().union(*(part.labels for part in parts)), {})
        for part in parts:
            cell.fixed.update(part.fixed)
            cell.searched.update(part.searched)
        yield cell


def walk(space: Space, path: str = "") -> Iterator[tuple[str, str, Any]]:
    """Every axis, those in variants too, as (the variants above it, its key, the axis)."""
    for key, axis in space.items():
        yield path, key, axis
        for name, inner in axis.spaces.items() if isinstance(axis, Variants) else ():
            yield from walk(inner, f"{path}{key}={name} ")
