"""The axes of a stored spec. They are read from plain data, so a sweep's folder is enough."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.core.values import exact_json, is_number

WIDE = 20  # listed numbers that span this ratio are drawn on a log scale


@dataclass(frozen=True)
class Dimension:
    key: str
    form: str  # grid, choice, or a distribution
    values: list[Any]  # the options, the names of the variants, or the distribution's two numbers
    step: float | None
    label: bool  # whether the key only names a variant
    path: tuple[tuple[str, str], ...]  # the label and the name of each variant above it
    compared: bool  # whether it makes cells, as opposed to being searched

    @property
    def listed(self) -> bool:
        return self.form in ("grid", "choice")

    @property
    def varies(self) -> bool:
        return not self.listed or len(self.values) > 1

    @property
    def numeric(self) -> bool:
        return not self.label and all(map(is_number, self.values))

    @property
    def log(self) -> bool:
        if not self.listed:
            return self.form.startswith("log")
        return self.numeric and 0 < WIDE * min(self.values) <= max(self.values)

    def applies(self, params: Mapping[str, Any]) -> bool:
        return self.key in params and all(params.get(label) == name for label, name in self.path)


def dimensions(
    space: Mapping[str, Any], path: tuple[tuple[str, str], ...] = (), compared: bool = True
) -> Iterator[Dimension]:
    for key, written in space.items():
        axis: dict[str, Any] = {"grid": written} if isinstance(written, list) else written
        form = next(name for name in axis if name not in ("step", "weights"))
        body, makes_cells = axis[form], compared and form == "grid"
        yield Dimension(key, form, list(body), axis.get("step"), isinstance(body, dict), path, makes_cells)
        for name, inner in body.items() if isinstance(body, dict) else ():
            yield from dimensions(inner, (*path, (key, name)), makes_cells)


def distinct(values: list[Any]) -> list[Any]:
    """Each value once, also those that cannot be hashed."""
    return list({exact_json(value): value for value in values}.values())
