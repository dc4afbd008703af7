"""Reads tables as people save them. Nothing here imports torch, so `sweep plan` can check columns."""

import contextlib
import csv
import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from orchestrator.core import text as decoding
from orchestrator.core.config import nearest
from orchestrator.core.errors import TrialError

DELIMITED, JSON_LINES, PARQUET = (".csv", ".tsv", ".tab", ".txt"), (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *JSON_LINES, *PARQUET)
DELIMITERS = ",\t;|"
HEADER_WITHIN = 30  # lines
Row = tuple[int, dict[str, Any]]  # the line (or row) number, and the cells by the names that were asked for


class TableError(TrialError):
    """`column` is set when the fault is a missing column."""

    def __init__(self, message: str, column: str | None = None) -> None:
        super().__init__(message)
        self.column = column


@functools.lru_cache(maxsize=1024)
def suffix(path: str) -> str:
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


@contextlib.contextmanager
def open_text(path: str, whole: bool = True) -> Iterator[IO[str]]:
    """Any line ending reads as a newline."""
    try:
        with decoding.open_text(path, whole) as file:
            try:
                yield file
            except UnicodeDecodeError as error:
                if error.encoding != "utf-8":
                    raise
                file.buffer.seek(0)  # type: ignore[attr-defined]
                lines = enumerate(file.buffer, start=1)  # type: ignore[attr-defined]
                line = next(number for number, data in lines if data.decode(errors="ignore").encode() != data)
                raise TableError(f"{path}:{line}: this line is not UTF-8, as the rest is. Save it again.") from None
    except UnicodeError:
        raise TableError(f"{path} {decoding.NOT_TEXT}.") from None


def _fold(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").strip("\ufeff").casefold().split())


def match_columns(path: str, header: Sequence[str], required: Iterable[str], optional: Iterable[str]) -> dict[str, int]:
    """The place of each name. An exact match wins over one in another letter case."""
    places = {}
    for name in (*(required := list(required)), *optional):
        found = [at for at, cell in enumerate(header) if cell == name]
        found = found or [at for at, cell in enumerate(header) if _fold(cell) == _fold(name)]
        if len(found) > 1:
            raise TableError(f"{path} has {len(found)} columns named {name}. Rename all but one.", name)
        if found:
            places[name] = found[0]
        elif name in required:
            has = ", ".join(cell[:40] for cell in header[:30]) or "none"
            raise TableError(f"{path} has no column {name}. Its columns are: {has}.{nearest(name, header)}", name)
    return places


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]


def _find_header(path: str, wanted: Sequence[str], whole: bool) -> _Header:
    """The line and the delimiter that give most of the wanted names, and then most columns."""
    with open_text(path, whole) as file:
        lines = [file.readline(100_000) for _ in range(HEADER_WITHIN)]
    folded = set(map(_fold, wanted))
    delimiters = "\t" + DELIMITERS if suffix(path) != ".csv" else DELIMITERS
    candidates = [
        _Header(
            number, mark, [cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True))]
        )
        for number, line in enumerate(lines, start=1)
        if line.strip() and not line.lower().startswith("sep=")
        for mark in delimiters
    ]
    if not candidates:
        raise TableError(f"{path} is empty.")
    best = max(candidates, key=lambda x: (len(folded & set(map(_fold, x.cells))), -x.line, len(x.cells)))
    if folded.isdisjoint(map(_fold, best.cells)):
        return next((item for item in candidates if sum(map(bool, item.cells)) > 1), best)
    return best


def _records(path: str, header: _Header, quoting: int) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        spaced = f"{header.delimiter} " in next(itertools.islice(file, header.line - 1, None))
        options: dict[str, Any] = {"delimiter": header.delimiter, "quoting": quoting, "skipinitialspace": spaced}
        reader = csv.reader(file, strict=True, **options)
        width = max(at for at, cell in enumerate(header.cells, start=1) if cell)
        line = header.line + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header.cells:
                    if any(cell.strip() for cell in cells[max(width, len(header.cells)) :]):
                        raise TableError(
                            f"{path}:{line}: this row has {len(cells)} cells, but the header has {len(header.cells)}. "
                            f"Put quotes around text that holds {header.delimiter!r}."
                        )
                    yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise TableError(f"{path}:{line}: a quote in this row is not closed or not doubled ({error}).") from None


