"""Which tables the first release read in another way than this one."""

import itertools
from collections import Counter
from typing import Any

from orchestrator.data import json_rows, tables
from orchestrator.data.cells import fold, structure
from orchestrator.data.faults import refusing
from orchestrator.outcomes.migrations import misread_tables
from orchestrator.recipes.chat import conversations, messages
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.turns import Record

NOT_LEARNED = ("system", "user", "human")
HEADER_ROWS = 100  # of a JSON file, from which that release took the columns


def _was_misread(path: str, keys: dict[str, Any]) -> bool:
    data, differs = Data.model_validate(keys), False
    named = [] if data.messages else [*data.prompt, data.answer]

    def look(record: Record) -> None:
        nonlocal differs
        differs |= not record.turns or not all(turn.is_plain and turn.learned for turn in record.turns)

    reading = conversations.read(tables.Files(path), data, "validation", look)
    if differs or reading.has_failed:
        return True
    beside = [data.system] if data.messages and data.system else []
    for _, cells in tables.rows(path, [], [*named, *beside, *filter(None, [data.messages])]):
        if any(cells.get(x) for x in beside) or any(_is_not_text(cells.get(name)) for name in named):
            return True
        if data.messages and any(_has_weight(message) for message in structure(cells[data.messages])):
            return True
    if tables.suffix(path) not in json_rows.SUFFIXES:
        return False
    early = {name for _, row in itertools.islice(json_rows.rows(path, refusing(path)), HEADER_ROWS) for name in row}
    spellings = Counter(map(fold, reading.columns))  # of a key that is spelled in several ways, it read one
    late = {name for name, count in spellings.items() if count > 1} | spellings.keys() - set(map(fold, early))
    return not late.isdisjoint(fold(name) for name in (*named, data.system, data.parent_id) if name)


def _is_not_text(cell: Any) -> bool:
    return isinstance(cell, list | dict | bytes) or (
        isinstance(structure(cell), list) and messages.is_messages(structure(cell))
    )


def _has_weight(message: Any) -> bool:
    """A last answer of weight 0 has left no turn to show it."""
    return (
        isinstance(message, dict)
        and message.get("role", message.get("from")) not in NOT_LEARNED
        and any(message.get(key) == 0 for key in messages.WEIGHTS)
    )


ALL = misread_tables.correction("parts of their conversations were dropped, or learned as JSON text", _was_misread)
