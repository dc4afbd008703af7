"""Checks a trial's data before it runs, where the files are on this machine.

Data on the hub or on S3 is checked in the same way by the first trial that reads it.
"""

import functools
from typing import NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level
from orchestrator.data import tables
from orchestrator.recipes.chat import conversations, splits
from orchestrator.recipes.chat.sections import Data


class DataSummary(NamedTuple):
    """The faults of the local data and, if all of it could be read, the size and columns of the validation split."""

    findings: tuple[Finding, ...] = ()
    validation_examples: int | None = None
    validation_columns: tuple[str, ...] = ()


class _LocalSplit(NamedTuple):
    name: str
    files: tuple[tables.LocalFile, ...]


def summarize(data: Data) -> DataSummary:
    """Check the splits whose files are on this machine, and return what was found.

    The result is cached, so trials that agree in the files and in `splits.DECIDING_KEYS` have them read only once.
    """
    files_by_split = {name: tables.local_files(getattr(data, name)) for name in splits.NAMES}
    local_splits = tuple(_LocalSplit(name=name, files=files) for name, files in files_by_split.items() if files)
    has_conflicting_keys = data.messages and data.parent_id  # which another check reports
    if not local_splits or has_conflicting_keys:
        return DataSummary()
    validation_is_held_out = not data.validation and not data.path
    is_all_local = bool(files_by_split["train"] and (files_by_split["validation"] or validation_is_held_out))
    return _read_and_split(local_splits, is_all_local, data.model_dump_json(include=splits.DECIDING_KEYS))


@functools.cache
def _read_and_split(local_splits: tuple[_LocalSplit, ...], is_all_local: bool, data_keys_json: str) -> DataSummary:
    """Check each local split and, if those are all the data and have no error, divide it as a trial would."""
    data = Data.model_validate_json(data_keys_json)
    readings: dict[str, conversations.Reading] = {}
    for split in local_splits:
        table = tables.Files([file.path for file in split.files])
        readings[split.name] = conversations.read(table, data, split.name)
    findings = tuple(finding for reading in readings.values() for finding in reading.findings)
    if not is_all_local or any(reading.has_failed for reading in readings.values()):
        return DataSummary(findings=findings)
    try:
        division = splits.split(readings, data)
    except TrialError as error:
        key = "data.validation" if "validation" in readings else "data.validation_fraction"
        return DataSummary(findings=(*findings, Finding(key=key, message=str(error))))
    overlap = [Finding(key="data.validation", message=text, level=Level.WARNING) for text in division.warnings]
    [validation] = division.parts["validation"]
    return DataSummary(
        findings=(*findings, *overlap),
        validation_examples=int(validation.is_example.sum()),
        validation_columns=tuple(readings[validation.source].columns),
    )