def _quoting(path: str, header: _Header) -> int:
    """Tab-separated files such as GLUE's treat quotes as text. They show it by a quote that no writer would leave."""
    if header.delimiter != "\t":
        return csv.QUOTE_MINIMAL
    stray = False
    with contextlib.suppress(TableError):
        for _, cells in _records(path, header, csv.QUOTE_NONE):
            if len(cells) != len(header.cells):
                break
            for cell in cells:
                enclosed = len(cell) > 1 and cell[0] == cell[-1] == '"'
                stray |= '"' in (cell[1:-1].replace('""', "") if enclosed else cell)
        else:
            return csv.QUOTE_NONE if stray else csv.QUOTE_MINIMAL
    return csv.QUOTE_MINIMAL


def _json_objects(path: str, to_the_end: bool = True) -> Iterator[tuple[int, dict[str, Any]]]:
    with open_text(path, to_the_end) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        whole = start.startswith("[")
        items: Iterable[tuple[int, str]] = [(1, file.read())] if whole else enumerate(file, start=1)
        for line, text in items:
            try:
                value = json.loads(text.lstrip("\ufeff")) if text.strip() else None
            except json.JSONDecodeError as error:
                raise TableError(
                    f"{path}:{line + error.lineno - 1 if whole else line}: not valid JSON ({error.msg})."
                ) from None
            for number, item in enumerate(value, start=1) if whole and value else [(line, value)]:
                if item and not isinstance(item, dict):
                    raise TableError(f"{path}:{number}: each row must be a JSON object.")
                if item:
                    yield number, item


def _parquet(path: str) -> Any:
    import pyarrow
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowException as error:
        raise TableError(f"{path} is not a Parquet file: {error}") from None


def columns(path: str, wanted: Sequence[str] = ()) -> list[str]:
    """The header, from the start of the file alone. `wanted` helps to tell it from a title."""
    try:
        if suffix(path) in PARQUET:
            return list(_parquet(path).schema_arrow.names)
        if suffix(path) in JSON_LINES:
            objects = itertools.islice(_json_objects(path, to_the_end=False), 100)
            return list(dict.fromkeys(name for _, item in objects for name in item))
        if suffix(path) in DELIMITED:
            return _find_header(path, wanted, whole=False).cells
    except (OSError, EOFError, csv.Error) as error:
        raise TableError(f"{path} cannot be read: {error}") from None
    raise TableError(f"{path} is not a known kind of table. Save it as CSV, TSV, JSON Lines or Parquet.")


def rows(path: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """An empty cell is None. Text such as n/a stays text."""
    header = columns(path, [*required, *optional])
    places = match_columns(path, header, required, optional)
    if suffix(path) in PARQUET:
        batches = _parquet(path).iter_batches(1024, columns=list({header[at] for at in places.values()}))
        for number, item in enumerate((item for batch in batches for item in batch.to_pylist()), start=1):
            yield number, {name: item[header[at]] for name, at in places.items()}
    elif suffix(path) in JSON_LINES:
        for line, item in _json_objects(path):
            yield line, {name: item.get(header[at]) for name, at in places.items()}
    else:
        found = _find_header(path, [*required, *optional], whole=True)
        for line, cells in _records(path, found, _quoting(path, found)):
            yield line, {name: (cells[at] or None) if at < len(cells) else None for name, at in places.items()}


def declared_classes(path: str, column: str) -> list[str] | None:
    """The class names that `datasets` keeps in a Parquet file."""
    if suffix(path) not in PARQUET:
        return None
    info = json.loads((_parquet(path).schema_arrow.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    names: list[str] | None = info.get("features", {}).get(column, {}).get("names")
    return names


@functools.cache
def _missing(path: str, required: tuple[str, ...], _modified: int) -> tuple[TableError, ...]:
    try:
        header = columns(path, required)
    except TableError as error:
        return (error,)
    errors = []
    for name in required:
        try:
            match_columns(path, header, [name], [])
        except TableError as error:
            errors.append(error)
    return tuple(errors)


def missing_columns(path: str | None, required: Iterable[str]) -> tuple[TableError, ...]:
    """The faults of a local table's header. Other sources are checked when they are read."""
    if not path or not os.path.isabs(path) or not os.path.isfile(path):
        return ()
    return _missing(path, tuple(required), os.stat(path).st_mtime_ns)
