"""Which tables the first release read in another way than this one."""

from typing import Any

from orchestrator.data import tables
from orchestrator.data.cells import collection
from orchestrator.outcomes.migrations import misread_tables


def _was_misread(path: str, keys: dict[str, Any]) -> bool:
    label, texts = keys["label"], [keys["text"], *filter(None, [keys["text_pair"]])]
    for _, cells in tables.rows(path, [label, *texts]):
        if any(isinstance(cell, list | dict | bytes) or cell != cell for cell in cells.values()):
            return True
        if isinstance(collection(cells[label]), list) and cells[label] not in (keys["labels"] or ()):
            return True
    return False


ALL = misread_tables.correction("lists in their data were learned as classes, or as text", _was_misread)
