"""Estimates how many rows a file has without reading all of it, so that progress can be shown as a share."""

import csv
import io
import os
from collections.abc import Iterable

from orchestrator.data import streams

SAMPLE_BYTES = 2**20
DELIMITERS = {".csv": ",", ".tsv": "\t"}


def plain_size(path: str) -> int | None:
    """Return a file's size in bytes, or None if it is compressed or lies in an archive."""
    if streams.codec(path) or not os.path.isfile(path):
        return None
    return os.path.getsize(path)


def sum_if_known(counts: Iterable[int | None]) -> int | None:
    """Return the sum of some counts, or None if one of them is not known."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def estimate_rows(path: str) -> int | None:
    """Return about how many rows a table has, or None if that cannot be told cheaply."""
    size = plain_size(path)
    if not size:
        return size
    suffix = streams.suffix(path)
    try:
        if suffix == ".parquet":
            import pyarrow.parquet

            return int(pyarrow.parquet.read_metadata(path).num_rows)
        with open(path, "rb") as file:
            sample = file.read(SAMPLE_BYTES)
        if suffix in (".jsonl", ".ndjson"):
            sampled_rows = sample.count(b"\n")
        elif suffix in DELIMITERS:  # a cell may span lines
            text = io.StringIO(sample.decode(errors="replace"))
            sampled_rows = sum(1 for _ in csv.reader(text, delimiter=DELIMITERS[suffix]))
        else:
            return None
    except (OSError, ValueError, csv.Error):  # the reader will say what is wrong
        return None
    return round(sampled_rows * size / len(sample))
