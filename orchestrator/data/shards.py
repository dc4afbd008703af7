"""Which files of a folder or an archive make up one split. Names are relative to it."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from orchestrator.core.paths import MissingPath
from orchestrator.data import columnar, delimited, json_rows
from orchestrator.data.faults import TableError
from orchestrator.data.streams import ARCHIVES, members, suffix

SUFFIXES = (*delimited.SUFFIXES, *json_rows.SUFFIXES, *columnar.SUFFIXES, *ARCHIVES, ".bin", ".npy")
VALIDATION = ("validation", "valid", "val", "dev")
HELD_OUT = {*VALIDATION, "test", "testing", "eval", "evaluation", "holdout"}
# What Spark, `datasets` and people keep beside the data.
BESIDE = re.compile(
    r"(.*/)?(\..*|_.*/.*|_[^.]*|(readme|licen[cs]e|citation|notice)(\.txt)?|(state|dataset_infos?|dataset_dict)\.json"
    r"|cache-\w+\.arrow|.*\.(md|cff|bib|py|ipynb|sh|ya?ml|crc|lock|log))",
    re.IGNORECASE,
)
SHOWN = 8


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:SHOWN]) + f" and {len(names) - SHOWN:,} more" * (len(names) > SHOWN)


def data_among(names: Iterable[str]) -> list[str]:
    names = list(names)
    if any("/_delta_log/" in f"/{name}" for name in names):
        raise MissingPath("is a Delta table, whose files also hold deleted rows. Save the table as Parquet")
    return sorted(name for name in names if not BESIDE.fullmatch(name))


def refuse_mixed_splits(names: Sequence[str]) -> None:
    """Training on the test set gives the best score of all."""
    words = {name: HELD_OUT.intersection(re.findall("[a-z]+", name.lower())) for name in names}
    kinds = {frozenset(found): name for name, found in words.items()}
    if len(kinds) > 1:
        raise MissingPath(f"seems to hold several splits: {some(kinds.values())}. Name one, or list each to join them")


def one_split(names: Iterable[str]) -> list[str]:
    """All the data files, unless it is in doubt that they belong together."""
    found = data_among(names)
    if not found:
        raise MissingPath("holds no data files")
    if foreign := [name for name in found if suffix(name) not in SUFFIXES]:
        raise MissingPath(
            f"holds files of no known format: {some(foreign)}. Give them an ending, or choose with a glob"
        )
    if len(formats := {suffix(name): name for name in found}) > 1:
        raise MissingPath(
            f"holds several formats, perhaps of the same rows: {some(formats.values())}. Choose with a glob"
        )
    refuse_mixed_splits(found)
    return found


def named(names: Sequence[str], split: str) -> list[str]:
    """Those such as `data/train-00000-of-00002.parquet` or `train/part-0.jsonl`."""
    numbered = r"([-_.]?((part|shard|chunk)[-_]?)?\d[^/]*)?(\.[^/]+)?"
    pattern = re.compile(rf"(|.*?/){re.escape(split)}(/.+|{numbered})")
    files = data_among(names)
    found = {name: match[1] for name in files if (match := pattern.fullmatch(name))}
    if len(folders := sorted(set(found.values()))) > 1:
        raise MissingPath(f"is in several folders: {some(x or './' for x in folders)}. Name one of them")
    alike = [x for x in files if x not in found and re.match(rf"(.*/)?{re.escape(split)}[-_.]", x)]
    if found and alike:
        raise MissingPath(f"may or may not include {some(alike)}. Choose the files with a glob")
    return one_split(found) if found else []


def unpacked(path: str) -> list[str]:
    """A file itself, or the data files of an archive."""
    if suffix(path) not in ARCHIVES:
        return [path]
    names = {posixpath.normpath(name): name for name in members(path)}
    try:
        return [f"{path}::{names[name]}" for name in one_split(names)]
    except MissingPath as error:
        raise TableError(f"{path} {str(error).partition('. ')[0]}. Unpack it, and name the files to read.") from None
