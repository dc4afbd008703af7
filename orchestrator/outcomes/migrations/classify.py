"""Finds the stored trials of `classify` whose tables format 1 read in another way."""

from typing import Any

from orchestrator.data import tables
from orchestrator.data.cells import collection
from orchestrator.outcomes.migrations import misread_tables


def _was_misread(path: str, data_keys: dict[str, Any]) -> bool:
    """Tell whether the table has a text or a label that is a list, a mapping, bytes or NaN."""
    label_column = data_keys["label"]
    columns = [label_column, data_keys["text"]]
    if data_keys["text_pair"]:
        columns.append(data_keys["text_pair"])
    for _, cells in tables.rows(path, columns):
        if any(isinstance(cell, list | dict | bytes) or _is_nan(cell) for cell in cells.values()):
            return True
        label = cells[label_column]
        is_list_saved_as_text = isinstance(collection(label), list)
        if is_list_saved_as_text and label not in (data_keys["labels"] or ()):
            return True
    return False


def _is_nan(cell: object) -> bool:
    return cell != cell


ALL = (
    misread_tables.for_misread_tables("lists in their data were learned as classes, or as text", _was_misread),
    misread_tables.for_unavailable_tables(),
)
