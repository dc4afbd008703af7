"""Reads tables as people save them. Nothing here imports torch, so `sweep plan` can check columns."""

import csv
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from orchestrator.core.config import as_list, did_you_mean
from orchestrator.core.stamps import FileStamp, file_stamp
from orchestrator.data import columnar, delimited, json_rows, shards
from orchestrator.data.cells import fold, is_null, text_of
from orchestrator.data.faults import BadRow, Faults, Invalid, Place, TableError, refusing
from orchestrator.data.streams import ARCHIVES, suffix

SUFFIXES = (".csv", ".tsv", *json_rows.SUFFIXES, *columnar.SUFFIXES, *ARCHIVES)
MAX_COLUMNS_SHOWN = 30
MAX_NAME_CHARACTERS_SHOWN = 40

Cells = dict[str, Any]  # by the names that were asked for
Row = tuple[Place, Cells]


def match_columns(path: str, header: Sequence[str], required: Iterable[str], optional: Iterable[str]) -> dict[str, int]:
    """Return the index in the header of each required name, and of each optional name that the header has.

    An exact match wins over one that differs in letter case or word separators. `path` serves only for error messages.

    Raises:
        TableError: A required column is missing, or several columns match one name.
    """
    required = list(required)
    indices: dict[str, int] = {}
    for name in (*required, *optional):
        matches = [index for index, cell in enumerate(header) if cell == name]
        if not matches:
            matches = [index for index, cell in enumerate(header) if fold(cell) == fold(name)]
        if len(matches) > 1:
            raise TableError(f"{path} has {len(matches)} columns named {name}. Rename all but one.", name)
        if matches:
            indices[name] = matches[0]
        elif name in required:
            raise _missing_column_error(path, header, name)
    return indices


def _missing_column_error(path: str, header: Sequence[str], name: str) -> TableError:
    if not header:
        return TableError(f"{path} is empty.")
    # Partition folders are not read as columns: a trial's id depends on the files' contents, not on their paths.
    if f"/{name}=" in path:
        return TableError(f"{path} has {name} only in its folder's name. Save it without partitions.", name)
    listed = ", ".join(cell[:MAX_NAME_CHARACTERS_SHOWN] for cell in header[:MAX_COLUMNS_SHOWN]) or "none"
    return TableError(f"{path} has no column {name}. Its columns are: {listed}.{did_you_mean(name, header)}", name)


def columns(path: str, wanted: Sequence[str] = (), whole: bool = True) -> list[str]:
    """Return the names of a file's columns.

    Args:
        wanted: The names that the caller looks for. They help to tell a CSV file's header from a title.
        whole: If false, JSON is read only until the wanted names have all appeared.
    """
    ending = suffix(path)
    if ending in ARCHIVES:
        return Files(path).columns(wanted)
    if ending in columnar.SUFFIXES:
        return columnar.columns(path)
    if ending in json_rows.SUFFIXES:
        return json_rows.columns(path, enough=None if whole else wanted)
    if ending not in delimited.SUFFIXES:
        raise TableError(f"{path} is not a known kind of table. Save it as CSV, TSV, JSON, Parquet, Arrow or ORC.")
    try:
        return delimited.find_header(path, wanted, whole=False).cells
    except csv.Error as error:
        raise TableError(f"{path} cannot be read: {error}") from None


def rows(
    path: str, required: Sequence[str], optional: Sequence[str] = (), on_bad_row: BadRow | None = None
) -> Iterator[tuple[int, Cells]]:
    """Yield each row's line or number, with its cells. An empty cell is None, and text such as n/a stays text.

    A row that cannot be parsed goes to `on_bad_row`. By default it raises TableError.
    """
    ending = suffix(path)
    if ending in ARCHIVES:
        for place, cells in Files(path).rows(required, optional):
            yield place.line, cells
        return
    on_bad_row = on_bad_row or refusing(path)
    wanted = [*required, *optional]
    header = columns(path, wanted)
    indices = match_columns(path, header, required, optional)
    if ending in delimited.SUFFIXES:
        if header:
            yield from _delimited_rows(path, wanted, indices, on_bad_row)
        return
    spelling_by_name = {name: header[index] for name, index in indices.items()}
    spellings = list(dict.fromkeys(spelling_by_name.values()))
    if ending in columnar.SUFFIXES:
        records = columnar.rows(path, spellings)
    else:
        records = _json_records(path, header, spellings, on_bad_row)
    for line, record in records:
        yield line, {name: record.get(spelling) for name, spelling in spelling_by_name.items()}


def _delimited_rows(
    path: str, wanted: Sequence[str], index_by_name: dict[str, int], on_bad_row: BadRow
) -> Iterator[tuple[int, Cells]]:
    """Yield the rows of a CSV file by column name. A cell that is empty, or that a short row lacks, is None.

    Args:
        wanted: All the names that the caller asked for. They serve only to find the header line.
        index_by_name: The position in a row of each wanted column that the file has. Only these are yielded.
    """
    for line, cells in delimited.records(path, wanted, on_bad_row):
        width = len(cells)
        yield line, {name: (cells[index] or None) if index < width else None for name, index in index_by_name.items()}


