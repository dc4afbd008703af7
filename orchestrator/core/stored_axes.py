"""Reads the axes of a stored spec. They come from plain data, so a sweep's folder is enough to analyze it.

An axis is a key that the sweep varies. Its options may be variants, which are named groups of further keys and axes. A
cell is one combination of the values of the grid axes, and each cell has a search of its own.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from orchestrator.core.values import exact_json, is_number

Value = TypeVar("Value")

LOG_SCALE_RATIO = 20  # listed numbers that span this ratio are drawn on a log scale
LARGEST_NUMBER = 1e300  # the range between larger numbers could overflow


class Variant(NamedTuple):
    """One named option of an axis, under which further keys are set or varied."""

    axis_key: str
    name: str


@dataclass(frozen=True, kw_only=True)
class Dimension:
    """One axis of a stored space. The same key has a Dimension in each variant that sets it."""

    key: str
    form: str  # "grid", "choice", the name of a distribution, or "search" for one that the recipe gives each cell
    values: list[Any]  # the options, the names of the variants, or the distribution's two numbers, if it has them
    step: float | None  # the spacing of a distribution's values, if the spec gives one
    has_variants: bool  # its options are variants, so its key only labels the choice and is not passed to the recipe
    parents: tuple[Variant, ...]  # the variants that it lies in, the outermost first
    makes_cells: bool  # each of its values gets a search of its own, as opposed to being searched

    @property
    def is_listed(self) -> bool:
        """Whether `values` lists every option, and is not the range of a distribution."""
        return self.form in ("grid", "choice")

    @property
    def is_recommended(self) -> bool:
        """Whether it is `{search: recommended}`, whose range depends on the cell, so that `values` is empty."""
        return self.form == "search"

    @property
    def varies(self) -> bool:
        """Whether the axis can take more than one value."""
        return not self.is_listed or len(self.values) > 1

    @property
    def is_numeric(self) -> bool:
        """Whether it has values, and all of them are numbers."""
        return not self.has_variants and not self.is_recommended and all(is_number(value) for value in self.values)

    @property
    def is_log_scale(self) -> bool:
        """Whether it is a logarithmic distribution, or a list of positive numbers that span a wide ratio."""
        if not self.is_listed:
            return self.form.startswith("log") or self.is_recommended
        return self.is_numeric and 0 < LOG_SCALE_RATIO * min(self.values) <= max(self.values)

    def applies(self, params: Mapping[str, Any]) -> bool:
        """Tell whether a trial with these params took its value from this axis, and not from another variant's."""
        return self.key in params and all(params.get(parent.axis_key) == parent.name for parent in self.parents)


def dimensions(
    space: Mapping[str, Any], parents: tuple[Variant, ...] = (), may_make_cells: bool = True
) -> Iterator[Dimension]:
    """Yield every axis of a stored space, each followed by the axes inside its variants.

    The last two arguments serve the recursion. `parents` are the variants that enclose `space`. `may_make_cells` is
    false under a searched axis, since a grid makes cells only if all the axes above it are grids too.
    """
    for key, written in space.items():
        axis: dict[str, Any] = {"grid": written} if isinstance(written, list) else written
        form = next(name for name in axis if name not in ("step", "weights"))
        options = [] if form == "search" else axis[form]
        makes_cells = may_make_cells and form == "grid"
        yield Dimension(
            key=key,
            form=form,
            values=list(options),
            step=axis.get("step"),
            has_variants=isinstance(options, dict),
            parents=parents,
            makes_cells=makes_cells,
        )
        if isinstance(options, dict):
            for name, inner_space in options.items():
                yield from dimensions(inner_space, (*parents, Variant(axis_key=key, name=name)), makes_cells)


def distinct(values: Iterable[Value]) -> list[Value]:
    """Return each value once. The values need not be hashable, and 1 is another value than 1.0."""
    return list({exact_json(value): value for value in values}.values())


def fit_on_a_scale(values: Iterable[Any]) -> bool:
    """Tell whether all values are numbers that can be placed on one continuous scale."""
    return all(is_number(value) and abs(value) < LARGEST_NUMBER for value in values)
