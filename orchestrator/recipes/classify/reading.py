"""Checks the rows of both splits, and settles their task and classes. Nothing here imports torch."""

import functools
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data.cells import Warn, fold, structure, text_of
from orchestrator.data.faults import Faults, Invalid
from orchestrator.data.tables import Cells, Row, Table
from orchestrator.recipes.classify import labels
from orchestrator.recipes.classify.config import Data

UNUSABLE = -1
BEARING = ("weight", "weights", "sample weight", "sample weights", "text pair", "split")  # columns that may matter


def _advice(value: Any) -> str:
    if isinstance(value, list) and len(value) == 2 and all(isinstance(item, str) for item in value):
        return ". If these are pairs, save them as two columns, for data.text and data.text_pair"
    if isinstance(value, list) and value and isinstance(value[0], str | int):
        return ". These seem to be tokens. Save each row's text as one string"
    return ". Save the text to train on as a column of its own"


class Reading:
    """One table. For each row it holds a number: the label's code in `column`, or else the score."""

    def __init__(self, table: Table, data: Data, faults: Faults) -> None:
        self.table, self.data, self.faults = table, data, faults
        self.names = [data.text, *filter(None, [data.text_pair])]
        self.declared = {} if data.task == "regression" else table.classes(data.label)
        self.column, self.codes = labels.Column(), array("d" if data.task == "regression" else "i")
        self.indices: list[list[int] | None] = []  # by code
        usable, filled = bytearray(), set()
        for place, cells in self._rows(faults):
            try:
                texts = self._texts(cells, functools.partial(faults.warn, place))
                if not "".join(texts).strip():
                    faults.warn(place, "this row has no text, so its label is learned for an empty one")
                filled |= {name for name, text in zip(self.names, texts, strict=True) if text.strip()}
                if data.task == "regression":
                    code: Any = labels.score(cells[data.label], data.label)
                else:
                    label = labels.read(cells[data.label], self.declared.get(place.file, ()), data)
                    code = self.column.add(label, place)
                    if label == "":
                        faults.warn(place, f"this row's {data.label} is empty, which is read as no class")
            except Invalid as error:
                faults.invalid(place, error)
                code = None
            usable.append(code is not None)
            self.codes.append(UNUSABLE if code is None else code)
        self.usable = numpy.frombuffer(usable, bool)
        self.require_rows()
        if empty := [name for name in self.names if name not in filled]:
            raise TrialError(f"{table.name}: the column {empty[0]} is empty in every row.")

    def require_rows(self) -> None:
        if not self.usable.any():
            reasons = "".join(f"\n{text}" for text in self.faults.settle())
            raise TrialError(f"{self.table.name} has no {'usable ' * bool(reasons)}rows.{reasons}")

    def _rows(self, faults: Faults) -> Iterator[Row]:
        return self.table.rows([*self.names, self.data.label], faults=faults)

    def _texts(self, cells: Cells, warn: Warn) -> list[str]:
        for name in self.names:
            if isinstance(cell := cells[name], str) and cell.startswith(("['", '["', "[{")) and structure(cell) != cell:
                warn(f"this row's {name} seems to be a list that was saved as text. It is read with its brackets")
        return [text_of(cells[name], name, warn, _advice) for name in self.names]

    def texts(self, rows: numpy.ndarray) -> Iterator[list[str]]:
        """Reads the table again for these rows."""
        wanted = numpy.zeros(len(self.usable), bool)
        wanted[rows] = True
        for is_wanted, (_, cells) in zip(wanted, self._rows(Faults()), strict=True):
            if is_wanted:
                yield self._texts(cells, lambda _: None)

    def assign(self, classes: labels.Classes) -> None:
        """Finds each label's classes, and leaves out the rows that have none of them."""
        refused: dict[int, Invalid | None] = {}
        for label, code in self.column.codes.items():
            try:
                indices, fault = classes.indices(label), None
            except Invalid as error:
                indices, fault = None, error
            self.indices.append(indices)
            if indices is None:
                refused[code] = fault
        for at, (place, cells) in enumerate(self._rows(Faults())) if refused else ():
            if self.codes[at] in refused:
                self.usable[at] = False
                if fault := refused[self.codes[at]]:
                    self.faults.invalid(place, fault)
                else:
                    marker = labels.label_text(cells[self.data.label])
                    self.faults.leave_out(
                        place, f"this row is labelled {marker}, which is none of the declared classes"
                    )
        self.require_rows()


class Found(NamedTuple):
    readings: dict[str, Reading]
    task: str
    classes: list[str]
    warnings: list[str]


def read(tables: Mapping[str, Table], data: Data) -> Found:
    faults = Faults(data.skip_invalid)
    readings = {split: Reading(table, data, faults) for split, table in tables.items()}
    train = readings["train"]
    header = train.table.columns([*train.names, data.label])
    used = {fold(name) for name in (*train.names, data.label)}
    unused = ", ".join(name for name in header if fold(name) in BEARING and fold(name) not in used)
    notes = [f"{train.table.name} has columns that training does not use: {unused}."] * bool(unused)
    if data.task == "regression":
        scores = numpy.asarray(train.codes)[train.usable]
        if numpy.unique(scores[scores < 0]).tolist() == [-1] and len(numpy.unique(scores)) > 3:
            notes.append(f"{train.table.name}: -1 is the only negative {data.label}. It is learned, not left out.")
        return Found(readings, data.task, [data.label], [*faults.settle(), *notes])
    several = data.task == "multi_label" or any(reading.column.has_lists for reading in readings.values())
    declared = list(dict.fromkeys(name for names in train.declared.values() for name in names))
    classes = labels.Classes.of(train.column, declared, data, several)
    if len(classes.names) < 2 - several:
        faults.settle()
        found = f"only the class {classes.names[0]!r}" if classes.names else "no class"
        raise TrialError(f"{train.table.name} has {found}. Is data.label the right column?")
    for reading in readings.values():
        reading.assign(classes)
    if several and not data.task:
        notes.append(
            f"{train.table.name} has lists of labels, so the task is multi_label, and eval/accuracy is the share of "
            "rows with every class right. Set data.task to multi_label to rank by eval/f1_micro by default."
        )
    notes += classes.doubts(train.column, data)
    return Found(readings, "multi_label" if several else "single_label", classes.names, [*faults.settle(), *notes])
