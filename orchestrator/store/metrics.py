"""Logged metrics, as Parquet files with one row for each value. A file never changes once it is written."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.core.errors import StoreDamaged, StoreDown, StoreError
from orchestrator.core.records import Log
from orchestrator.core.trial_record import MetricsFile, TrialRecord
from orchestrator.store.backends.files import Files

COLUMNS = ["id", "step", "metric", "value", "time", "attempt", "record"]
MOST_ROWS = 500_000  # that parts are merged up to
_ENCODINGS = dict.fromkeys(("step", "time", "record"), "DELTA_BINARY_PACKED") | {"value": "BYTE_STREAM_SPLIT"}


@dataclass
class NewPart:
    trial: str
    part: MetricsFile
    replaces: list[MetricsFile]
    logs: list[Log]


def next_part(trial: TrialRecord, epoch: int) -> NewPart:
    """Moves the trial's logs into a part that is yet to be written. It takes in smaller ones, so there are few."""
    logs, trial.logs, merged = trial.logs, [], list[MetricsFile]()
    rows = sum(len(log.metrics) for log in logs)
    while trial.parts and trial.parts[-1].rows <= min(2 * rows, MOST_ROWS - rows):
        merged.insert(0, trial.parts.pop())
        rows += merged[0].rows
    first, last = merged[0].first if merged else logs[0].number, logs[-1].number
    trial.parts.append(part := MetricsFile(f"{first:010d}-{last:010d}-{epoch}.parquet", rows, first, last))
    return NewPart(trial.id, part, merged, logs)


def as_table(trial: str, logs: Sequence[Log]) -> Any:
    import numpy
    import pyarrow

    counts, places = [len(log.metrics) for log in logs], dict[str, int]()

    def each(values: list[int], kind: Any) -> Any:
        return pyarrow.array(numpy.repeat(numpy.array(values, dtype="int64"), counts)).cast(kind)

    indices = pyarrow.array([places.setdefault(x, len(places)) for log in logs for x in log.metrics], pyarrow.int32())
    names = pyarrow.array([name.encode(errors="backslashreplace").decode() for name in places], pyarrow.string())
    columns = [
        pyarrow.repeat(trial, len(indices)),
        each([log.step for log in logs], pyarrow.int64()),
        names.take(indices),
        pyarrow.array(numpy.array([value for log in logs for value in log.metrics.values()], dtype="float64")),
        each([int(log.time * 1000) for log in logs], pyarrow.timestamp("ms", "UTC")),
        each([log.attempt for log in logs], pyarrow.int32()),
        each([log.number for log in logs], pyarrow.int64()),
    ]
    return pyarrow.table(columns, COLUMNS)


class Metrics:
    def __init__(self, files: Files, sweep: str) -> None:
        self.files, self.sweep, self.root = files, sweep, f"{sweep}/metrics"

    def folder(self, trial: str) -> str:
        return f"{self.root}/{trial}"

    def path(self, trial: str, part: MetricsFile) -> str:
        return f"{self.root}/{trial}/{part.name}"

    def write(self, new: NewPart) -> None:
        import pyarrow
        import pyarrow.parquet

        table = pyarrow.concat_tables([*(self.read(new.trial, x) for x in new.replaces), as_table(new.trial, new.logs)])
        pyarrow.parquet.write_table(
            table,
            data := pyarrow.BufferOutputStream(),
            compression="zstd",
            use_dictionary=["id", "metric", "attempt"],
            column_encoding=_ENCODINGS,
            write_page_checksum=True,
        )
        self.files.write(self.path(new.trial, new.part), data.getvalue().to_pybytes())

    def remove_others(self, trial: str, parts: Sequence[MetricsFile], epoch: int) -> None:
        """The trial's files from before this epoch that are not among these."""
        found = (re.fullmatch(r"\d+-\d+-(\d+)\.parquet", name) for name in self.files.list(self.folder(trial)))
        names = {match[0] for match in found if match and int(match[1]) < epoch} - {part.name for part in parts}
        try:
            self.files.remove([f"{self.folder(trial)}/{name}" for name in names])
        except StoreError as error:
            if isinstance(error, StoreDown):  # a refusal is reported by the next deletion
                raise

    def read(self, trial: str, part: MetricsFile) -> Any:
        import pyarrow
        import pyarrow.parquet

        what = "is missing"
        if (data := self.files.read(name := self.path(trial, part))) is not None:
            try:
                file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), page_checksum_verification=True)
                table, what = file.read(use_threads=False), "is not as it was written"
                if table.num_rows == part.rows and table.schema.equals(as_table("", []).schema):
                    return table
            except (pyarrow.ArrowException, OSError, ValueError):
                what = "fails its checksum"
        raise StoreDamaged(f"{self.files.address(name)} {what}", self.files.address(self.sweep))

    def tables(self, trial: TrialRecord, after: int = 0) -> Iterator[Any]:
        """What the trial has logged since its record of this number, a part at a time."""
        for part in trial.parts:
            if part.last > after:
                table = self.read(trial.id, part)
                yield table.slice(int(table["record"].to_numpy().searchsorted(after, side="right")))
        if logs := [log for log in trial.logs if log.number > after]:
            yield as_table(trial.id, logs)
