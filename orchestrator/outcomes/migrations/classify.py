"""Finds the stored trials of `classify` whose tables the earlier release (format 1) read differently from this one."""

from typing import Any

from orchestrator.data import tables
from orchestrator.data.cells import collection
from orchestrator.outcomes.migrations import misread_tables


def _was_misread(path: str, data_keys: dict[str, Any]) -> bool:
    """Tell whether the table has a text or a label that is a list, a mapping, bytes or NaN.

    A label that is a list saved as text counts too, unless `data.labels` names that text as a class. `data_keys` is the
    trial's `data` section.
    """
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
