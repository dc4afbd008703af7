"""Finds the stored trials of `gpt` whose corpus the earlier release (format 1) read differently from this one."""

import itertools
from typing import Any

from orchestrator.data import tables
from orchestrator.outcomes.migrations import misread_tables

SAMPLED_ROWS = 1000  # a corpus's first rows tell the type of its column


def _has_lists(path: str, data_keys: dict[str, Any]) -> bool:
    """Tell whether the table's text column holds lists, mappings or bytes."""
    if tables.suffix(path) not in tables.SUFFIXES:
        return False
    column = data_keys["text"]
    first_rows = itertools.islice(tables.rows(path, [column]), SAMPLED_ROWS)
    return any(isinstance(row[column], list | dict | bytes) for _, row in first_rows)


# A corpus that cannot be checked on this machine is taken to be plain text, so its trials do not count as stale.
ALL = (misread_tables.for_misread_tables("lists in their data were learned as text", _has_lists),)
