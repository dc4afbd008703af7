"""Defines the Prior: what a recipe believes about one key's best value, before any trial has run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Prior:
    """The values that `{search: recommended}` searches for one key. Build one with `around` or `among`.

    Attributes:
        centre: The likeliest value, which is tried first.
        neighbours: The values that are tried next, each with all other keys at their centres.
        bounds: The ends of a range on a log scale, or None if the values are listed.
        options: The listed values.
    """

    centre: Any
    neighbours: tuple[Any, ...] = ()
    bounds: tuple[float, float] | None = None
    options: tuple[Any, ...] = ()

    @classmethod
    def around(cls, centre: float, reach: float, step: float | None = None) -> Self:
        """Return a range on a log scale, from `centre / reach` to `centre * reach`.

        With a `step`, the values that lie that factor above and below the centre are its neighbours. All values are
        rounded to two digits, so that no machine's arithmetic changes a trial's id.
        """
        if centre <= 0 or reach <= 1 or (step is not None and not 1 < step <= reach):
            raise ValueError(f"A prior needs centre > 0 and 1 < step <= reach, but has {centre}, {step} and {reach}.")
        centre = _two_digits(centre)
        neighbours = (_two_digits(centre * step), _two_digits(centre / step)) if step else ()
        bounds = (_two_digits(centre / reach), _two_digits(centre * reach))
        return cls(centre=centre, neighbours=neighbours, bounds=bounds)

    @classmethod
    def among(cls, options: Sequence[Any], centre: Any) -> Self:
        """Return a choice among listed values, of which `centre` is one."""
        if centre not in options:
            raise ValueError(f"A prior's centre must be among its options, but {centre} is not in {options}.")
        return cls(centre=centre, options=tuple(options))


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")
