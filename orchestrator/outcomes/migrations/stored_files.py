"""Finds the files of a stored trial again. What is not on this machine, or has changed since, is not found."""

import functools
from pathlib import Path

from orchestrator.core.config import as_list
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest
from orchestrator.data import tables
from orchestrator.outcomes.migrations.correction import Evidence
from orchestrator.spec.inputs import DIGEST_LENGTH, content_or_none
from orchestrator.training.sections.model import is_hub_name

SplitFiles = tuple[tuple[str, tuple[tables.LocalFile, ...]], ...]  # each split that has a table, with its files


def split_files(record: TrialRecord, evidence: Evidence) -> SplitFiles:
    """Return the files of the trial's tables, or nothing unless all are on this machine as the trial read them."""
    data = record.config.get("data", {})
    splits = ["train", "validation"] if data.get("validation") or data.get("path") else ["train"]
    files = tuple((split, _unchanged_files(record, evidence, split)) for split in splits)
    return files if all(files_of_split for _, files_of_split in files) else ()


def _unchanged_files(record: TrialRecord, evidence: Evidence, split: str) -> tuple[tables.LocalFile, ...]:
    key = f"data.{split}"
    paths = as_list(record.config.get("data", {}).get(split) or [])
    if len(paths) <= 1:
        return tables.local_files(evidence.file(key))
    shards = tables.local_files(paths)
    return shards if shards and _content_of_shards(shards) == record.inputs.get(key) else ()


@functools.cache
def _content_of_shards(shards: tuple[tables.LocalFile, ...]) -> str:
    """Return the digest that stands for several files in a trial's id."""
    return digest([content_or_none(shard.path) for shard in shards], DIGEST_LENGTH)


def tables_of(files: SplitFiles) -> dict[str, tables.Files]:
    """Return each split's table."""
    return {split: tables.Files([file.path for file in files_of_split]) for split, files_of_split in files}


def model_folder(record: TrialRecord, evidence: Evidence) -> Path | None:
    """Return the folder of `model.name`. For a hub model that holds only the files in this machine's cache."""
    folder = evidence.file("model.name")
    if folder:
        return Path(folder)
    model = record.config.get("model", {})
    return _cached_hub_folder(model["name"], model["revision"]) if is_hub_name(model.get("name")) else None


@functools.cache
def _cached_hub_folder(name: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:
        return None
    return Path(path).parent if isinstance(path, str) else None
