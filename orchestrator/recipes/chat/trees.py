"""Links rows to their parents by `data.id` and `data.parent_id`. The ids wait on disk."""

import re
import sqlite3
from decimal import Decimal
from typing import Any

import numpy

from orchestrator.data.cells import shown
from orchestrator.data.faults import Faults, Place
from orchestrator.recipes.chat.sections import Data

NONE = -1  # the parent of a first turn


def _id_of(value: Any) -> str | None:
    """7, 7.0 and 007 are one id."""
    text = shown(value).strip()
    is_number = len(text) < 1000 and re.fullmatch(r"[+-]?\d+(\.\d*)?", text, re.ASCII)
    return "\0{}/{}".format(*Decimal(text).as_integer_ratio()) if is_number else text or None


def ancestors(parents: numpy.ndarray, marked: numpy.ndarray | None = None) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Each row's root, or else a row of the cycle above it. And whether it or a row above it is marked."""
    above = numpy.where(parents == NONE, numpy.arange(len(parents)), parents)
    marked = numpy.zeros(len(parents), bool) if marked is None else marked
    for _ in range(len(parents).bit_length() + 1):  # each round doubles the reach
        marked, above = marked | marked[above], above[above]
    return above, marked


class Links:
    def __init__(self, data: Data, faults: Faults) -> None:
        self.data, self.faults, self._count = data, faults, 0
        self._rows = sqlite3.connect("")  # a temporary file
        self._rows.execute("create table rows (number integer primary key, id, parent, file, line)")

    def add(self, place: Place, own: Any, parent: Any) -> None:
        row = self._count, _id_of(own), _id_of(parent), place.file.encode(errors="replace").decode(), place.line
        self._rows.execute("insert into rows values (?, ?, ?, ?, ?)", row)
        self._count += 1

    def close(self) -> None:
        self._rows.close()

    def _place(self, row: int) -> Place:
        return Place(*self._rows.execute("select file, line from rows where number = ?", (int(row),)).fetchone())

    def resolve(self, unusable: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray, str | None]:
        """Each row's parent, the rows that are unusable now, and a fault of the whole table."""
        data, rows = self.data, numpy.arange(self._count)
        parents, (shared, named) = numpy.full(self._count, NONE), numpy.zeros((2, self._count), bool)
        self._rows.execute("create index by_id on rows (id)")
        query = """select number, parent is not null, (select min(number) from rows where id = own.parent),
            exists (select 1 from rows where id = own.id and number != own.number) from rows own"""
        for row, has_parent, parent, twice in self._rows.execute(query):
            named[row], parents[row], shared[row] = has_parent, NONE if parent is None else parent, twice
        roots, _ = ancestors(parents)
        cyclic = numpy.isin(rows, roots[parents[roots] != NONE])
        for found, text in (
            (shared, f"this row shares its {data.id} with another"),
            (parents == rows, "this row is its own parent"),
            (cyclic & (parents != rows), "this row's parents form a cycle"),
        ):
            for row in numpy.flatnonzero(found & ~unusable if self.faults.skip else found):
                self.faults.invalid(self._place(row), text)
            unusable = unusable | found
        _, lost = ancestors(parents, unusable)
        for row in numpy.flatnonzero(lost & ~unusable) if self.faults.skip else ():
            self.faults.invalid(self._place(row), "this row follows one that is unusable")
        orphans = numpy.flatnonzero(named & (parents == NONE))
        if len(orphans) and (parents == NONE).all():
            fault = f"no {data.parent_id} in the file, such as this row's, is found in the column {data.id}."
            return parents, lost, f"{self._place(orphans[0])}: {fault}"
        for row in orphans:
            self.faults.warn(self._place(row), "this row's parent is absent, so it starts a conversation")
        fault = f"{self._place(0).file} has no first turn. Leave {data.parent_id} empty where a conversation starts."
        return parents, lost, None if (parents == NONE).any() else fault
