"""The rows of a JSON file: one a line, an array of them, or a table as pandas and others wrap it."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from orchestrator.data.faults import BadRow, TableError
from orchestrator.data.streams import open_text, stamp, suffix

SUFFIXES = (".jsonl", ".ndjson", ".json")
BLOCK = 1 << 16  # characters
BETWEEN = re.compile(r"[\s,\ufeff]*")
MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})
Numbered = Iterator[tuple[int, Any]]


def rows(path: str, bad: BadRow, whole: bool = True) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line or, in a file that is one value, its number. `whole` is as for `open_text`."""
    with open_text(path, whole=False) as file:
        start = file.read(BLOCK).lstrip()
    first, second = [*itertools.islice(filter(str.strip, start.split("\n")), 2), "", ""][:2]
    # A value that spans lines has indented ones, or none that is whole.
    by_line = first.rstrip() != "{" and (_is_object(first) or not second or _is_object(second))
    with open_text(path, whole) as file:
        items = _values(path, file) if start.startswith("[") or not by_line else _lines(file, bad)
        if suffix(path) == ".json" or not by_line:
            head = list(itertools.islice(items, 2))
            alone = len(head) == 1 and not start.startswith("[") and isinstance(head[0][1], dict)
            items = enumerate(_unwrapped(path, head[0][1]), start=1) if alone else itertools.chain(head, items)
        for number, item in items:
            if item and isinstance(item, dict):
                yield number, item
            elif item:
                bad(number, "each row must be a JSON object")


def _is_object(line: str) -> bool:
    return line.startswith("{") and line.rstrip().endswith("}")


def _why(error: Exception) -> str:
    return re.sub("( starting)? at$", "", getattr(error, "msg", "it is too large or too deep"))


def _lines(file: IO[str], bad: BadRow) -> Numbered:
    for line, text in enumerate(file, start=1):
        try:
            value = json.loads(text.lstrip("\ufeff")) if text.strip() else None
        except (ValueError, RecursionError) as error:
            bad(line, f"not valid JSON ({_why(error)})")
            continue
        if value is not None:
            yield line, value


def _values(path: str, file: IO[str]) -> Numbered:
    """The items of an array by their numbers, or values that follow each other by their lines, a few at a time."""
    decoder, text, line, count = json.JSONDecoder(), file.read(BLOCK), 1, 0
    in_array = is_array = text.lstrip().startswith("[")
    at = text.index("[") + 1 if is_array else 0
    line += text.count("\n", 0, at)
    while True:
        start = BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if in_array else "[") and is_array:
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            where, why = getattr(error, "pos", at), _why(error)
            cut_short = where > len(text) - 16 or why.startswith("Unterminated string")
            if cut_short and (more := file.read(max(BLOCK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            line += text.count("\n", at, where)
            raise TableError(f"{path}:{line}: not valid JSON ({why}).") from None
        count += 1
        yield count if is_array else line, value
        line, at = line + text.count("\n", at, end), end


def _unwrapped(path: str, whole: dict[str, Any]) -> Iterable[Any]:
    """The rows of a file that holds one object."""
    values = list(whole.values())
    lists = {name: x for name, x in whole.items() if x and isinstance(x, list) and isinstance(x[0], dict)}
    if any(x[0].keys() >= keys for x in lists.values() for keys in MESSAGE_KEYS):  # one conversation
        return [whole]
    if len(lists) > 1:
        raise TableError(f"{path} holds several lists of rows: {', '.join(lists)}. Save each as a file of its own.")
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if lists:
            return next(iter(lists.values()))
        if whole.keys() - {"index"} == {"columns", "data"}:
            return [dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]
        if all(isinstance(x, list) for x in values):
            return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
        if values and all(isinstance(x, dict) for x in values):
            if not all(index.isdecimal() for index in values[0]):
                return values
            indices = dict.fromkeys(index for column in values for index in column)
            return [{name: column.get(index) for name, column in whole.items()} for index in indices]
    return [whole]


def columns(path: str, enough: Sequence[str] | None = None) -> list[str]:
    """The keys of all rows, or of the first ones that have `enough` among them."""
    return list(_columns(path, None if enough is None else frozenset(enough), *stamp(path)))


@functools.lru_cache(maxsize=4096)
def _columns(path: str, enough: frozenset[str] | None, *_stamp: int) -> tuple[str, ...]:
    if enough is not None:
        with contextlib.suppress(TableError):  # settling the encoding takes a whole reading, which few rows seldom need
            return _keys(path, enough, whole=False)
    return _keys(path, enough, whole=True)


def _keys(path: str, enough: frozenset[str] | None, whole: bool) -> tuple[str, ...]:
    names: dict[str, Any] = {}
    faults: list[str] = []

    def note(line: int, text: str) -> None:
        faults[:] = faults or [f"{path}:{line}: {text}."]

    for _, item in rows(path, note, whole):
        names |= dict.fromkeys(item)
        if enough is not None and enough <= names.keys():
            break
    if faults and not names:
        raise TableError(faults[0])
    return tuple(names)
