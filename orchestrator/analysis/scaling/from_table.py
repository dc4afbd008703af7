"""A ladder from a CSV file, or another table."""

import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.analysis.scaling.fit import FEWEST_SIZES
from orchestrator.analysis.scaling.ladder import LARGEST, Ladder, Run, amount
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.values import format_value
from orchestrator.data import tables
from orchestrator.data.faults import TableError

SUFFIXES = set(tables.SUFFIXES) - {".json"}  # that is a spec


def conditions(given: Sequence[str] | Mapping[str, Any]) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {name: str(value) for name, value in given.items()}
    if wrong := [text for text in given if "=" not in text]:
        raise SpecError(f"Rows are chosen by COLUMN=VALUE, not by {format_value(wrong[0])}.")
    return dict(text.split("=", 1) for text in given)


def _measured(value: Any) -> float:
    """A comma is the decimal mark. NaN for a run that gave nothing."""
    if value is None or str(value).strip().lower() in ("", "-", "na", "n/a", "#n/a", "null", "none"):
        return math.nan
    return float(str(value).replace(",", "."))


def read(
    path: str, size: str | None, tokens: str | None, score: str | None, tuned: Sequence[str], only: Mapping[str, str]
) -> Ladder:
    """`only` keeps the rows that have those values in those columns."""
    size, tokens, score, path = size or "size", tokens or "tokens", score or "loss", os.path.expanduser(path)
    used, runs, lost = [size, tokens, score, *tuned], [], []
    seeds: list[str] = []
    sizes: dict[str, dict[str, set[float]]] = defaultdict(dict)  # for each text in each further column
    try:
        header = tables.columns(path, [*used, *only])
        taken = tables.match_columns(path, header, [*used, *only], []).values()
        others = [x for at, x in enumerate(header) if x and at not in taken and header.count(x) == 1]
        seed = next((x for x in others if x.strip().lower() == "seed"), "")
        for line, row in tables.rows(path, [*used, *only], others):
            if any(not _holds(row[name], value) for name, value in only.items()) or not any(row[x] for x in used):
                continue
            if not math.isfinite(loss := _cell(path, line, score, row[score], is_score=True)):
                lost.append(line)
                continue
            numbers = {name: _cell(path, line, name, row[name]) for name in (size, tokens, *tuned)}
            runs.append(Run(numbers[size], numbers[tokens], loss, {name: numbers[name] for name in tuned}))
            seeds.append(str(row.get(seed)))
            for name in (x for x in others if isinstance(row[x], str) and not _is_numeric(row[x])):
                sizes[name].setdefault(row[name], set()).add(numbers[size])
    except TableError as error:
        advice = " Name others with --size, --tokens and --score." * (error.column in (size, tokens, score))
        raise SpecError(f"{error}{advice}") from None
    if not runs:
        raise SpecError(f"{path} has no row with a finite {score}{' and the values asked for' * bool(only)}.")
    ladder = Ladder(
        os.path.basename(path), score, _over_seeds(runs, seeds) if seed else runs, list(tuned), (size, tokens)
    )
    if lost:
        rows = format_count(len(lost), "row")
        ladder.warnings.append(f"{rows} without a finite {score} did not count, such as line {lost[0]}.")
    for name, by_text in sizes.items() if len(runs) > len(ladder.cells) else ():
        if len(by_text) > 1 and (ladders := [text for text, own in by_text.items() if len(own) >= FEWEST_SIZES]):
            ladder.warnings.append(
                f"The rows differ in {name}, and each size counts at its best one. "
                f"To fit one alone, add {name}={format_value(ladders[0], 40)}."
            )
    return ladder


def _over_seeds(runs: list[Run], seeds: list[str]) -> list[Run]:
    """Rows that differ in their seed count with their mean, as in a sweep, and not with the luckiest."""
    repeats: dict[tuple[float, ...], dict[str, Run]] = defaultdict(dict)
    for run, seed in sorted(zip(runs, seeds, strict=True), key=lambda item: item[0].loss):
        repeats[run.size, run.tokens, *run.settings.values()].setdefault(seed, run)
    groups = [list(by_seed.values()) for by_seed in repeats.values()]
    return [group[0]._replace(loss=statistics.fmean(run.loss for run in group)) for group in groups]


def _is_numeric(text: str) -> bool:
    return bool(re.match(r"\s*[-+]?\.?\d", text))


def _holds(cell: Any, wanted: str) -> bool:
    return str(cell).strip() == wanted.strip() or (amount(cell) or math.nan) == amount(wanted)


def _cell(path: str, line: int, column: str, value: Any, is_score: bool = False) -> float:
    try:
        number = (None if is_score else amount(value)) or _measured(value)
        if 1 / LARGEST < number < LARGEST or (is_score and not number <= 0):
            return int(number) if str(value).strip().isdecimal() else number
    except ValueError:
        pass
    found = "empty" if value is None else f"`{format_value(value, 40)}`"
    raise SpecError(f"{column} is {found}, and a law on log axes needs a number above zero.", f"{path}:{line}")
