"""Runs at several sizes and lengths."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.core.values import is_number
from orchestrator.training.durations import SUFFIXES

# Within these ratios, two are one. A run of so many tokens ends on a whole batch, whose size may be tuned.
SAME_SIZE, SAME_TOKENS = 1.01, 1.05
AMOUNT = re.compile(r"(\d[\d_.]*(?:e[-+]?\d+)?|\.\d+)\s*([kmbt]?)(?:\s*tokens?)?", re.IGNORECASE)
THOUSANDS = re.compile(r"[1-9]\d{0,2}(([,\s']\d{3})+|(\.\d{3}){2,})(?![\d,])")
LARGEST = 1e30


class Run(NamedTuple):
    size: float
    tokens: float
    loss: float  # lower is better
    settings: Mapping[str, float]


@dataclass
class Ladder:
    name: str
    score: str
    runs: list[Run]
    tuned: list[str]
    keys: tuple[str, str]  # where the sizes and the tokens came from
    minimized: bool = True
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def cells(self) -> list[list[Run]]:
        """The runs of each size and length, best first. They all take the size of its first run."""
        sizes, cells = merged((x.size for x in self.runs), SAME_SIZE), dict[tuple[float, float], list[Run]]()
        lengths = {
            size: merged((x.tokens for x in self.runs if sizes[x.size] == size), SAME_TOKENS)
            for size in set(sizes.values())
        }
        for run in sorted(self.runs, key=lambda x: x.loss):
            size = sizes[run.size]
            cells.setdefault((size, lengths[size][run.tokens]), []).append(run._replace(size=size))
        return [cells[key] for key in sorted(cells)]

    @cached_property
    def sizes(self) -> list[float]:
        return sorted({cell[0].size for cell in self.cells})


def merged(values: Iterable[float], ratio: float) -> dict[float, float]:
    """Each value, mapped to the least of those that count as the same."""
    found, first = {}, 0.0
    for value in sorted(set(values)):
        found[value] = first = first if value <= first * ratio else value
    return found


def amount(value: Any) -> float | None:
    """A count above zero, also as people write one: 190M, 1.3e9, 4,096 or `2B tokens`."""
    if isinstance(value, str) and (grouped := THOUSANDS.match(value.strip())):
        value = re.sub(r"\D", "", grouped[0]) + value.strip()[grouped.end() :]
    if isinstance(value, str) and (match := AMOUNT.fullmatch(value.strip())):
        try:
            value = float(match[1]) * SUFFIXES[match[2].lower()]
        except ValueError:
            return None
    return float(value) if is_number(value) and 1 / LARGEST < value < LARGEST else None
