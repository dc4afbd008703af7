"""Holds a ladder, which is a set of runs at several model sizes and training lengths."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.core.formatting import format_magnitude
from orchestrator.core.values import is_number
from orchestrator.training.durations import SUFFIXES

SAME_SIZE_RATIO = 1.01  # sizes within this ratio count as one
SAME_TOKENS_RATIO = 1.05  # the same for tokens. It is wider, since a run ends on a whole batch, whose size may be tuned
LARGEST_AMOUNT = 1e30
AMOUNT = re.compile(r"(\d[\d_.]*(?:e[-+]?\d+)?|\.\d+)\s*([kmbt]?)(?:\s*tokens?)?", re.IGNORECASE)
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(([,\s']\d{3})+|(\.\d{3}){2,})(?![\d,])")  # 4,096 or 1.300.000


class Run(NamedTuple):
    """One whole training run. The field names are keys of the JSON of `sweep fit`."""

    size: float
    tokens: float
    loss: float  # lower is better
    settings: Mapping[str, float]  # its values for the keys that may get a law


@dataclass
class Ladder:
    """The runs to which scaling laws are fitted."""

    name: str  # of the sweep or the file
    score: str  # the name of the metric or the column that gave the losses
    runs: list[Run]
    tuned: list[str]  # the keys of the settings that get a law
    keys: tuple[str, str]  # the key, metric or column that gave the sizes, and the one that gave the tokens
    minimized: bool = True  # if not, each loss is the negative of the score
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def cells(self) -> list[list[Run]]:
        """The runs grouped by size and length, with the smallest group first and the best run first in each.

        Sizes that count as the same are all replaced by the least of them.
        """
        merged_size = merge_near_values((run.size for run in self.runs), SAME_SIZE_RATIO)
        runs_by_size: dict[float, list[Run]] = {}
        for run in sorted(self.runs, key=lambda run: run.loss):
            size = merged_size[run.size]
            runs_by_size.setdefault(size, []).append(run._replace(size=size))

        cells: dict[tuple[float, float], list[Run]] = {}
        for size, runs in runs_by_size.items():
            merged_tokens = merge_near_values((run.tokens for run in runs), SAME_TOKENS_RATIO)
            for run in runs:
                cells.setdefault((size, merged_tokens[run.tokens]), []).append(run)
        return [cells[size_and_tokens] for size_and_tokens in sorted(cells)]

    @property
    def best_runs(self) -> list[Run]:
        """The best run of each cell."""
        return [cell[0] for cell in self.cells]

    @cached_property
    def sizes(self) -> list[float]:
        """The distinct sizes, the smallest first."""
        return sorted({run.size for run in self.best_runs})


def describe_run_size(size: float, tokens: float) -> str:
    """Return a text such as "size 1.3B with 26B tokens"."""
    return f"size {format_magnitude(size)} with {format_magnitude(tokens)} tokens"


def merge_near_values(values: Iterable[float], ratio: float) -> dict[float, float]:
    """Map each value to the least value of its cluster. A cluster reaches up to `ratio` times its least value."""
    merged = {}
    cluster_start = 0.0
    for value in sorted(set(values)):
        in_cluster = value <= cluster_start * ratio
        if not in_cluster:
            cluster_start = value
        merged[value] = cluster_start
    return merged


def amount(value: Any) -> float | None:
    """Return a count above zero from a number, or from text such as 190M, 1.3e9, 4,096 or `2B tokens`.

    Any other value gives None.
    """
    number: Any = _parse_amount(value) if isinstance(value, str) else value
    if is_number(number) and 1 / LARGEST_AMOUNT < number < LARGEST_AMOUNT:
        return float(number)
    return None


def _parse_amount(text: str) -> float | None:
    """Return the number that a text stands for, or None. It may have thousands separators and a suffix such as M."""
    text = text.strip()
    grouped = GROUPED_DIGITS.match(text)
    if grouped:
        text = re.sub(r"\D", "", grouped[0]) + text[grouped.end() :]
    match = AMOUNT.fullmatch(text)
    if not match:
        return None
    digits, suffix = match.groups()
    try:
        return float(digits) * SUFFIXES[suffix.lower()]
    except ValueError:  # such as 1.2.3
        return None
