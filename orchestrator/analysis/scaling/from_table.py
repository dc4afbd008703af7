"""Reads a ladder, which is a set of runs at several model sizes and lengths, from a CSV file or another table."""

import math
import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator.analysis.scaling.fit import FEWEST_SIZES
from orchestrator.analysis.scaling.ladder import LARGEST_AMOUNT, Ladder, Run, amount
from orchestrator.core.errors import SpecError
from orchestrator.core.formatting import format_count
from orchestrator.core.values import format_value
from orchestrator.data import tables
from orchestrator.data.faults import TableError

SUFFIXES = set(tables.SUFFIXES) - {".json"}  # a JSON file is taken for a spec
MISSING_VALUES = ("", "-", "na", "n/a", "#n/a", "null", "none")
STARTS_LIKE_A_NUMBER = re.compile(r"\s*[-+]?\.?\d")
MAX_VALUE_LENGTH = 40  # characters of a cell that a message shows


class _Columns(NamedTuple):
    """The names of the columns that a ladder is read from."""

    size: str
    tokens: str
    score: str
    tuned: Sequence[str]


class _RunRow(NamedTuple):
    """A row of the table that gave a run."""

    run: Run
    seed: str
    labels: dict[str, str]  # the text in each further column that holds no number, such as the name of a corpus


class _ParsedTable(NamedTuple):
    """The rows of a table that were asked for."""

    rows: list[_RunRow]
    unscored_lines: list[int]  # the rows without a finite score
    has_seeds: bool


def conditions(given: Sequence[str] | Mapping[str, Any]) -> dict[str, str]:
    """Return the text that each column must hold for a row to be kept, from a mapping or a list of COLUMN=VALUE."""
    if isinstance(given, Mapping):
        return {column: str(value) for column, value in given.items()}
    wanted = {}
    for text in given:
        column, equals_sign, value = text.partition("=")
        if not equals_sign:
            raise SpecError(f"Rows are chosen by COLUMN=VALUE, not by {format_value(text)}.")
        wanted[column] = value
    return wanted


def read(
    path: str, size: str | None, tokens: str | None, score: str | None, tuned: Sequence[str], only: Mapping[str, str]
) -> Ladder:
    """Return the ladder of a table that has one run in each row. Raises SpecError for a bad cell or no usable row.

    Args:
        size: The column with the sizes, by default `size`.
        tokens: The column with the tokens, by default `tokens`.
        score: The column with the losses, by default `loss`.
        tuned: The columns of the settings to fit a law for.
        only: Keep only the rows that have these values in these columns.
    """
    path = os.path.expanduser(path)
    columns = _Columns(size=size or "size", tokens=tokens or "tokens", score=score or "loss", tuned=tuned)
    try:
        table = _parse(path, columns, only)
    except TableError as error:
        has_option = error.column in (columns.size, columns.tokens, columns.score)
        advice = " Name others with --size, --tokens and --score." if has_option else ""
        raise SpecError(f"{error}{advice}") from None
    if not table.rows:
        condition = " and the values asked for" if only else ""
        raise SpecError(f"{path} has no row with a finite {columns.score}{condition}.")

    ladder = Ladder(
        name=os.path.basename(path),
        score=columns.score,
        runs=_means_over_seeds(table.rows) if table.has_seeds else [row.run for row in table.rows],
        tuned=list(tuned),
        keys=(columns.size, columns.tokens),
    )
    if table.unscored_lines:
        rows = format_count(len(table.unscored_lines), "row")
        example = table.unscored_lines[0]
        ladder.warnings.append(f"{rows} without a finite {columns.score} did not count, such as line {example}.")
    some_cell_has_several_rows = len(table.rows) > len(ladder.cells)
    if some_cell_has_several_rows:
        ladder.warnings += _mixed_label_warnings(table.rows)
    return ladder


def _parse(path: str, columns: _Columns, only: Mapping[str, str]) -> _ParsedTable:
    """Read the rows that meet the conditions in `only`, and skip the blank ones."""
    run_columns = [columns.size, columns.tokens, columns.score, *columns.tuned]
    required_columns = [*run_columns, *only]
    further_columns = _further_columns(path, required_columns)
    seed_column = next((name for name in further_columns if name.strip().lower() == "seed"), "")
    rows = []
    unscored_lines = []
    for line, cells in tables.rows(path, required_columns, further_columns):
        is_wanted = all(_matches(cells[column], value) for column, value in only.items())
        if not is_wanted or not any(cells[column] for column in run_columns):
            continue
        run = _parse_run(cells, columns, place=f"{path}:{line}")
        if run is None:
            unscored_lines.append(line)
            continue
        labels = {column: cells[column] for column in further_columns if _is_label(cells[column])}
        rows.append(_RunRow(run=run, seed=str(cells.get(seed_column)), labels=labels))
    return _ParsedTable(rows=rows, unscored_lines=unscored_lines, has_seeds=bool(seed_column))


