"""Checks a trial's data and its saved head before it runs, where their files are on this machine.

What is on the hub or on S3 is checked in the same way by the first trial that reads it.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.findings import Finding, Level
from orchestrator.data import tables
from orchestrator.recipes.classify import reading, saved, scored_rows, splitting
from orchestrator.recipes.classify.config import Config, Data
from orchestrator.recipes.classify.refusal import Refusal

# The keys that decide what is found. `sample` and `split_seed` only choose among the rows that pass.
DECIDING_KEYS = {*reading.DECIDING_KEYS, "validation_fraction", "train_on_validation"}


class LocalHead(NamedTuple):
    """What this machine's files say about the head that a trial starts from."""

    head: saved.SavedHead | None
    is_known: bool  # if not, the trial may yet find a head


class _LocalFiles(NamedTuple):
    """The files of each split that are to be read."""

    train: tuple[tables.LocalFile, ...]
    validation: tuple[tables.LocalFile, ...]
    test: tuple[tables.LocalFile, ...]


def find_head(config: Config) -> LocalHead:
    """Return the head under `train.load.path`, or else under `model.name`. Raises TrialError if it cannot be used."""
    load = config.train.load
    try:
        folder = load.folder()
    except TrialError:  # which another check reports, unless the folder is still to come from a needed sweep
        return LocalHead(head=None, is_known=False)
    if folder:
        head = saved.head_to_load(folder, config)
        return LocalHead(head=head, is_known=head is not None)
    if load.strategy != "never" and "://" in (load.path or ""):
        return LocalHead(head=None, is_known=False)
    if not saved.uses_head_of_model(config):
        return LocalHead(head=None, is_known=True)
    name = config.model.name
    if not (os.path.isabs(name) and os.path.isdir(name)):
        return LocalHead(head=None, is_known=False)
    return LocalHead(head=saved.head_in_export(Path(name), saved.NAME_KEY, config), is_known=True)


def check(config: Config) -> tuple[Finding, ...]:
    """Return what would stop the trial, and the warnings about scored rows that also occur in training.

    The result is cached, so trials that agree in the files, the head and DECIDING_KEYS have the files read only once.
    """
    data = config.data
    try:
        local_head = find_head(config)
    except TrialError as error:
        return (_finding(error, "model.name"),)
    train_files = tables.local_files(data.train)
    validation_files = tables.local_files(data.validation)
    columns = [*data.text_columns, data.label]
    lacks_columns = tables.missing_columns(data.train, columns) or tables.missing_columns(data.validation, columns)
    if not train_files or lacks_columns or data.has_faulty_labels:  # other checks report the last two
        return ()
    validation_is_held_out = not data.validation and not data.path
    is_all_local = bool(validation_files) or validation_is_held_out
    if local_head.head and not is_all_local:  # whether the head is kept may depend on the validation rows
        return ()
    data_keys_json = data.model_dump_json(include=DECIDING_KEYS)
    is_test_readable = is_all_local and not tables.missing_columns(data.test, columns)
    files = _LocalFiles(
        train=train_files, validation=validation_files, test=tables.local_files(data.test) if is_test_readable else ()
    )
    return _read_and_split(files, is_all_local, local_head, data_keys_json, config.planned_folds)


@functools.cache
def _read_and_split(
    files: _LocalFiles, is_all_local: bool, local_head: LocalHead, data_keys_json: str, folds: int | None
) -> tuple[Finding, ...]:
    """Check the local tables and, if those are all the data, divide it as a trial would."""
    data = Data.model_validate_json(data_keys_json)
    local_tables = {split: tables.Files([file.path for file in own]) for split, own in files._asdict().items() if own}
    test_table = local_tables.pop("test", None)
    try:
        checked = reading.read(local_tables, data, local_head.head, may_have_head=not local_head.is_known)
    except TrialError as error:
        return (_finding(error, "data"),)
    has_one_class = checked.task != "regression" and len(checked.classes) < 2  # which the first trial may refuse
    if not is_all_local or has_one_class:
        return ()
    findings = _check_division(checked, data, folds)
    if test_table:
        findings += _check_test_rows(test_table, checked, data, may_have_head=not local_head.is_known)
    return tuple(findings)


def _check_division(checked: reading.CheckedData, data: Data, folds: int | None) -> list[Finding]:
    """Divide the rows into the two splits, or into folds."""
    try:
        if folds:
            splitting.choose_folds(checked.usable_rows(), checked.strata(), data, folds)
            return []
        splits = splitting.choose_rows(checked.usable_rows(), data)
    except TrialError as error:
        return [_finding(error, "data.validation")]
    return [Finding(key="data.validation", message=text, level=Level.WARNING) for text in splits.overlap_warnings]


def _check_test_rows(
    table: tables.Table, checked: reading.CheckedData, data: Data, may_have_head: bool
) -> list[Finding]:
    try:
        rows = scored_rows.read(table, checked, data, may_have_head)
    except TrialError as error:
        return [_finding(error, "data.test")]
    return [Finding(key="data.test", message=text, level=Level.WARNING) for text in rows.warnings]


def _finding(error: TrialError, default_key: str) -> Finding:
    return Finding(key=error.key if isinstance(error, Refusal) else default_key, message=str(error))
