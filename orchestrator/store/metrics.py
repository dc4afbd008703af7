"""Stores logged metrics as Parquet files, called parts, with one row for each value. A part never changes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.core.errors import StoreDamaged, StoreDown, StoreError
from orchestrator.core.records import Log
from orchestrator.core.trial_record import MetricsFile, TrialRecord
from orchestrator.store.backends.protocol import Files

if TYPE_CHECKING:
    import pyarrow

MAX_MERGED_ROWS = 500_000
_PART_NAME = re.compile(r"\d+-\d+-(?P<epoch>\d+)\.parquet")
_DICTIONARY_COLUMNS = ["id", "metric", "attempt"]
_COLUMN_ENCODINGS = {
    "step": "DELTA_BINARY_PACKED",
    "time": "DELTA_BINARY_PACKED",
    "record": "DELTA_BINARY_PACKED",
    "value": "BYTE_STREAM_SPLIT",
}


@dataclass
class NewPart:
    """A part that is yet to be written. It will hold the rows of the parts that it replaces, and then the logs."""

    trial: str
    part: MetricsFile
    replaces: list[MetricsFile]
    logs: list[Log]


def next_part(trial: TrialRecord, epoch: int) -> NewPart:
    """Move a trial's logs out of its record into a new part, which the caller must write.

    This changes the record: `trial.logs`, which must not be empty, is cleared, and `trial.parts` gets the new part. So
    that a trial has few parts, the new one absorbs the latest ones while each is at most twice its size so far, and the
    total stays within MAX_MERGED_ROWS. `epoch` is the number of this driver's claim, and goes into the file's name.
    """
    logs = trial.logs
    trial.logs = []
    rows = sum(len(log.metrics) for log in logs)
    merged: list[MetricsFile] = []
    while trial.parts and trial.parts[-1].rows <= min(2 * rows, MAX_MERGED_ROWS - rows):
        latest = trial.parts.pop()
        merged.insert(0, latest)
        rows += latest.rows
    first = merged[0].first if merged else logs[0].number
    last = logs[-1].number
    part = MetricsFile(name=f"{first:010d}-{last:010d}-{epoch}.parquet", rows=rows, first=first, last=last)
    trial.parts.append(part)
    return NewPart(trial=trial.id, part=part, replaces=merged, logs=logs)


def as_table(trial: str, logs: Sequence[Log]) -> "pyarrow.Table":
    """Return a trial's logs as a table in the parts' schema, with one row for each value."""
    import numpy
    import pyarrow

    rows_per_log = [len(log.metrics) for log in logs]

    def repeated_for_each_row(per_log: list[int], column_type: "pyarrow.DataType") -> "pyarrow.Array":
        return pyarrow.array(numpy.repeat(numpy.array(per_log, dtype="int64"), rows_per_log)).cast(column_type)

    # Each distinct name is converted only once. It may hold characters that UTF-8 cannot encode.
    index_of_name: dict[str, int] = {}
    name_indices = [index_of_name.setdefault(name, len(index_of_name)) for log in logs for name in log.metrics]
    names = pyarrow.array([name.encode(errors="backslashreplace").decode() for name in index_of_name], pyarrow.string())
    values = [value for log in logs for value in log.metrics.values()]
    columns = {
        "id": pyarrow.repeat(trial, len(values)),
        "step": repeated_for_each_row([log.step for log in logs], pyarrow.int64()),
        "metric": names.take(pyarrow.array(name_indices, pyarrow.int32())),
        "value": pyarrow.array(numpy.array(values, dtype="float64")),
        "time": repeated_for_each_row([int(log.time * 1000) for log in logs], pyarrow.timestamp("ms", "UTC")),
        "attempt": repeated_for_each_row([log.attempt for log in logs], pyarrow.int32()),
        "record": repeated_for_each_row([log.number for log in logs], pyarrow.int64()),
    }
    return pyarrow.table(columns)


class Metrics:
    """The parts of all trials of one sweep."""

    def __init__(self, files: Files, sweep: str) -> None:
        self.files = files
        self.sweep = sweep
        self.root = f"{sweep}/metrics"

    def folder(self, trial: str) -> str:
        """Return the name in the store of the folder with a trial's parts."""
        return f"{self.root}/{trial}"

    def path(self, trial: str, part: MetricsFile) -> str:
        """Return a part's name in the store."""
        return f"{self.root}/{trial}/{part.name}"

    def write(self, new: NewPart) -> None:
        """Write a new part. The parts that it replaces are left for the caller to delete."""
        import pyarrow
        import pyarrow.parquet

        tables = [self.read(new.trial, part) for part in new.replaces]
        tables.append(as_table(new.trial, new.logs))
        buffer = pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(
            pyarrow.concat_tables(tables),
            buffer,
            compression="zstd",
            use_dictionary=_DICTIONARY_COLUMNS,
            column_encoding=_COLUMN_ENCODINGS,
            write_page_checksum=True,
        )
        self.files.write(self.path(new.trial, new.part), buffer.getvalue().to_pybytes())

    def remove_others(self, trial: str, parts: Sequence[MetricsFile], epoch: int) -> None:
        """Delete the trial's Parquet files that earlier drivers wrote, except for those in `parts`.

        `epoch` is the number of this driver's claim. Raises StoreDown in an outage, and ignores other failures to
        delete.
        """
        folder = self.folder(trial)
        kept_names = {part.name for part in parts}
        strays = []
        for name in self.files.list(folder):
            match = _PART_NAME.fullmatch(name)
            if match and int(match["epoch"]) < epoch and name not in kept_names:
                strays.append(f"{folder}/{name}")
        try:
            self.files.remove(strays)
        except StoreDown:
            raise
        except StoreError:
            pass  # BackgroundWriter warns of a store that refuses deletions, when one of its own fails

    def read(self, trial: str, part: MetricsFile) -> "pyarrow.Table":
        """Return a part's rows. Raise StoreDamaged if it is missing, or is not what the ledger says."""
        import pyarrow
        import pyarrow.parquet

        path = self.path(trial, part)
        data = self.files.read(path)
        if data is None:
            raise self._damage(path, "is missing")
        try:
            file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), page_checksum_verification=True)
            table = file.read(use_threads=False)
            is_as_written = table.num_rows == part.rows and table.schema.equals(as_table("", []).schema)
        except (pyarrow.ArrowException, OSError, ValueError):
            raise self._damage(path, "fails its checksum") from None
        if not is_as_written:
            raise self._damage(path, "is not as it was written")
        return table

    def tables(self, trial: TrialRecord, after: int = 0) -> Iterator["pyarrow.Table"]:
        """Yield what a trial has logged since its record number `after`.

        There is one table for each Parquet file, and a last one for the logs that are only in the ledger so far.
        """
        for part in trial.parts:
            if part.last > after:
                table = self.read(trial.id, part)
                first_row = table["record"].to_numpy().searchsorted(after, side="right")
                yield table.slice(int(first_row))
        unwritten_logs = [log for log in trial.logs if log.number > after]
        if unwritten_logs:
            yield as_table(trial.id, unwritten_logs)

    def _damage(self, path: str, problem: str) -> StoreDamaged:
        return StoreDamaged(f"{self.files.address(path)} {problem}", self.files.address(self.sweep))
