"""Reads tables as people save them. Nothing here imports torch, so `sweep plan` can check columns."""

import csv
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from orchestrator.core.config import as_list, did_you_mean
from orchestrator.data import columnar, delimited, json_rows, shards
from orchestrator.data.cells import fold, is_null, text_of
from orchestrator.data.faults import BadRow, Faults, Invalid, Place, TableError, refusing
from orchestrator.data.streams import ARCHIVES, suffix

SUFFIXES = (".csv", ".tsv", *json_rows.SUFFIXES, *columnar.SUFFIXES, *ARCHIVES)
Cells = dict[str, Any]  # by the names that were asked for
Row = tuple[Place, Cells]


def match_columns(path: str, header: Sequence[str], required: Iterable[str], optional: Iterable[str]) -> dict[str, int]:
    """The place of each name. An exact match wins over one in another letter case."""
    places = {}
    for name in (*(required := list(required)), *optional):
        found = [at for at, cell in enumerate(header) if cell == name]
        found = found or [at for at, cell in enumerate(header) if fold(cell) == fold(name)]
        if len(found) > 1:
            raise TableError(f"{path} has {len(found)} columns named {name}. Rename all but one.", name)
        if found:
            places[name] = found[0]
        elif name in required:
            if not header:
                raise TableError(f"{path} is empty.")
            if f"/{name}=" in path:  # an id counts the files' contents, so their names may not hold data
                raise TableError(f"{path} has {name} only in its folder's name. Save it without partitions.", name)
            has = ", ".join(cell[:40] for cell in header[:30]) or "none"
            raise TableError(f"{path} has no column {name}. Its columns are: {has}.{did_you_mean(name, header)}", name)
    return places


def columns(path: str, wanted: Sequence[str] = (), whole: bool = True) -> list[str]:
    """`wanted` helps to tell a header from a title. Without `whole`, JSON is read only until those have appeared."""
    if suffix(path) in ARCHIVES:
        return Files(path).columns(wanted)
    if suffix(path) in columnar.SUFFIXES:
        return columnar.columns(path)
    if suffix(path) in json_rows.SUFFIXES:
        return json_rows.columns(path, None if whole else wanted)
    if suffix(path) not in delimited.SUFFIXES:
        raise TableError(f"{path} is not a known kind of table. Save it as CSV, TSV, JSON, Parquet, Arrow or ORC.")
    try:
        return delimited.find_header(path, wanted, whole=False).cells
    except csv.Error as error:
        raise TableError(f"{path} cannot be read: {error}") from None


def rows(
    path: str, required: Sequence[str], optional: Sequence[str] = (), bad: BadRow | None = None
) -> Iterator[tuple[int, Cells]]:
    """Each with its line or number. An empty cell is None, and text such as n/a stays text."""
    if suffix(path) in ARCHIVES:
        yield from ((place.line, cells) for place, cells in Files(path).rows(required, optional))
        return
    header, bad = columns(path, [*required, *optional]), bad or refusing(path)
    places = match_columns(path, header, required, optional)
    if suffix(path) in delimited.SUFFIXES:
        for line, cells in delimited.records(path, [*required, *optional], bad) if header else ():
            yield line, {name: (cells[at] or None) if at < len(cells) else None for name, at in places.items()}
        return
    taken = list(dict.fromkeys(header[at] for at in places.values()))
    is_columnar = suffix(path) in columnar.SUFFIXES
    # Rows of JSON that came from several writers may spell one key in several ways.
    twins = {x: own for own in taken for x in header if x != own and fold(x) == fold(own) and not is_columnar}
    for line, item in columnar.rows(path, taken) if is_columnar else json_rows.rows(path, bad):
        item = {own: item[other] for other, own in twins.items() if other in item} | item if twins else item
        yield line, {name: item.get(header[at]) for name, at in places.items()}


class Table(Protocol):
    """One split, in files or on the hub."""

    name: str

    def columns(self, wanted: Sequence[str] = ()) -> list[str]: ...

    def rows(
        self, required: Sequence[str], optional: Sequence[str] = (), faults: Faults | None = None
    ) -> Iterator[Row]:
        """`faults` takes the rows that cannot be parsed. An optional column may be absent from a row."""

    def classes(self, column: str) -> dict[str, list[str]]:
        """By file: the class names that it declares for a column of indices."""


class Files:
    """Files that are read one after another as one table."""

    def __init__(self, paths: str | Sequence[str]) -> None:
        self.paths: list[str] = list(as_list(paths))
        self.name = self.paths[0] + f" (the first of {len(self.paths):,} files)" * (len(self.paths) > 1)

    @functools.cached_property
    def parts(self) -> list[str]:
        return [part for path in self.paths for part in shards.unpacked(path)]

    def columns(self, wanted: Sequence[str] = ()) -> list[str]:
        names: list[str] = []
        for part in self.parts:
            known = set(names)
            names += [name for name in columns(part, wanted) if name not in known]
        return names

    def rows(
        self, required: Sequence[str], optional: Sequence[str] = (), faults: Faults | None = None
    ) -> Iterator[Row]:
        for part in self.parts:
            if len(self.parts) > 1 and not columns(part, required):  # a job that writes shards leaves empty ones
                continue
            bad = functools.partial(_tell, faults, part) if faults else None
            yield from ((Place(part, line), cells) for line, cells in rows(part, required, optional, bad))

    def classes(self, column: str) -> dict[str, list[str]]:
        found = {}
        for part in (x for x in self.parts if suffix(x) in columnar.SUFFIXES):
            header = columns(part)
            found[part] = columnar.classes(part, header[match_columns(part, header, [column], [])[column]])
        return {part: names for part, names in found.items() if names}


def texts(table: Table, column: str, faults: Faults) -> Iterator[str]:
    """The documents in one column. A null is none."""
    for place, cells in table.rows([column], faults=faults):
        try:
            if not is_null(cells[column]):
                yield text_of(cells[column], column, functools.partial(faults.warn, place))
        except Invalid as error:
            faults.invalid(place, error)


def _tell(faults: Faults, path: str, line: int, text: str) -> None:
    faults.invalid(Place(path, line), text)


def local(paths: str | Sequence[str] | None) -> tuple[tuple[str, int], ...]:
    """The files with their times, as a key for what is read from them. Empty unless all are on this machine."""
    files = as_list(paths or [])
    here = all(os.path.isabs(path) and os.path.isfile(path) for path in files)
    return tuple((path, os.stat(path).st_mtime_ns) for path in files) if here else ()


@functools.cache
def _missing(files: tuple[tuple[str, int], ...], required: tuple[str, ...]) -> tuple[TableError, ...]:
    try:
        headers = {x: columns(x, required, whole=False) for x in Files([path for path, _ in files]).parts}
    except TableError as error:
        return (error,)
    errors: dict[str, TableError] = {}
    for part, header in ({x: names for x, names in headers.items() if names} or headers).items():
        for name in required:
            try:
                match_columns(part, header, [name], [])
            except TableError as error:
                errors.setdefault(name, error)
    return tuple(errors.values())


def missing_columns(paths: str | Sequence[str] | None, required: Iterable[str]) -> tuple[TableError, ...]:
    """The faults of a local table's header. Other sources are checked when they are read."""
    return _missing(files, tuple(required)) if (files := local(paths)) else ()
