"""Lays out a sweep's trials as one flat table, for pandas and for spreadsheets."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import documents

if TYPE_CHECKING:
    import pandas

Columns = dict[str, Sequence[object]]  # by name, each with one value for each trial

LAST_COLUMNS = ("seconds", "attempts", "device", "precision", "checkpoint", "mlflow_run_id", "error", "stale")
FORMULA_STARTS = ("=", "+", "-", "@")
BYTE_ORDER_MARK = "\ufeff"


def columns(outcome: SweepOutcome) -> Columns:
    """Return the table's columns, with the best trial first in each.

    An axis or a metric whose name is taken by another column gets a prefix, such as `metric:`.
    """
    trials = documents.trial_rows(outcome)
    has_one_objective = len(outcome.objectives) == 1
    table: Columns = {
        "rank": [rank for block in outcome.ranking.within_blocks for rank in range(1, len(block.order) + 1)]
    }
    table |= _fields(trials, ["id", "state"])
    if has_one_objective:
        table |= _fields(trials, ["score"])
    table |= _fields(trials, ["step", "seed"])
    for name in ("fold", "feasible"):
        if any(name in trial for trial in trials):
            table[name] = [trial.get(name) for trial in trials]
    if not has_one_objective:
        front_ids = set(outcome.pareto)
        table["pareto"] = [trial["id"] in front_ids for trial in trials]
    elif outcome.replicates:
        table |= _mean_columns(outcome, trials)

    # The seed has its column already, also where it is an axis.
    _add_named_values(table, [trial["params"] for trial in trials], prefix="param:", skip="seed")
    _add_named_values(table, [trial.get("borrowed", {}) for trial in trials], prefix="borrowed:", skip="seed")
    _add_named_values(table, [trial["metrics"] for trial in trials], prefix="metric:")
    table |= _fields(trials, LAST_COLUMNS)
    if any("changes" in trial for trial in trials):
        table["changes"] = [trial.get("changes") for trial in trials]
    return table


def _fields(trials: Sequence[Mapping[str, object]], names: Sequence[str]) -> Columns:
    """Return a column for each of these fields of the trials' rows."""
    return {name: [trial[name] for trial in trials] for name in names}


def _mean_columns(outcome: SweepOutcome, trials: list[documents.TrialRow]) -> Columns:
    """Return the columns with the mean score of each trial's configuration, and with the bounds of its interval."""
    group_by_trial = {trial_id: group for group in documents.group_rows(outcome) for trial_id in group["trials"]}
    groups = [group_by_trial[trial["id"]] for trial in trials]
    intervals = [group["interval"] for group in groups]
    return {
        "mean": [group["mean"] for group in groups],
        "interval_low": [interval[0] if interval else None for interval in intervals],
        "interval_high": [interval[1] if interval else None for interval in intervals],
    }


def _add_named_values(
    table: Columns, mappings: Sequence[Mapping[str, object]], prefix: str, skip: str | None = None
) -> None:
    """Add a column to `table` for each key in `mappings` except `skip`, where each trial has one mapping.

    A key gets the prefix if its name is taken, by a column so far or by one of those that `columns` adds last.
    """
    for key in dict.fromkeys(key for mapping in mappings for key in mapping):
        if key == skip:
            continue
        is_taken = key in table or key in LAST_COLUMNS or key == "changes"
        name = prefix + key if is_taken else key
        table[name] = [mapping.get(key) for mapping in mappings]


def _rows(table: Columns) -> list[list[object]]:
    return [list(row) for row in zip(*table.values(), strict=True)]


def frame(outcome: SweepOutcome) -> "pandas.DataFrame":
    """Return the table as a DataFrame."""
    import pandas

    table = columns(outcome)
    return pandas.DataFrame(_rows(table), columns=list(table))


def curves(outcome: SweepOutcome) -> "pandas.DataFrame":
    """Return a DataFrame with one row for each metric of each report of each trial."""
    import pandas

    rows = [
        (scored.trial.id, report.step, metric, value)
        for scored in outcome.ranking.order
        for report in scored.trial.reports
        for metric, value in report.metrics.items()
    ]
    return pandas.DataFrame(rows, columns=["id", "step", "metric", "value"])


def to_csv(outcome: SweepOutcome) -> str:
    """Return the table as CSV that is safe to open in a spreadsheet."""
    table = columns(outcome)
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow([_spreadsheet_cell(name) for name in table])
    for row in _rows(table):
        writer.writerow([_spreadsheet_cell(value) for value in row])
    text = stream.getvalue()
    return text if text.isascii() else BYTE_ORDER_MARK + text  # without the mark, Excel does not read UTF-8


def _spreadsheet_cell(value: object) -> object:
    """Return a value as it is written to CSV. Lists, mappings and booleans become JSON.

    A spreadsheet runs text that starts like a formula, so such text gets an apostrophe in front.
    """
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (value.lstrip().startswith(FORMULA_STARTS) or value.startswith(("\t", "\r"))):
        return "'" + value
    return value
