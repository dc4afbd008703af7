"""Finds the columns of the training table that a user may expect training to heed, although it does not."""

from orchestrator.data.cells import fold
from orchestrator.data.faults import Faults
from orchestrator.data.row_marks import SPLIT, RowMarks
from orchestrator.data.tables import Table
from orchestrator.recipes.classify.config import Data
from orchestrator.recipes.classify.refusal import Refusal

NOTEWORTHY_COLUMNS = ("weight", "weights", "sample weight", "sample weights", "text pair", "split")


def check(table: Table, data: Data) -> list[str]:
    """Return a warning if the table has such columns. Raises Refusal if one marks some rows as held out."""
    used_columns = [*data.text_columns, data.label]
    noteworthy = set(NOTEWORTHY_COLUMNS) - set(map(fold, [*used_columns, *data.ignore_columns]))
    unused = [name for name in table.columns(used_columns) if fold(name) in noteworthy]
    _refuse_marked_rows(table, RowMarks(unused, [SPLIT]), data)
    if not unused:
        return []
    return [f"{table.name} has columns that training does not use: {', '.join(unused)}."]


def _refuse_marked_rows(table: Table, marks: RowMarks, data: Data) -> None:
    """Raise Refusal if a column marks some rows for training, and others as held out."""
    if not marks.columns:
        return
    for place, cells in table.rows([data.text], optional=list(marks.columns), faults=Faults()):
        marks.see(place, cells)
        for refusal in marks.refusals():
            raise Refusal(refusal, key="data.ignore_columns")
