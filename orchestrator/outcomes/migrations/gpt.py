"""Finds the stored trials of `gpt` whose corpus an earlier release read or scored differently from this one."""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any

from orchestrator.core.config import as_list
from orchestrator.core.errors import TrialError
from orchestrator.core.trial_record import TrialRecord
from orchestrator.data import streams, tables
from orchestrator.data.faults import Faults
from orchestrator.outcomes.migrations import misread_tables
from orchestrator.outcomes.migrations.correction import Correction, Evidence
from orchestrator.recipes.gpt.config import TOKEN_FILE_SUFFIXES

SAMPLED_ROWS = 1000  # a corpus's first rows tell the type of its column
MAX_SEARCHED = 2**26  # the bytes on disk, and the characters, of a split that is searched for copies


def _has_lists(path: str, data_keys: dict[str, Any]) -> bool:
    """Tell whether the table's text column holds lists, mappings or bytes."""
    if tables.suffix(path) not in tables.SUFFIXES:
        return False
    column = data_keys["text"]
    first_rows = itertools.islice(tables.rows(path, [column]), SAMPLED_ROWS)
    return any(isinstance(row[column], list | dict | bytes) for _, row in first_rows)


def _was_scored(record: TrialRecord) -> bool:
    return bool(record.reports) and record.config.get("train", {}).get("eval_every") != "never"


def _scored_copies(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether a trial's data shows that it was scored on documents that it also trained on.

    This must stay cheap and has no tokenizer. So it searches only local text of up to MAX_SEARCHED in each split. Token
    files, hub data and larger text count only where both splits are the same.
    """
    data = record.config.get("data", {})
    if data.get("validation"):
        content = record.inputs.get("data.validation")
        has_same_content = content is not None and content == record.inputs.get("data.train")
        if has_same_content or data["validation"] == data.get("train"):
            return True
    train = _small_text_files(record, evidence, "train")
    validation = _small_text_files(record, evidence, "validation")
    if not train or (data.get("validation") and not validation):
        return False
    try:
        return _has_copies(train, validation, data["text"], data["validation_fraction"])
    except TrialError:  # its files cannot be read now
        return False


def _small_text_files(record: TrialRecord, evidence: Evidence, split: str) -> tuple[tables.LocalFile, ...]:
    """Return the files of a split, or none unless they are text on this machine and small enough to search."""
    stored_paths = as_list(record.config.get("data", {}).get(split) or [])
    files = tables.local_files(stored_paths if len(stored_paths) > 1 else evidence.file(f"data.{split}"))
    is_text = not any(streams.suffix(file.path) in TOKEN_FILE_SUFFIXES for file in files)
    is_small = sum(os.path.getsize(file.path) for file in files) <= MAX_SEARCHED
    return files if is_text and is_small else ()


@functools.cache
def _has_copies(
    train: tuple[tables.LocalFile, ...], validation: tuple[tables.LocalFile, ...], column: str, fraction: float
) -> bool:
    """Tell whether a scored document is also trained on. Where the held-out end begins is judged by characters."""
    trained = _digests_and_lengths(train, column)
    if validation:
        trained_digests = {digest for digest, _ in trained}
        return any(digest in trained_digests for digest, _ in _digests_and_lengths(validation, column))
    characters = sum(length for _, length in trained)
    if characters > MAX_SEARCHED:  # the end was not reached
        return False
    cut = characters - round(characters * fraction)
    trained_digests = set()
    start = 0
    for digest, length in trained:
        if start + length > cut and digest in trained_digests:
            return True
        if start < cut:
            trained_digests.add(digest)
        start += length
    return False


def _digests_and_lengths(files: tuple[tables.LocalFile, ...], column: str) -> list[tuple[int, int]]:
    """Return two numbers for each document that is not empty, up to the one that exceeds MAX_SEARCHED characters."""
    documents = []
    characters = 0
    for text in _texts(files, column):
        if text:
            documents.append((hash(text), len(text)))
        characters += len(text)
        if characters > MAX_SEARCHED:
            break
    return documents


def _texts(files: tuple[tables.LocalFile, ...], column: str) -> Iterator[str]:
    for path in tables.Files([file.path for file in files]).parts:
        if streams.suffix(path) in tables.SUFFIXES:
            yield from tables.texts(tables.Files(path), column, Faults(skip=True))
        else:
            with streams.open_text(path) as file:
                yield file.read(MAX_SEARCHED + 1)


# A corpus that cannot be checked on this machine is taken to be plain text without copies, so its trials stay fresh.
ALL = (
    misread_tables.for_misread_tables("lists in their data were learned as text", _has_lists),
    Correction(
        summary="they were scored on rows that they also trained on", affects=_was_scored, shown_by=_scored_copies
    ),
)
