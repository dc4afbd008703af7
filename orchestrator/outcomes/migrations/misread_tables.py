"""Finds the stored trials whose tables an earlier release misread, by reading those again."""

import functools
import json
from collections.abc import Callable
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.migrations.correction import Correction, Evidence

Test = Callable[[str, dict[str, Any]], bool]  # of one file, with the trial's `data` keys


def correction(summary: str, was_misread: Test) -> tuple[Correction, Correction]:
    """One for trials whose data shows the fault, and one for those whose data is not at hand to clear them."""

    @functools.cache
    def shows(path: str, _content: str, keys: str) -> bool:
        try:
            return was_misread(path, json.loads(keys))
        except (TrialError, ValueError):  # it is refused now
            return True

    def misread(record: TrialRecord, evidence: Evidence) -> bool:
        keys = json.dumps({name: x for name, x in record.config["data"].items() if name not in ("train", "validation")})
        return any(shows(path, record.inputs[key], keys) for key in _tables(record) if (path := evidence.file(key)))

    def unknown(record: TrialRecord, evidence: Evidence) -> bool:
        return not all(map(evidence.file, _tables(record)))

    perhaps = "some kinds of table were misread, and theirs is not on this machine to be checked"
    return Correction(summary, _has_trained, misread), Correction(perhaps, _has_trained, shown_by=unknown)


def _has_trained(record: TrialRecord) -> bool:
    return bool(record.reports or record.step)


def _tables(record: TrialRecord) -> list[str]:
    data = record.config.get("data", {})
    return ["data.train", *["data.validation"] * bool(data.get("validation"))]
