"""Reads a table as trees of turns, and collects every fault in it. Nothing here imports torch."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Protocol

from orchestrator.core.recipe import Finding, Level
from orchestrator.data import tables
from orchestrator.recipes.chat.sections import PROMPT_COLUMNS, Data

NAMED_ROWS = 10
ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "developer": "system"}


class Table(Protocol):
    name: str

    def columns(self, wanted: Sequence[str] = ()) -> list[str]: ...

    def rows(self, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[tables.Row]: ...


@dataclass
class File:
    name: str

    def columns(self, wanted: Sequence[str] = ()) -> list[str]:
        return tables.columns(self.name, wanted)

    def rows(self, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[tables.Row]:
        return tables.rows(self.name, required, optional)


@dataclass(slots=True)
class Turn:
    prompt: str
    answer: str
    system: str = ""
    parent: int | None = None  # the previous turn's place in the same list
    cells: dict[str, Any] | None = None  # the source row. Of a `messages` list, only the last turn has it


@dataclass
class Reading:
    name: str
    split: str
    turns: list[Turn] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def fault(self, lines: Sequence[int], text: str, level: Level = Level.ERROR) -> None:
        if lines:
            others = ", ".join(map(str, lines[1:NAMED_ROWS]))
            rest = f" and {len(lines) - NAMED_ROWS:,} more" if len(lines) > NAMED_ROWS else ""
            also = f" Likewise at {others}{rest}." if others else ""
            self.findings.append(Finding(f"data.{self.split}", f"{self.name}:{lines[0]}: {text}.{also}", level))

    def refuse(self, text: str, key: str | None = None) -> None:
        self.findings.append(Finding(key or f"data.{self.split}", text))


def is_null(value: Any) -> bool:
    return value is None or value != value


def text_of(value: Any) -> str:
    if is_null(value):
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def _id_of(value: Any) -> Decimal | str | None:
    text = text_of(value).strip()
    return Decimal(text) if re.fullmatch(r"[+-]?\d+(\.\d*)?", text, re.ASCII) else text or None


def read(table: Table, data: Data, split: str) -> Reading:
    reading = Reading(table.name, split)
    try:
        named = _find_columns(table, data, reading)
        if reading.findings:
            return reading
        rows = list(table.rows(named, [name for name in reading.columns if name not in named]))
    except tables.TableError as error:
        reading.refuse(str(error))
        return reading
    if not rows:
        reading.refuse(f"{table.name} has no rows.")
    elif data.messages:
        _read_messages(rows, data.messages, reading)
    else:
        _read_turns(rows, data, reading)
        if data.parent_id in named:
            _link(rows, data, reading)
    return reading


def _find_columns(table: Table, data: Data, reading: Reading) -> list[str]:
    """The columns that the keys name and that the table has."""
    lenient = reading.split == "validation"
    wanted: list[tuple[str, str | None, bool]] = [("messages", data.messages, True)]
    if not data.messages:
        wanted = [("prompt", name, data.prompt != PROMPT_COLUMNS) for name in data.prompt]
        wanted += [("answer", data.answer, True), ("system", data.system, not lenient)]
        wanted += [("parent_id", data.parent_id, not lenient)]
    header = table.columns([name for _, name, _ in wanted if name])
    reading.columns = [name for name, count in Counter(header).items() if name and count == 1]
    found: list[str] = []

    def find(key: str, name: str, required: bool) -> None:
        try:
            found.extend(tables.match_columns(table.name, header, [name] * required, [name]))
        except tables.TableError as error:
            reading.refuse(f"data.{key}: {error}", f"data.{key}")

    for key, name, required in wanted:
        if name:
            find(key, name, required)
    if not data.messages and data.prompt == PROMPT_COLUMNS and not set(found) & set(PROMPT_COLUMNS):
        find("prompt", PROMPT_COLUMNS[0], True)
    if data.parent_id == data.id:
        reading.refuse(f"data.id and data.parent_id are both {data.id}. Name two columns.", "data.parent_id")
    elif data.parent_id in found:
        find("id", data.id, True)
    return found


def _read_turns(rows: list[tables.Row], data: Data, reading: Reading) -> None:
    for _, cells in rows:
        parts = [text for name in data.prompt if (text := text_of(cells.get(name))).strip()]
        system = text_of(cells.get(data.system)) if data.system else ""
        answer = text_of(cells[data.answer])
        reading.turns.append(
            Turn(data.prompt_separator.join(parts), answer, system * bool(system.strip()), None, cells)
        )
    reading.fault([line for line, cells in rows if is_null(cells[data.answer])], f"this row has no {data.answer}")
    unprompted = [line for (line, _), turn in zip(rows, reading.turns, strict=True) if not turn.prompt]
    reading.fault(unprompted, "this row's prompt is empty", Level.WARNING)


def _link(rows: list[tables.Row], data: Data, reading: Reading) -> None:
    assert data.parent_id
    lines, turns = [line for line, _ in rows], reading.turns
    ids, parents = ([_id_of(cells[name]) for _, cells in rows] for name in (data.id, data.parent_id))
    places = {name: at for at, name in reversed(list(enumerate(ids))) if name is not None}
    counts = Counter(ids)
    shared = [line for line, name in zip(lines, ids, strict=True) if name is not None and counts[name] > 1]
    reading.fault(shared, f"this row shares its {data.id} with another")
    for turn, parent in zip(turns, parents, strict=True):
        turn.parent = None if parent is None else places.get(parent)
    own = {at for at, turn in enumerate(turns) if turn.parent == at}
    reading.fault([lines[at] for at in sorted(own)], "this row is its own parent")
    reading.fault([lines[at] for at in sorted(_in_cycles(turns) - own)], "this row's parents form a cycle")
    if all(turn.parent is not None for turn in turns):
        reading.refuse(f"{reading.name} has no first turn. Leave {data.parent_id} empty where a conversation starts.")
    orphans = [lines[at] for at, turn in enumerate(turns) if parents[at] is not None and turn.parent is None]
    if all(turn.parent is None for turn in turns):
        reading.fault(orphans, f"no {data.parent_id} in the file, such as this row's, is found in the column {data.id}")
    else:
        reading.fault(orphans, "this row's parent is absent, so it starts a conversation", Level.WARNING)


def _in_cycles(turns: list[Turn]) -> set[int]:
    walks: dict[int, int] = {}  # a turn, to the walk that first reached it
    found: set[int] = set()
    for start in range(len(turns)):
        at: int | None = start
        while at is not None and at not in walks:
            walks[at], at = start, turns[at].parent
        while at is not None and walks[at] == start and at not in found:
            found.add(at)
            at = turns[at].parent
    return found


def _read_messages(rows: list[tables.Row], column: str, reading: Reading) -> None:
    faults: dict[str, list[int]] = {}
    for line, cells in rows:
        try:
            turns = _turns_of(cells[column])
        except ValueError as error:
            faults.setdefault(f"this row's {column} {error}", []).append(line)
            continue
        for at, turn in enumerate(turns[1:]):
            turn.parent = len(reading.turns) + at
        turns[-1].cells = cells
        reading.turns += turns
    for text, lines in faults.items():
        reading.fault(lines, text)


def _turns_of(cell: Any) -> list[Turn]:
    """Also from the ShareGPT spelling, with `from` and `value`."""
    try:
        items = json.loads(cell, strict=False) if isinstance(cell, str) else cell
        roles = [ROLES.get(role := (x.get("role") or x["from"]).strip().lower(), role) for x in items]
        contents = [x["content"] if "content" in x else x["value"] for x in items]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError("must be a JSON list of objects with a role and a content") from None
    texts = [_content_text(content) for content in contents]
    start = int(roles[:1] == ["system"])
    pairs = (len(roles) - start) // 2
    if not pairs or roles[start:] != ["user", "assistant"] * pairs:
        raise ValueError("must alternate user and assistant, after at most one system message, and end with an answer")
    if any(map(is_null, contents[start + 1 :: 2])):
        raise ValueError("has an answer without content")
    turns = [Turn(*pair) for pair in zip(texts[start::2], texts[start + 1 :: 2], strict=True)]
    turns[0].system = texts[0] if start and texts[0].strip() else ""
    return turns


def _content_text(content: Any) -> str:
    if not isinstance(content, list):
        return text_of(content)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("has content that is not text")
    return "".join(part["text"] for part in content)
