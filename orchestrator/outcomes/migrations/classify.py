"""Finds the stored trials of `classify` whose tables or saved model an earlier release read differently."""

from typing import Any

from orchestrator.data import tables
from orchestrator.data.cells import collection
from orchestrator.outcomes.migrations import classify_rereading, misread_tables
from orchestrator.outcomes.migrations.correction import Correction, has_trained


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
    Correction(
        summary="copies of a text could be both trained on and scored",
        affects=has_trained,
        shown_by=classify_rereading.scored_other_rows,
    ),
    Correction(
        summary="the model that they started from lost its head, its order of classes or its length",
        affects=has_trained,
        shown_by=classify_rereading.started_from_other_model,
    ),
    Correction(
        summary="rows were left out for a label that differs from a declared class only in case or spaces",
        affects=has_trained,
        shown_by=classify_rereading.skipped_other_spellings,
    ),
)
