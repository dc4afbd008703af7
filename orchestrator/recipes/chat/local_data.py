"""Checks a trial's data before it runs, where the files are on this machine.

Data on the hub or on S3 is checked in the same way by the first trial that reads it.
"""

import functools
from typing import NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level
from orchestrator.data import tables
from orchestrator.data.folds import Fold
from orchestrator.recipes.chat import conversations, splits
from orchestrator.recipes.chat.sections import Data
from orchestrator.training.sections.data import SPLITS


class ScoredSplit(NamedTuple):
    """The size and the columns of a split that is scored. Under `folds`, `validation` stands for the largest fold."""

    name: str
    examples: int
    columns: tuple[str, ...]


class DataSummary(NamedTuple):
    """The faults of the local data and, if all of it could be read, the splits that are scored."""

    findings: tuple[Finding, ...] = ()
    scored: tuple[ScoredSplit, ...] = ()


class _LocalSplit(NamedTuple):
    name: str
    files: tuple[tables.LocalFile, ...]


def summarize(data: Data, folds: int | None = None) -> DataSummary:
    """Check the splits whose files are on this machine, and return what was found.

    The result is cached, so trials that agree in the files and in `splits.DECIDING_KEYS` have them read only once.
    """
    files_by_split = {name: tables.local_files(getattr(data, name)) for name in SPLITS}
    local_splits = tuple(_LocalSplit(name=name, files=files) for name, files in files_by_split.items() if files)
    has_conflicting_keys = data.messages and data.parent_id  # which another check reports
    if not local_splits or has_conflicting_keys:
        return DataSummary()
    validation_is_held_out = not data.validation and not data.path
    is_all_local = bool(files_by_split["train"] and (files_by_split["validation"] or validation_is_held_out))
    return _read_and_split(local_splits, is_all_local, data.model_dump_json(include=splits.DECIDING_KEYS), folds)


@functools.cache
def _read_and_split(
    local_splits: tuple[_LocalSplit, ...], is_all_local: bool, data_keys_json: str, folds: int | None
) -> DataSummary:
    """Check each local split and, if those are all the data and have no error, divide it as a trial would."""
    data = Data.model_validate_json(data_keys_json)
    readings: dict[str, conversations.Reading] = {}
    for split in local_splits:
        table = tables.Files([file.path for file in split.files])
        readings[split.name] = conversations.read(table, data, split.name)
    findings = tuple(finding for reading in readings.values() for finding in reading.findings)
    if not is_all_local or any(reading.has_failed for reading in readings.values()):
        return DataSummary(findings=findings)
    summary = _divide({name: readings[name] for name in splits.NAMES if name in readings}, data, folds)
    test_summary = _choose_test_rows(readings, data) if "test" in readings else DataSummary()
    return DataSummary(
        findings=findings + summary.findings + test_summary.findings, scored=summary.scored + test_summary.scored
    )


def _divide(readings: dict[str, conversations.Reading], data: Data, folds: int | None) -> DataSummary:
    """Divide the rows into the two splits, or into folds."""
    key = "data.validation" if "validation" in readings else "data.validation_fraction"
    try:
        if folds:
            key = "folds"
            divisions = (splits.split_by_fold(readings, data, Fold(number, folds)) for number in range(folds))
            summaries = [_summary_of(division, "validation", readings) for division in divisions]
            return max(summaries, key=lambda summary: summary.scored[0].examples)
        return _summary_of(splits.split(readings, data), "validation", readings)
    except TrialError as error:
        return DataSummary(findings=(Finding(key=key, message=str(error)),))


def _choose_test_rows(readings: dict[str, conversations.Reading], data: Data) -> DataSummary:
    try:
        return _summary_of(splits.choose_test_rows(readings, data), "test", readings)
    except TrialError as error:
        return DataSummary(findings=(Finding(key="data.test", message=str(error)),))


def _summary_of(division: splits.Division, name: str, readings: dict[str, conversations.Reading]) -> DataSummary:
    """Return the warnings of a division, and its split of this name."""
    parts = division.parts[name]
    scored = ScoredSplit(
        name=name,
        examples=sum(int(part.is_example.sum()) for part in parts),
        columns=tuple(splits.shared_columns(parts, readings)),
    )
    warnings = (Finding(key=f"data.{name}", message=text, level=Level.WARNING) for text in division.warnings)
    return DataSummary(findings=tuple(warnings), scored=(scored,))
