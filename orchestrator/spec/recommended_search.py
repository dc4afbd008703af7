"""Turns each `{search: recommended}` of a cell into an ordinary searched axis, from the recipe's prior for that cell.

A dimension is one searched axis of a cell, and a point gives the dimensions their values.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import SpecError
from orchestrator.recipes.prior import Prior
from orchestrator.spec.axes import Choice, Interval, RecommendedSearch, Searched, Setting
from orchestrator.spec.space import Branches, Cell, Point, at_middle, variant_prefix
from orchestrator.spec.trial_builder import TrialBuilder
from orchestrator.spec.trials import defaults_of


class ResolvedCell(NamedTuple):
    """A cell without any `{search: recommended}`, and what the priors that took their place want tried first."""

    cell: Cell
    priors: dict[str, Prior]  # by the name of the dimension
    starts: list[Point]  # each sets only the dimensions with a prior, and the variants that lead to them


def resolve(cell: Cell, builder: TrialBuilder) -> ResolvedCell:
    """Return a cell with the recipe's priors as axes. Raises SpecError if the recipe has none for one of its keys."""
    return _resolve(cell, builder, outer=Cell(), prefix="")


def _resolve(cell: Cell, builder: TrialBuilder, outer: Cell, prefix: str) -> ResolvedCell:
    """Resolve a cell or a searched variant. `outer` holds the values of the keys around that variant."""
    priors = _priors_of(cell, builder, outer) if cell.recommended else {}
    searched = cell.searched | {key: _axis_of(prior, cell.recommended[key]) for key, prior in priors.items()}
    priors_by_dimension = {prefix + key: prior for key, prior in priors.items()}
    centre, *neighbours = _centre_and_neighbours(priors_by_dimension)

    starts_by_variant: list[list[Point]] = []
    for key, axis in cell.searched.items():
        if not isinstance(axis, Branches):
            continue
        beside = dataclasses.replace(
            cell, searched={name: other for name, other in cell.searched.items() if name != key}
        )
        around = outer | _at_middle(beside) | _at_centres(priors, cell)
        variants = []
        for index, variant in enumerate(axis.cells):
            label = Cell(fixed={key: axis.choice.options[index]}, labels=frozenset([key]))
            resolved = _resolve(variant, builder, around | label, variant_prefix(prefix + key, index))
            variants.append(resolved.cell)
            priors_by_dimension |= resolved.priors
            if resolved.starts:
                starts_by_variant.append([centre | {prefix + key: index} | start for start in resolved.starts])
        searched[key] = Branches(choice=axis.choice, cells=variants)
    if not priors_by_dimension:
        return ResolvedCell(cell=cell, priors={}, starts=[])

    centres = [starts[0] for starts in starts_by_variant] or [centre]
    neighbours += [start for starts in starts_by_variant for start in starts[1:]]
    return ResolvedCell(
        cell=Cell(fixed=cell.fixed, labels=cell.labels, searched=searched),
        priors=priors_by_dimension,
        starts=[*centres, *neighbours],
    )


def _priors_of(cell: Cell, builder: TrialBuilder, outer: Cell) -> dict[str, Prior]:
    """Return the prior of each of a cell's recommended keys, with its other searched axes at their middles.

    One prior may depend on another's key, as the rate does on LoRA's rank. So the recipe is asked a second time, with
    those keys at their centres.
    """
    middle = outer | _at_middle(cell)
    first_priors = _ask_recipe(middle, cell.recommended, builder)
    if len(first_priors) == 1:
        return first_priors
    return _ask_recipe(middle | _at_centres(first_priors, cell), cell.recommended, builder)


def _ask_recipe(filled: Cell, axes: Mapping[str, RecommendedSearch], builder: TrialBuilder) -> dict[str, Prior]:
    """Return the recipe's priors for these axes in a filled cell. Raises SpecError if it lacks one."""
    recipe = builder.recipe
    try:
        priors = recipe.priors(builder.unchecked_values(filled))
    except (TypeError, ValueError, ArithmeticError):  # a value is invalid, which the cell's trials will report
        priors = recipe.priors(defaults_of(recipe))
    for key, axis in axes.items():
        if key not in priors:
            others = f" With these settings it has one for {', '.join(priors)}." if priors else ""
            message = (
                f"space.{key}: the recipe {recipe.name} has no prior for this key.{others} "
                f"Write a range, such as {{loguniform: [lo, hi]}}.{did_you_mean(key, priors)}"
            )
            raise SpecError(message, axis.origin)
    return {key: priors[key] for key in axes}


def _at_middle(cell: Cell) -> Cell:
    filled = cell.fill(cell.draw(at_middle()))
    return Cell(fixed=filled.fixed, labels=filled.labels)


def _at_centres(priors: Mapping[str, Prior], cell: Cell) -> Cell:
    return Cell(fixed={key: Setting(prior.centre, cell.recommended[key].origin) for key, prior in priors.items()})


def _axis_of(prior: Prior, written: RecommendedSearch) -> Searched:
    origin = written.origin
    if prior.bounds:
        low, high = prior.bounds
        return Interval(form="loguniform", low=low, high=high, step=None, origin=origin)
    return Choice(options=[Setting(option, origin) for option in prior.options], weights=None, origin=origin)


def _centre_and_neighbours(priors: Mapping[str, Prior]) -> Iterator[Point]:
    """Yield the point with every dimension at its centre, and then those in which one is at a neighbour."""
    centre = {name: _coordinate(prior, prior.centre) for name, prior in priors.items()}
    yield centre
    for name, prior in priors.items():
        for neighbour in prior.neighbours:
            yield centre | {name: _coordinate(prior, neighbour)}


def _coordinate(prior: Prior, value: Any) -> Any:
    """Return a value as a point holds it, which for a choice is its index."""
    return value if prior.bounds else prior.options.index(value)
