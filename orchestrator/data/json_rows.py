"""Reads the rows of a JSON file: one on each line, an array of them, or a table as pandas and others wrap it."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import IO, Any, Literal

from orchestrator.core.stamps import FileStamp
from orchestrator.data.faults import BadRow, TableError
from orchestrator.data.streams import open_text, stamp, suffix

SUFFIXES = (".jsonl", ".ndjson", ".json")
BLOCK = 1 << 16  # characters
# A syntax error this near the end of a block may only be a token, such as `-Infinity`, that the block cuts in two.
LONGEST_TOKEN = 16
SEPARATORS = re.compile(r"[\s,\ufeff]*")
MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})

# "lines" has one value on each line, and "values" has values that may span lines.
Layout = Literal["array", "lines", "values"]
NumberedValues = Iterator[tuple[int, Any]]

_skips_falsy_rows = ContextVar("skips_falsy_rows", default=False)


@contextlib.contextmanager
def skipping_falsy_rows() -> Iterator[None]:
    """Within this context, skip rows such as `0`, `null` or `[]` silently, instead of treating them as bad rows.

    The versions that wrote store format 1 did that. This serves to check whether their trials misread a table.
    """
    token = _skips_falsy_rows.set(True)
    try:
        yield
    finally:
        _skips_falsy_rows.reset(token)


def rows(path: str, on_bad_row: BadRow, whole: bool = True) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row with its line number, or with its position from 1 if the file is one array or one wrapped table.

    An empty object is skipped, as an empty row of a CSV file is. Any value that is not an object goes to `on_bad_row`.
    With `whole` false, the encoding is judged by the file's start alone.
    """
    layout = _detect_layout(path)
    with open_text(path, whole) as file:
        values = _parse_lines(file, on_bad_row) if layout == "lines" else _parse_stream(path, file)
        may_wrap_a_table = layout == "values" or (layout == "lines" and suffix(path) == ".json")
        if may_wrap_a_table:
            values = _unwrap_if_single_object(path, values)
        for number, value in values:
            if isinstance(value, dict):
                if value:
                    yield number, value
            elif value or not _skips_falsy_rows.get():
                on_bad_row(number, "each row must be a JSON object")


def _detect_layout(path: str) -> Layout:
    """Tell how the file's values are laid out, from its first two lines that are not blank."""
    with open_text(path, whole=False) as file:
        start = file.read(BLOCK).lstrip()
    lines = (line for line in start.split("\n") if line.strip())
    first = next(lines, "").rstrip()
    second = next(lines, "").rstrip()
    if first == "[]" and _looks_like_object(second):  # a bad first row, and not an array of the rows
        return "lines"
    if first.startswith("["):
        return "array"
    # If either line is a whole object without indentation, or if there is only one line, each line is one value.
    if first != "{" and (_looks_like_object(first) or not second or _looks_like_object(second)):
        return "lines"
    return "values"


def _looks_like_object(line: str) -> bool:
    return line.startswith("{") and line.endswith("}")


def _reason(error: Exception) -> str:
    """Return the JSON parser's complaint, without the words that lead to a position."""
    message = getattr(error, "msg", "it is too large or too deep")
    return re.sub("( starting)? at$", "", message)


