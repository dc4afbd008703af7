"""Finds the columns of the training table that a user may expect training to heed, although it does not."""

from orchestrator.data.cells import fold
from orchestrator.data.faults import Faults
from orchestrator.data.tables import Table
from orchestrator.recipes.classify.config import Data
from orchestrator.recipes.classify.labels import label_text
from orchestrator.recipes.classify.refusal import Refusal, yaml_list

NOTEWORTHY_COLUMNS = ("weight", "weights", "sample weight", "sample weights", "text pair", "split")
TRAINING_SPLITS = ("train", "training")
HELD_OUT_SPLITS = ("test", "testing", "validation", "valid", "val", "dev", "eval", "holdout")


def check(table: Table, data: Data) -> list[str]:
    """Return a warning if the table has such columns. Raises Refusal if one marks some rows as held out."""
    used_columns = [*data.text_columns, data.label]
    noteworthy = set(NOTEWORTHY_COLUMNS) - set(map(fold, [*used_columns, *data.ignore_columns]))
    unused = [name for name in table.columns(used_columns) if fold(name) in noteworthy]
    for name in unused:
        if fold(name) == "split":
            _refuse_mixed_splits(table, name, data)
    if not unused:
        return []
    return [f"{table.name} has columns that training does not use: {', '.join(unused)}."]


def _refuse_mixed_splits(table: Table, column: str, data: Data) -> None:
    """Raise Refusal if the column marks some rows for training, and others as held out."""
    has_training_rows = False
    first_held_out = None
    for place, cells in table.rows([data.text], optional=[column], faults=Faults()):
        split = label_text(cells.get(column)).lower()
        if split in TRAINING_SPLITS:
            has_training_rows = True
        elif split in HELD_OUT_SPLITS and first_held_out is None:
            first_held_out = f"{place}: this row's {column} is {split}"
        if has_training_rows and first_held_out:
            raise Refusal(
                f"{first_held_out}, but it would be trained on. Save the splits as files of their own, for data.train "
                f"and data.validation. To ignore the column, set `data.ignore_columns: {yaml_list([column])}`.",
                key="data.ignore_columns",
            )
