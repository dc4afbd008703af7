"""Reads a table as trees of rows, and collects every fault in it. Nothing here imports torch."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy

from orchestrator.core.findings import Finding, Level
from orchestrator.data import tables
from orchestrator.data.cells import fold, is_blank, shown
from orchestrator.data.faults import Faults, Invalid, TableError
from orchestrator.recipes.chat import layouts, trees
from orchestrator.recipes.chat.sections import PROMPT_COLUMNS, Data
from orchestrator.recipes.chat.turns import Record

Keep = Callable[[Record], object]


@dataclass
class Reading:
    """It holds a few numbers for each row, and no text."""

    name: str
    split: str
    parents: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, int))
    usable: numpy.ndarray = field(default_factory=lambda: numpy.zeros(0, bool))
    columns: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    skipped: int = 0

    @property
    def has_failed(self) -> bool:
        return any(finding.level is Level.ERROR for finding in self.findings)

    def refuse(self, text: str, key: str | None = None) -> None:
        self.findings.append(Finding(key or f"data.{self.split}", text))


def read(table: tables.Table, data: Data, split: str, keep: Keep | None = None) -> Reading:
    """`keep` is given every row in order, an unusable one without turns."""
    reading, faults = Reading(table.name, split), Faults(data.skip_invalid)
    try:
        required, optional = _find_columns(table, data, reading)
        if not reading.has_failed:
            _read_rows(table, data, required, optional, reading, faults, keep)
    except TableError as error:
        reading.refuse(str(error))
    reading.findings[:0] = faults.findings(f"data.{split}")
    reading.skipped = faults.skipped
    if not reading.usable.any() and not reading.has_failed:
        reasons = "".join(f"\n{finding.message}" for finding in reading.findings)
        reading.refuse(f"{table.name} has no {'usable ' * bool(reasons)}rows.{reasons}")
    return reading


def _find_columns(table: tables.Table, data: Data, reading: Reading) -> tuple[list[str], list[str]]:
    """Those that every file must have, and those that count in the files which have them."""
    strict = reading.split != "validation"
    wanted: list[tuple[str, str | None, bool]] = [("text", data.text, True)]
    if not data.text:
        turn = [("prompt", name, data.prompt != PROMPT_COLUMNS) for name in data.prompt]
        wanted = [("messages", data.messages, True)] if data.messages else [*turn, ("answer", data.answer, True)]
        # A list of messages may bring its own system text.
        wanted += [("system", data.system, strict and not data.messages), ("history", data.history, strict)]
        wanted += [("parent_id", data.parent_id, strict)]
    header = table.columns([name for _, name, _ in wanted if name])
    reading.columns = [name for name, count in Counter(header).items() if name and count == 1]
    found: dict[str, bool] = {}

    def find(key: str, name: str, required: bool) -> None:
        try:
            for _ in tables.match_columns(table.name, header, [name] * required, [name]):
                found[name] = required and key not in ("system", "history", "parent_id")
        except TableError as error:
            reading.refuse(f"data.{key}: {error}{'' if reading.findings else layouts.guess(header)}", f"data.{key}")

    for key, name, required in wanted:
        if name:
            find(key, name, required)
    if not (data.messages or data.text) and data.prompt == PROMPT_COLUMNS and found.keys().isdisjoint(PROMPT_COLUMNS):
        find("prompt", PROMPT_COLUMNS[0], True)
    if data.parent_id == data.id:
        reading.refuse(f"data.id and data.parent_id are both {data.id}. Name two columns.", "data.parent_id")
    elif data.parent_id in found:
        find("id", data.id, True)
    if data.system and data.messages and strict and data.system not in found and not reading.findings:
        text = f"data.system has no effect, since {table.name} has no column {data.system}."
        reading.findings.append(Finding("data.system", text, Level.WARNING))
    named = {fold(name) for name in found}
    for name in () if data.text else (x for x in layouts.FOR_THE_TEMPLATE if fold(x) not in named):
        find(name, name, False)
    return [x for x in found if found[x]], [x for x in found if not found[x]]


def _read_rows(
    table: tables.Table,
    data: Data,
    required: list[str],
    optional: list[str],
    reading: Reading,
    faults: Faults,
    keep: Keep | None,
) -> None:
    named = [*required, *optional]
    used = set(map(fold, named))
    suspects = [name for name in reading.columns if fold(name) not in used and layouts.bears_on_training(name)]
    others, unused, usable = [name for name in reading.columns if name not in named], [], bytearray()
    with contextlib.closing(trees.Links(data, faults)) as links:
        for place, cells in table.rows(required, [*optional, *others], faults):
            own = {name: cells.get(name) for name in named}
            unused += [name for name in suspects if name not in unused and not is_blank(cells.get(name))]
            turns = []
            try:
                turns = layouts.turns_of(own, data, functools.partial(faults.warn, place))
                if data.mask_prompt and not (turns := layouts.learned_part(turns)):
                    faults.leave_out(place, "this row gives every answer the weight 0")
            except Invalid as error:
                faults.invalid(place, error)
            usable.append(bool(turns))
            if keep:
                keep(Record(place, turns, {name: shown(cells.get(name)) for name in reading.columns}))
            if data.parent_id in named:
                links.add(place, own[data.id], own[data.parent_id])
        reading.parents, lost = numpy.full(len(usable), trees.NONE), ~numpy.frombuffer(usable, bool)
        if usable and data.parent_id in named:
            reading.parents, lost, fault = links.resolve(lost)
            if fault:
                reading.refuse(fault)
    reading.usable = ~lost
    if unused:
        text = f"{table.name} has columns that training does not use: {', '.join(map(layouts.unused, unused))}."
        reading.findings.append(Finding(f"data.{reading.split}", text, Level.WARNING))
