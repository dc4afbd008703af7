"""Rows of conversations in a file, each of which can be read by its number."""

import dataclasses
import json
from array import array
from pathlib import Path

import numpy

from orchestrator.data.faults import Place
from orchestrator.recipes.chat.turns import Record, Turn

FIELDS = [field.name for field in dataclasses.fields(Turn)]


class Writer:
    def __init__(self, stem: Path) -> None:
        self._stem, self._ends = stem, array("q", [0])
        self._file = open(f"{stem}.rows", "wb")  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, record: Record) -> None:
        turns = [[getattr(turn, name) for name in FIELDS] for turn in record.turns]
        line = json.dumps([record.place, turns, record.cells], default=str)
        self._ends.append(self._ends[-1] + self._file.write(f"{line}\n".encode()))

    def close(self) -> None:
        self._file.close()
        numpy.save(f"{self._stem}.rows.npy", self._ends)


class Records:
    def __init__(self, stem: Path) -> None:
        self._path, self._ends = f"{stem}.rows", numpy.load(f"{stem}.rows.npy")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> Record:
        with open(self._path, "rb", buffering=0) as file:  # for each read, since loaders fork
            file.seek(self._ends[row])
            place, turns, cells = json.loads(file.read(self._ends[row + 1] - self._ends[row]))
        return Record(Place(*place), [Turn(*turn) for turn in turns], cells)
