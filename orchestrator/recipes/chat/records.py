"""Stores rows of conversations in a file, from which each can be read by its number.

`STEM.rows` has one line of JSON for each row, and `STEM.rows.npy` has the byte offsets between those lines.
"""

import dataclasses
import itertools
import json
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy

from orchestrator.data.faults import Place
from orchestrator.recipes.chat.turns import Record, Turn

TURN_FIELDS = [field.name for field in dataclasses.fields(Turn)]


class RecordWriter:
    """Appends records to a new file, which can be read once the writer is closed."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._offsets = array("q", [0])
        self._file = open(f"{stem}.rows", "wb")  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def add(self, record: Record) -> None:
        """Write a record as the next row."""
        turns = [[getattr(turn, name) for name in TURN_FIELDS] for turn in record.turns]
        line = json.dumps([record.place, turns, record.cells], default=str)
        written_bytes = self._file.write(f"{line}\n".encode())
        self._offsets.append(self._offsets[-1] + written_bytes)

    def copy(self, source: "RecordFile", rows: numpy.ndarray) -> None:
        """Write these rows of another file as the next rows, without parsing them. They must be in rising order."""
        for line in source.lines(rows):
            self._offsets.append(self._offsets[-1] + self._file.write(line))

    def close(self) -> None:
        """Close the file, and save the offsets of its rows beside it."""
        self._file.close()
        numpy.save(f"{self._stem}.rows.npy", self._offsets)


class RecordFile:
    """Reads what a RecordWriter wrote. Each access gives a new record, which the caller may change."""

    def __init__(self, stem: Path) -> None:
        self._path = f"{stem}.rows"
        self._offsets = numpy.load(f"{stem}.rows.npy")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def lines(self, rows: numpy.ndarray) -> Iterator[bytes]:
        """Yield these rows as they are stored, in the file's order."""
        is_wanted = numpy.zeros(len(self), bool)
        is_wanted[rows] = True
        with open(self._path, "rb") as file:
            yield from itertools.compress(file, is_wanted)

    def __getitem__(self, row: int) -> Record:
        start = self._offsets[row]
        end = self._offsets[row + 1]
        # The file is opened for each read, since forked data loaders would share an open file's position.
        with open(self._path, "rb", buffering=0) as file:
            file.seek(start)
            place, turns, cells = json.loads(file.read(end - start))
        return Record(place=Place(*place), turns=[Turn(*values) for values in turns], cells=cells)
