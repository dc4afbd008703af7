"""Finds the stored trials of `chat` whose tables or model an earlier release read differently from this one."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.data import json_rows, tables
from orchestrator.data.cells import fold, structure
from orchestrator.data.faults import refusing
from orchestrator.outcomes.migrations import chat_rereading, misread_tables
from orchestrator.outcomes.migrations.correction import Correction, has_trained
from orchestrator.recipes.chat import conversations, messages
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.chat.turns import Record

UNLEARNED_ROLES = ("system", "user", "human")
HEADER_ROWS = 100  # format 1 took a JSON file's columns from this many rows


def _was_misread(path: str, data_keys: dict[str, Any]) -> bool:
    """Tell whether format 1, which knew only plain prompts and answers, would have misread this table.

    A table that today's reader refuses counts as misread. `data_keys` is the trial's `data` section.
    """
    data = Data.model_validate(data_keys)
    all_turns_are_plain = True

    def inspect_row(record: Record) -> None:
        nonlocal all_turns_are_plain
        if not record.turns or not all(turn.is_plain and turn.learned for turn in record.turns):
            all_turns_are_plain = False

    reading = conversations.read(tables.Files(path), data, "validation", inspect_row)
    if reading.has_failed or not all_turns_are_plain:
        return True
    return _has_misread_cell(path, data) or _has_missed_json_key(path, data, reading.columns)


def _has_misread_cell(path: str, data: Data) -> bool:
    """Tell whether a row's raw cells hold something that format 1 misread, and that its parsed turns do not show.

    That is a prompt or an answer that is no plain text, a system column beside a list of messages, or a weight of 0.
    """
    if not data.messages:
        rows = tables.rows(path, required=[], optional=[*data.prompt, data.answer])
        return any(_is_not_text(cell) for _, cells in rows for cell in cells.values())
    columns = [data.system, data.messages] if data.system else [data.messages]
    for _, cells in tables.rows(path, required=[], optional=columns):
        if data.system and cells.get(data.system):
            return True
        if any(_is_answer_of_weight_zero(message) for message in structure(cells[data.messages])):
            return True
    return False


def _has_missed_json_key(path: str, data: Data, columns: Sequence[str]) -> bool:
    """Tell whether a JSON file has a key that the trial uses and that format 1 did not find in every row.

    Format 1 missed keys that first appear after HEADER_ROWS rows, and all but one spelling of a key that has several.
    `columns` are the keys that today's reader finds. `fold` makes the spellings of one key compare equal.
    """
    if tables.suffix(path) not in json_rows.SUFFIXES:
        return False
    first_rows = itertools.islice(json_rows.rows(path, refusing(path)), HEADER_ROWS)
    early_keys = {fold(key) for _, row in first_rows for key in row}
    spelling_counts = Counter(map(fold, columns))
    missed_keys = {key for key, count in spelling_counts.items() if count > 1 or key not in early_keys}
    used_columns = [data.system, data.parent_id]
    if not data.messages:
        used_columns += [*data.prompt, data.answer]
    return any(fold(name) in missed_keys for name in used_columns if name)


def _is_not_text(cell: object) -> bool:
    """Tell whether a cell is a list, a mapping, bytes, or a list of messages that was saved as text."""
    if isinstance(cell, list | dict | bytes):
        return True
    parsed = structure(cell)
    return isinstance(parsed, list) and messages.is_messages(parsed)


def _is_answer_of_weight_zero(message: object) -> bool:
    """Tell whether a raw message is an answer with a weight of 0, which must not be learned.

    Such an answer at the end of a conversation gives no parsed turn, so only the raw message shows it.
    """
    if not isinstance(message, dict) or message.get("role", message.get("from")) in UNLEARNED_ROLES:
        return False
    return any(message.get(key) == 0 for key in messages.WEIGHT_KEYS)


ALL = (
    misread_tables.for_misread_tables(
        "parts of their conversations were dropped, or learned as JSON text", _was_misread
    ),
    misread_tables.for_unavailable_tables(),
    Correction(
        summary="examples that fit the model were cut, or lost their system text",
        affects=has_trained,
        shown_by=chat_rereading.was_cut_differently,
    ),
    Correction(
        summary="copies of a conversation could be both trained on and scored",
        affects=has_trained,
        shown_by=chat_rereading.scored_other_rows,
    ),
    Correction(
        summary="their texts did not begin with exactly one BOS",
        affects=has_trained,
        shown_by=chat_rereading.began_with_other_tokens,
    ),
    Correction(
        summary="their models could not learn a special token, or would not stop after an answer",
        affects=has_trained,
        shown_by=chat_rereading.could_not_stop,
    ),
    Correction(
        summary="the adapter that they started from lost its scale",
        affects=has_trained,
        shown_by=chat_rereading.loaded_other_adapter,
    ),
)