def _further_columns(path: str, required_columns: list[str]) -> list[str]:
    """Return the names of the table's other columns, without those whose name is empty or occurs twice."""
    header = tables.columns(path, required_columns)
    required_positions = tables.match_columns(path, header, required_columns, []).values()
    return [
        name
        for position, name in enumerate(header)
        if name and position not in required_positions and header.count(name) == 1
    ]


def _matches(cell: object, wanted: str) -> bool:
    """Tell whether a cell holds the wanted value: as the same text, or as the same amount, such as 1M and 1e6."""
    if str(cell).strip() == wanted.strip():
        return True
    cell_amount = amount(cell)
    return cell_amount is not None and cell_amount == amount(wanted)


def _is_label(cell: object) -> bool:
    return isinstance(cell, str) and not STARTS_LIKE_A_NUMBER.match(cell)


def _parse_run(cells: Mapping[str, Any], columns: _Columns, place: str) -> Run | None:
    """Return the run in one row, or None if it has no finite score.

    A bad cell raises SpecError, which names `place`: the row's file and line.
    """
    score_cell = cells[columns.score]
    loss = _parse_decimal(score_cell)
    if loss is None or loss <= 0:
        raise _not_a_positive_number(columns.score, score_cell, place)
    if not math.isfinite(loss):
        return None
    return Run(
        size=_parse_positive(cells, columns.size, place),
        tokens=_parse_positive(cells, columns.tokens, place),
        loss=_keep_integer(score_cell, loss),
        settings={column: _parse_positive(cells, column, place) for column in columns.tuned},
    )


def _parse_positive(cells: Mapping[str, Any], column: str, place: str) -> float:
    """Return the number above zero in one cell, which may be written as 190M or 0,001. Raises SpecError otherwise."""
    cell = cells[column]
    number = amount(cell)
    if number is None:
        number = _parse_decimal(cell)
    if number is None or not 1 / LARGEST_AMOUNT < number < LARGEST_AMOUNT:
        raise _not_a_positive_number(column, cell, place)
    return _keep_integer(cell, number)


def _parse_decimal(cell: object) -> float | None:
    """Return a cell's number, NaN if it marks a missing value, or None for other text. A comma is a decimal mark."""
    if cell is None or str(cell).strip().lower() in MISSING_VALUES:
        return math.nan
    try:
        return float(str(cell).replace(",", "."))
    except ValueError:
        return None


def _keep_integer(cell: object, number: float) -> float:
    """Return a cell's number as an int if it was written as one, so that a law predicts whole batch sizes."""
    return int(number) if str(cell).strip().isdecimal() else number


def _not_a_positive_number(column: str, cell: object, place: str) -> SpecError:
    content = "empty" if cell is None else f"`{format_value(cell, MAX_VALUE_LENGTH)}`"
    return SpecError(f"{column} is {content}, and a law on log axes needs a number above zero.", place)


def _means_over_seeds(rows: list[_RunRow]) -> list[Run]:
    """Merge the rows that differ only in their seed into one run with their mean loss, as a sweep does.

    Otherwise the luckiest seed would count. Of several rows with the same seed, the best one counts.
    """
    repeats: dict[tuple[float, ...], dict[str, Run]] = {}
    for row in sorted(rows, key=lambda row: row.run.loss):
        configuration = (row.run.size, row.run.tokens, *row.run.settings.values())
        repeats.setdefault(configuration, {}).setdefault(row.seed, row.run)
    merged = []
    for run_by_seed in repeats.values():
        runs = list(run_by_seed.values())
        merged.append(runs[0]._replace(loss=statistics.fmean(run.loss for run in runs)))
    return merged


def _mixed_label_warnings(rows: list[_RunRow]) -> Iterator[str]:
    """Warn of each text column, such as a corpus's name, whose different values are mixed in one fit.

    The warning suggests fitting one value alone, so it is given only if some value has enough sizes for that.
    """
    sizes_by_column: dict[str, dict[str, set[float]]] = {}
    for row in rows:
        for column, label in row.labels.items():
            sizes_by_column.setdefault(column, {}).setdefault(label, set()).add(row.run.size)
    for column, sizes_by_label in sizes_by_column.items():
        fittable_labels = [label for label, sizes in sizes_by_label.items() if len(sizes) >= FEWEST_SIZES]
        if len(sizes_by_label) > 1 and fittable_labels:
            yield (
                f"The rows differ in {column}, and each size counts at its best one. "
                f"To fit one alone, add {column}={format_value(fittable_labels[0], MAX_VALUE_LENGTH)}."
            )