def _parse_lines(file: IO[str], on_bad_row: BadRow) -> NumberedValues:
    """Yield the number and the value of each line that is not blank."""
    for line, text in enumerate(file, start=1):
        if not text.strip():
            continue
        try:
            # Files that were joined end to end may have a byte order mark at the start of any line.
            value = json.loads(text.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            on_bad_row(line, f"not valid JSON ({_reason(error)})")
            continue
        yield line, value


def _parse_stream(path: str, file: IO[str]) -> NumberedValues:
    """Yield the items of an array with their numbers, or values that follow each other with their lines.

    Only a block of the file is held at a time. Arrays that follow each other are read as one.
    """
    decoder = json.JSONDecoder()
    buffer = file.read(BLOCK)
    is_array = buffer.lstrip().startswith("[")
    inside_array = False
    position = 0
    line = 1  # of `position`
    count = 0
    while True:
        start = _skip_separators(buffer, position)
        line += buffer.count("\n", position, start)
        position = start
        if is_array and buffer.startswith("]" if inside_array else "[", position):
            inside_array = not inside_array
            position += 1
            continue
        try:
            value, end = decoder.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            error_position = getattr(error, "pos", position)
            reason = _reason(error)
            may_be_cut_short = error_position > len(buffer) - LONGEST_TOKEN or reason.startswith("Unterminated string")
            # Reading as much again as is pending keeps a very long value from being parsed over and over.
            more = file.read(max(BLOCK, len(buffer) - position)) if may_be_cut_short else ""
            if more:
                buffer = buffer[position:] + more
                position = 0
                continue
            if position == len(buffer) and not inside_array:  # the file has ended after a complete value
                return
            line += buffer.count("\n", position, error_position)
            raise TableError(f"{path}:{line}: not valid JSON ({reason}).") from None
        count += 1
        yield (count if is_array else line), value
        line += buffer.count("\n", position, end)
        position = end


def _skip_separators(text: str, position: int) -> int:
    """Return the first position from `position` on that holds neither white space nor a comma."""
    separators = SEPARATORS.match(text, position)
    return separators.end() if separators else position


def _unwrap_if_single_object(path: str, values: NumberedValues) -> NumberedValues:
    """Return the numbered rows inside the file's only object. If the file holds anything else, return its values."""
    first_two = list(itertools.islice(values, 2))
    if len(first_two) == 1:
        _, only_value = first_two[0]
        if isinstance(only_value, dict):
            return enumerate(_rows_inside(path, only_value), start=1)
    return itertools.chain(first_two, values)


def _rows_inside(path: str, document: dict[str, Any]) -> Iterable[Any]:
    """Return the rows of a file whose only value is the object `document`.

    They are the items of its one list of objects, or the rows of a table that pandas wrote. Otherwise, or if the list
    holds chat messages, the object itself is the only row. Raise TableError if it has several lists of objects.
    """
    row_lists = {
        name: value
        for name, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    is_one_conversation = any(items[0].keys() >= keys for items in row_lists.values() for keys in MESSAGE_KEYS)
    if is_one_conversation:
        return [document]
    if len(row_lists) > 1:
        raise TableError(f"{path} holds several lists of rows: {', '.join(row_lists)}. Save each as a file of its own.")
    if row_lists:
        return list(next(iter(row_lists.values())))
    try:
        return _rows_of_data_frame(document)
    except (ValueError, TypeError, KeyError):
        return [document]


def _rows_of_data_frame(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of a table in one of pandas's orientations. Raises ValueError or TypeError if it is in none."""
    values = list(document.values())
    if document.keys() - {"index"} == {"columns", "data"}:  # "split"
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if all(isinstance(value, list) for value in values):  # "list": {column: [cell, ...]}
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        raise ValueError("not a data frame")
    if not all(key.isdecimal() for key in values[0]):  # "index": {index: {column: cell}}
        return values
    indices = dict.fromkeys(index for column in values for index in column)  # "columns": {column: {index: cell}}
    return [{name: column.get(index) for name, column in document.items()} for index in indices]


def columns(path: str, enough: Sequence[str] | None = None) -> list[str]:
    """Return the keys of all rows. With `enough`, stop reading as soon as those keys have all appeared."""
    enough_keys = None if enough is None else frozenset(enough)
    return list(_cached_columns(path, enough_keys, stamp(path)))


@functools.lru_cache(maxsize=4096)
def _cached_columns(path: str, enough: frozenset[str] | None, _stamp: FileStamp) -> tuple[str, ...]:
    """Return the keys as `columns` does. The stamp only keeps the cache from answering for a changed file."""
    if enough is not None:
        # To be sure of the encoding takes a reading of the whole file, which the first few rows seldom need.
        with contextlib.suppress(TableError):
            return _collect_keys(path, enough, whole=False)
    return _collect_keys(path, enough, whole=True)


def _collect_keys(path: str, enough: frozenset[str] | None, whole: bool) -> tuple[str, ...]:
    """Return the rows' keys in the order in which they appear. Raises TableError if there are only bad rows."""
    keys: dict[str, None] = {}
    first_fault = None

    def remember_first_fault(line: int, text: str) -> None:
        nonlocal first_fault
        if first_fault is None:
            first_fault = f"{path}:{line}: {text}."

    for _, row in rows(path, remember_first_fault, whole):
        keys |= dict.fromkeys(row)
        if enough is not None and enough <= keys.keys():
            break
    if first_fault and not keys:
        raise TableError(first_fault)
    return tuple(keys)
