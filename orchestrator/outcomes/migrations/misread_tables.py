"""Finds the stored trials whose tables the earlier release (format 1) misread, by reading those tables again."""

import functools
import json
from collections.abc import Callable
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.trial_record import TrialRecord
from orchestrator.data import json_rows
from orchestrator.outcomes.migrations.correction import Correction, Evidence, has_trained

MisreadTest = Callable[[str, dict[str, Any]], bool]  # is given one file's path, and the trial's other `data` keys


def for_misread_tables(summary: str, was_misread: MisreadTest) -> Correction:
    """Return a correction that affects the trials with a table on this machine for which `was_misread` holds.

    `summary` says in the warning what went wrong. A table that today's reader refuses counts as misread.
    """

    @functools.cache
    def file_was_misread(path: str, _content_hash: str, data_keys_json: str) -> bool:
        """Test one file. The hash only keys the cache, and the keys come as JSON so that they can be hashed."""
        try:
            # Format 1 dropped rows such as `null` or `[]`. That did no harm, since they held nothing to learn.
            with json_rows.skipping_falsy_rows():
                return was_misread(path, json.loads(data_keys_json))
        except (TrialError, ValueError):  # the file is refused now
            return True

    def has_misread_table(record: TrialRecord, evidence: Evidence) -> bool:
        data_keys = {
            name: value for name, value in record.config["data"].items() if name not in ("train", "validation")
        }
        for key in _table_keys(record):
            path = evidence.file(key)
            if path and file_was_misread(path, record.inputs[key], json.dumps(data_keys)):
                return True
        return False

    return Correction(summary=summary, affects=has_trained, shown_by=has_misread_table)


def for_unavailable_tables() -> Correction:
    """Return a correction that affects the trials with a table that is not on this machine, or has changed since.

    Such a table cannot be checked, so it is assumed to have been misread.
    """
    return Correction(
        summary="some kinds of table were misread, and theirs is not on this machine to be checked",
        affects=has_trained,
        shown_by=_has_unavailable_table,
    )


def _has_unavailable_table(record: TrialRecord, evidence: Evidence) -> bool:
    return not all(evidence.file(key) for key in _table_keys(record))


def _table_keys(record: TrialRecord) -> list[str]:
    """Return the dotted keys that name the trial's tables."""
    has_validation_table = record.config.get("data", {}).get("validation")
    return ["data.train", "data.validation"] if has_validation_table else ["data.train"]