def _json_records(
    path: str, keys_in_file: Sequence[str], wanted_keys: Sequence[str], on_bad_row: BadRow
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the objects of a JSON file, with each missing wanted key filled in from another spelling of that key.

    Rows that came from several writers may spell one key in several ways, such as `Text` and `text`. If an object has
    the wanted spelling, that value is kept, even if it is null.
    """
    key_by_variant = {
        variant: key for key in wanted_keys for variant in keys_in_file if variant != key and fold(variant) == fold(key)
    }
    for line, record in json_rows.rows(path, on_bad_row):
        if key_by_variant:
            from_variants = {key: record[variant] for variant, key in key_by_variant.items() if variant in record}
            yield line, from_variants | record
        else:
            yield line, record


class Table(Protocol):
    """One split of a data set, in files or on the hub."""

    name: str

    def columns(self, wanted: Sequence[str] = ()) -> list[str]:
        """Return the names of the columns. `wanted` helps to tell a header from a title."""

    def rows(
        self, required: Sequence[str], optional: Sequence[str] = (), faults: Faults | None = None
    ) -> Iterator[Row]:
        """Yield each row's place and cells, where an optional column may be absent.

        Rows that cannot be parsed go to `faults`. Without that, the first one raises TableError.
        """

    def classes(self, column: str) -> dict[str, list[str]]:
        """Return the class names that each file declares for a column of indices, by file."""


class Files:
    """A Table made of files that are read one after another."""

    def __init__(self, paths: str | Sequence[str]) -> None:
        self.paths: list[str] = list(as_list(paths))
        self.name = self.paths[0]
        if len(self.paths) > 1:
            self.name += f" (the first of {len(self.paths):,} files)"

    @functools.cached_property
    def parts(self) -> list[str]:
        """The files to read, with each archive replaced by the data files in it."""
        return [part for path in self.paths for part in shards.unpacked(path)]

    def columns(self, wanted: Sequence[str] = ()) -> list[str]:
        """Return the columns of all files. A name is repeated only if the first file that has it repeats it."""
        names: list[str] = []
        for part in self.parts:
            known = set(names)
            names += [name for name in columns(part, wanted) if name not in known]
        return names

    def rows(
        self, required: Sequence[str], optional: Sequence[str] = (), faults: Faults | None = None
    ) -> Iterator[Row]:
        """Yield the rows of each file in turn, as `Table.rows` describes."""
        for part in self.parts:
            is_empty_shard = len(self.parts) > 1 and not columns(part, required)
            if is_empty_shard:  # a job that writes shards often leaves some
                continue
            on_bad_row = functools.partial(_record_bad_row, faults, part) if faults else None
            for line, cells in rows(part, required, optional, on_bad_row):
                yield Place(part, line), cells

    def classes(self, column: str) -> dict[str, list[str]]:
        """Return the class names that each columnar file declares for a column, by file."""
        names_by_file: dict[str, list[str]] = {}
        for part in self.parts:
            if suffix(part) not in columnar.SUFFIXES:
                continue
            header = columns(part)
            index = match_columns(part, header, required=[column], optional=[])[column]
            names = columnar.classes(part, header[index])
            if names:
                names_by_file[part] = names
        return names_by_file


def _record_bad_row(faults: Faults, path: str, line: int, text: str) -> None:
    faults.invalid(Place(path, line), text)


def texts(table: Table, column: str, faults: Faults) -> Iterator[str]:
    """Yield the documents in one column. Null cells are passed over, and cells that are no text go to `faults`."""
    for place, cells in table.rows([column], faults=faults):
        if is_null(cells[column]):
            continue
        try:
            yield text_of(cells[column], column, functools.partial(faults.warn, place))
        except Invalid as error:
            faults.invalid(place, error)


class LocalFile(NamedTuple):
    """A file on this machine as it is now. It serves as a cache key for what is read from the file."""

    path: str
    stamp: FileStamp


def local_files(paths: str | Sequence[str] | None) -> tuple[LocalFile, ...]:
    """Return the files with their change stamps, or an empty tuple unless all of them are on this machine."""
    files = as_list(paths or [])
    if not all(os.path.isabs(path) and os.path.isfile(path) for path in files):
        return ()
    return tuple(LocalFile(path=path, stamp=file_stamp(path)) for path in files)


def missing_columns(paths: str | Sequence[str] | None, required: Iterable[str]) -> tuple[TableError, ...]:
    """Return an error for each required column that a local table lacks. Remote tables are checked later."""
    files = local_files(paths)
    if not files:
        return ()
    return _header_errors(files, tuple(required))


@functools.cache
def _header_errors(files: tuple[LocalFile, ...], required: tuple[str, ...]) -> tuple[TableError, ...]:
    """Return the first error about each required column, or the one error that keeps the headers from being read."""
    try:
        table = Files([file.path for file in files])
        headers = {part: columns(part, required, whole=False) for part in table.parts}
    except TableError as error:
        return (error,)
    if any(headers.values()):  # then empty shards are no fault
        headers = {part: header for part, header in headers.items() if header}
    errors: dict[str, TableError] = {}
    for part, header in headers.items():
        for name in required:
            try:
                match_columns(part, header, required=[name], optional=[])
            except TableError as error:
                errors.setdefault(name, error)
    return tuple(errors.values())
