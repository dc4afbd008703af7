"""Decides which files of a folder or an archive make up one split. File names are relative to that folder."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from orchestrator.core.paths import MissingPath
from orchestrator.data import columnar, delimited, json_rows
from orchestrator.data.faults import TableError
from orchestrator.data.streams import ARCHIVES, members, suffix

SUFFIXES = (*delimited.SUFFIXES, *json_rows.SUFFIXES, *columnar.SUFFIXES, *ARCHIVES, ".bin", ".npy")
VALIDATION = ("validation", "valid", "val", "dev")
HELD_OUT_WORDS = frozenset({*VALIDATION, "test", "testing", "eval", "evaluation", "holdout"})
# What Spark, `datasets` and people keep beside the data.
NOT_DATA = re.compile(
    r"""(.*/)?(
        \..*                                              # hidden files and folders
        | _.*/.* | _[^.]*                                 # such as _temporary/ and _SUCCESS
        | (readme|licen[cs]e|citation|notice)(\.txt)?
        | (state|dataset_infos?|dataset_dict)\.json
        | cache-\w+\.arrow
        | .*\.(md|cff|bib|py|ipynb|sh|ya?ml|crc|lock|log)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# What may follow a split's name in a file's name, such as `-00000-of-00002.parquet` or `_part3.csv`.
SHARD_NUMBER_AND_ENDING = r"([-_.]?((part|shard|chunk)[-_]?)?\d[^/]*)?(\.[^/]+)?"
MAX_NAMES_SHOWN = 8


def some(names: Iterable[str]) -> str:
    """Return the first few names as a list for a message, with the number of the rest."""
    names = list(names)
    listed = ", ".join(names[:MAX_NAMES_SHOWN])
    if len(names) > MAX_NAMES_SHOWN:
        listed += f" and {len(names) - MAX_NAMES_SHOWN:,} more"
    return listed


def data_among(names: Iterable[str]) -> list[str]:
    """Return the sorted names of the data files, without READMEs and the like. Raises MissingPath for a Delta table."""
    names = list(names)
    if any("/_delta_log/" in f"/{name}" for name in names):
        raise MissingPath("is a Delta table, whose files also hold deleted rows. Save the table as Parquet")
    return sorted(name for name in names if not NOT_DATA.fullmatch(name))


def refuse_mixed_splits(names: Sequence[str]) -> None:
    """Raise MissingPath if the files' names suggest several splits, since training on a test set flatters a model."""
    example_by_split: dict[frozenset[str], str] = {}
    for name in names:
        split_words = HELD_OUT_WORDS.intersection(re.findall("[a-z]+", name.lower()))
        example_by_split[split_words] = name
    if len(example_by_split) > 1:
        examples = some(example_by_split.values())
        raise MissingPath(f"seems to hold several splits: {examples}. Name one, or list each to join them")


def one_split(names: Iterable[str]) -> list[str]:
    """Return all the data files among the names. Raises MissingPath if it is in doubt that they belong together."""
    files = data_among(names)
    if not files:
        raise MissingPath("holds no data files")
    unknown = [name for name in files if suffix(name) not in SUFFIXES]
    if unknown:
        raise MissingPath(
            f"holds files of no known format: {some(unknown)}. Give them an ending, or choose with a glob"
        )
    example_by_format = {suffix(name): name for name in files}
    if len(example_by_format) > 1:
        examples = some(example_by_format.values())
        raise MissingPath(f"holds several formats, perhaps of the same rows: {examples}. Choose with a glob")
    refuse_mixed_splits(files)
    return files


def named(names: Sequence[str], split: str) -> list[str]:
    """Return the files that are named after a split, such as `data/train-00000-of-00002.parquet` or `train/0.jsonl`.

    Raises MissingPath if it is in doubt which files belong to the split.
    """
    shard_pattern = re.compile(rf"(?P<folder>|.*?/){re.escape(split)}(/.+|{SHARD_NUMBER_AND_ENDING})")
    lookalike_pattern = re.compile(rf"(.*/)?{re.escape(split)}[-_.]")
    shards: list[str] = []
    lookalikes: list[str] = []  # such as `train_extra.csv`
    folders: set[str] = set()
    for name in data_among(names):
        match = shard_pattern.fullmatch(name)
        if match:
            shards.append(name)
            folders.add(match["folder"])
        elif lookalike_pattern.match(name):
            lookalikes.append(name)
    if not shards:
        return []
    if len(folders) > 1:
        listed = some(folder or "./" for folder in sorted(folders))
        raise MissingPath(f"is in several folders: {listed}. Name one of them")
    if lookalikes:
        raise MissingPath(f"may or may not include {some(lookalikes)}. Choose the files with a glob")
    return one_split(shards)


def unpacked(path: str) -> list[str]:
    """Return the data files of an archive, each as `ARCHIVE::NAME`. For any other file, return its own path.

    Raise TableError unless the archive's files clearly make up one split.
    """
    if suffix(path) not in ARCHIVES:
        return [path]
    stored_names = {posixpath.normpath(name): name for name in members(path)}
    try:
        return [f"{path}::{stored_names[name]}" for name in one_split(stored_names)]
    except MissingPath as error:
        fault, _, _advice_for_folders = str(error).partition(". ")
        raise TableError(f"{path} {fault}. Unpack it, and name the files to read.") from None
