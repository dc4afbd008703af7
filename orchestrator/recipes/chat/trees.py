"""Links rows to their parents by `data.id` and `data.parent_id`."""

import re
import sqlite3
from decimal import Decimal
from typing import NamedTuple

import numpy

from orchestrator.data.cells import display_text
from orchestrator.data.faults import Faults, Place
from orchestrator.recipes.chat.sections import Data

NO_PARENT = -1  # the parent of a first turn
NUMBER = re.compile(r"[+-]?\d+(\.\d*)?", re.ASCII)
MAX_NUMBER_CHARACTERS = 1000  # Python refuses to print much longer integers
# For each row: its number, whether it names a parent, that parent's number or null, and whether its id is a duplicate.
LINKS_QUERY = """
    select
        number,
        parent is not null,
        (select min(number) from rows where id = child.parent),
        exists (select 1 from rows where id = child.id and number != child.number)
    from rows child
"""


class Forest(NamedTuple):
    """The rows of a table as trees."""

    parents: numpy.ndarray  # for each row, its parent's row or NO_PARENT
    unusable: numpy.ndarray  # for each row, whether it or an ancestor cannot be used
    error: str | None = None  # a fault of the whole table


def _normalize_id(cell: object) -> str | None:
    """Return an id in a form in which 7, 7.0 and 007 are equal, or None for an empty cell."""
    text = display_text(cell).strip()
    if len(text) < MAX_NUMBER_CHARACTERS and NUMBER.fullmatch(text):
        numerator, denominator = Decimal(text).as_integer_ratio()
        return f"\0{numerator}/{denominator}"  # the NUL keeps it apart from an id that is the text 7/1
    return text or None


def _parent_or_self(parents: numpy.ndarray) -> numpy.ndarray:
    return numpy.where(parents == NO_PARENT, numpy.arange(len(parents)), parents)


def roots_of(parents: numpy.ndarray) -> numpy.ndarray:
    """Return each row's root. A row in or below a cycle has none, and gets a row of that cycle."""
    ancestors = _parent_or_self(parents)
    for _ in range(len(parents).bit_length() + 1):  # each round doubles the distance to the ancestor
        ancestors = ancestors[ancestors]
    return ancestors


def _spread_to_descendants(parents: numpy.ndarray, marked: numpy.ndarray) -> numpy.ndarray:
    """Return for each row whether it or any of its ancestors is marked."""
    ancestors = _parent_or_self(parents)
    for _ in range(len(parents).bit_length() + 1):  # each round doubles the distance to the ancestor
        marked = marked | marked[ancestors]
        ancestors = ancestors[ancestors]
    return marked


class ParentLinks:
    """Collects each row's id and its parent's id, and then joins them. The ids are kept on disk, in SQLite."""

    def __init__(self, data: Data, faults: Faults) -> None:
        self._data = data
        self._faults = faults
        self._row_count = 0
        self._database = sqlite3.connect("")  # a temporary file
        self._database.execute("create table rows (number integer primary key, id, parent, file, line)")

    def add(self, place: Place, row_id: object, parent_id: object) -> None:
        """Record the table's next row."""
        file = place.file.encode(errors="replace").decode()  # SQLite refuses a name that is not valid Unicode
        values = (self._row_count, _normalize_id(row_id), _normalize_id(parent_id), file, place.line)
        self._database.execute("insert into rows values (?, ?, ?, ?, ?)", values)
        self._row_count += 1

    def close(self) -> None:
        """Delete the temporary file."""
        self._database.close()

    def resolve(self, unusable: numpy.ndarray) -> Forest:
        """Find each row's parent, and record the faults of the links. `unusable` marks the rows with other faults."""
        parents = numpy.full(self._row_count, NO_PARENT)
        names_a_parent = numpy.zeros(self._row_count, bool)
        has_duplicate_id = numpy.zeros(self._row_count, bool)
        self._database.execute("create index by_id on rows (id)")
        for row, has_parent_id, parent, is_duplicate in self._database.execute(LINKS_QUERY):
            names_a_parent[row] = has_parent_id
            has_duplicate_id[row] = is_duplicate
            if parent is not None:
                parents[row] = parent
        unusable = self._reject_broken_links(parents, has_duplicate_id, unusable)

        is_root = parents == NO_PARENT
        orphans = numpy.flatnonzero(names_a_parent & is_root)
        parent_column = self._data.parent_id
        error = None
        if len(orphans) and is_root.all():
            error = (
                f"{self._place(orphans[0])}: no {parent_column} in the file, such as this row's, "
                f"is found in the column {self._data.id}."
            )
        elif not is_root.any():
            error = f"{self._place(0).file} has no first turn. Leave {parent_column} empty where a conversation starts."
        else:
            for row in orphans:
                self._faults.warn(self._place(row), "this row's parent is absent, so it starts a conversation")
        return Forest(parents=parents, unusable=unusable, error=error)

    def _reject_broken_links(
        self, parents: numpy.ndarray, has_duplicate_id: numpy.ndarray, unusable: numpy.ndarray
    ) -> numpy.ndarray:
        """Record duplicate ids and cycles as faults. Return the rows that are now unusable, with their descendants."""
        rows = numpy.arange(self._row_count)
        roots = roots_of(parents)
        # A real root has no parent. The "roots" that have one are the rows of the cycles.
        is_in_cycle = numpy.isin(rows, roots[parents[roots] != NO_PARENT])
        is_own_parent = parents == rows
        rows_by_fault = {
            f"this row shares its {self._data.id} with another": has_duplicate_id,
            "this row is its own parent": is_own_parent,
            "this row's parents form a cycle": is_in_cycle & ~is_own_parent,
        }
        for text, is_faulty in rows_by_fault.items():
            # A row that is left out must be counted only once.
            self._record_invalid(is_faulty & ~unusable if self._faults.skip else is_faulty, text)
            unusable = unusable | is_faulty
        with_descendants = _spread_to_descendants(parents, unusable)
        if self._faults.skip:
            self._record_invalid(with_descendants & ~unusable, "this row follows one that is unusable")
        return with_descendants

    def _record_invalid(self, is_invalid: numpy.ndarray, text: str) -> None:
        for row in numpy.flatnonzero(is_invalid):
            self._faults.invalid(self._place(row), text)

    def _place(self, row: int) -> Place:
        file, line = self._database.execute("select file, line from rows where number = ?", (int(row),)).fetchone()
        return Place(file=file, line=line)
