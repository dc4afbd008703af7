"""Keeps every value of the objectives on disk, so that any series can still become the trial's curve."""

import io
import marshal
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from orchestrator.recipes.capture.readings import Position, Times

ROWS_PER_BATCH = 1000


class Row(NamedTuple):
    """One value of an objective."""

    objective: str
    series: int  # the index of its series
    number: float
    others: dict[str, float]  # the metrics that came with it, and are no objectives
    step: int | None
    position: Position
    read_between: Times


# A Row as a plain tuple, which is quicker to build and which marshal can write.
PlainRow = tuple[str, int, float, dict[str, float], int | None, Position, Times]


class Spool:
    """Rows in the order in which they came. A short run needs no file."""

    def __init__(self) -> None:
        self._batch: list[PlainRow] = []
        self._file: IO[bytes] | None = None

    def append(self, row: PlainRow) -> None:
        """Add a row at the end."""
        self._batch.append(row)
        if len(self._batch) == ROWS_PER_BATCH:
            self._file = self._file or tempfile.TemporaryFile(prefix="sweep-series-")  # noqa: SIM115
            self._file.seek(0, io.SEEK_END)
            data = marshal.dumps(self._batch)
            self._file.write(len(data).to_bytes(8) + data)
            self._batch = []

    def __iter__(self) -> Iterator[Row]:
        if self._file:
            self._file.seek(0)
            while size := int.from_bytes(self._file.read(8)):
                yield from map(Row._make, marshal.loads(self._file.read(size)))
        yield from map(Row._make, self._batch)

    def close(self) -> None:
        """Remove the file."""
        if self._file:
            self._file.close()
            self._file = None
