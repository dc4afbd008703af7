"""Prepares the table of all trials at the end of the report, which the page's script sorts and filters."""

from typing import TypedDict

from orchestrator.core.error_text import error_summary
from orchestrator.core.values import format_value, is_number
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.reporting import tabular

HIDDEN_COLUMNS = ("attempts", "device", "precision", "checkpoint", "mlflow_run_id")
FIRST_COLUMNS = ("rank", "id", "state", "score")
MAX_CELL_LENGTH = 300  # characters


class TrialTable(TypedDict):
    """The table as the page's script reads it. Each cell is a number, a text or None."""

    header: list[str]
    rows: list[list[object]]


def trial_table(outcome: SweepOutcome) -> TrialTable:
    """Return the columns of `--csv` for every trial, without those that are empty or of little use on a page."""
    columns = tabular.columns(outcome)
    has_one_objective = len(outcome.objectives) == 1
    hidden = set(HIDDEN_COLUMNS)
    if has_one_objective:  # the column of the score takes the metric's name, and stands in for the metric's own
        hidden.add(outcome.metrics[0])
    if not outcome.stale:
        hidden.add("stale")
    filled = [name for name, cells in columns.items() if any(cell is not None for cell in cells)]
    names = [name for name in filled if name not in hidden]
    # The objectives stand beside the state, where they are seen without scrolling.
    names.sort(key=lambda name: name not in (*FIRST_COLUMNS, *outcome.metrics))

    header = [outcome.metrics[0] if name == "score" and has_one_objective else name for name in names]
    rows = [[_cell(name, columns[name][index]) for name in names] for index in range(len(outcome.ranking.order))]
    return TrialTable(header=header, rows=rows)


def _cell(column: str, value: object) -> object:
    """Return a number or None as it is, and anything else as short text. An error is cut down to its summary."""
    if value is None or is_number(value):
        return value
    if column == "error" and isinstance(value, str):
        value = error_summary(value)
    return format_value(value, MAX_CELL_LENGTH)
