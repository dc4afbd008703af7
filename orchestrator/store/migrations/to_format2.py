"""Converts a sweep from format 1 to format 2.

The old ledger is the truth until the first snapshot is written, so a kill costs nothing.
"""

import logging
from collections.abc import Iterable

from orchestrator.core.history import History
from orchestrator.core.records import Log, Record, Refresh
from orchestrator.store.ledger import Ledger
from orchestrator.store.metrics import Metrics, next_part
from orchestrator.store.migrations import format1

log = logging.getLogger(__name__)

MAX_VALUES_IN_MEMORY = 500_000


def migrate(ledger: Ledger, metrics: Metrics, epoch: int) -> History:
    """Return the history that a ledger in format 1 gives, for the driver of this epoch to write as its snapshot.

    Most logged metrics are written to Parquet files on the way. `epoch` is the number of the driver's claim.
    """
    address = ledger.files.address(ledger.sweep)
    log.info(f"Moving {address} to the present store format. Older releases can no longer open this sweep.")
    history = History()
    names = ledger.listing()
    reader = format1.Reader(ledger, names)
    metrics.files.delete(metrics.root)  # a migration that was cut short may have left Parquet files
    write_parts(metrics, epoch, history, reader.apply_to(history))
    if reader.ignored:
        backup = back_up_ledger(ledger, epoch, names)
        log.warning(
            f"{reader.ignored:,} records never counted, since their driver had lost the sweep. They are in {backup}"
        )
    return history


def write_parts(metrics: Metrics, epoch: int, history: History, applied: Iterable[Record]) -> None:
    """Move logged metrics from the history into Parquet files whenever many have gathered, to bound the memory.

    `applied` yields each record once it has been applied to the history. The last logs stay there for the snapshot.
    """
    values_in_memory = 0
    for record in applied:
        if isinstance(record, Log):
            values_in_memory += len(record.metrics)
        elif isinstance(record, Refresh):
            metrics.files.delete(metrics.folder(record.id))  # the archive that it names has those metrics
        if values_in_memory > MAX_VALUES_IN_MEMORY:
            _write_all_logs(metrics, epoch, history)
            values_in_memory = 0


def _write_all_logs(metrics: Metrics, epoch: int, history: History) -> None:
    for trial in history.trials.values():
        if trial.logs:
            new_part = next_part(trial, epoch)
            metrics.write(new_part)
            metrics.files.remove([metrics.path(trial.id, part) for part in new_part.replaces])


def backup_folder(ledger: Ledger, epoch: int) -> str:
    """Return the folder in which the migration or the repair of this epoch keeps the files that it replaces."""
    return f"{ledger.sweep}/set-aside/{epoch:06d}"


def back_up_ledger(ledger: Ledger, epoch: int, names: Iterable[str]) -> str:
    """Copy these ledger files to where the next snapshot will not delete them, and return that address."""
    files = ledger.files
    folder = backup_folder(ledger, epoch)
    for name in names:
        local_file = files.local(ledger.path(name))
        if local_file:  # it may be too large to read into memory
            files.upload({f"{folder}/{name}": local_file})
        else:
            files.write(f"{folder}/{name}", files.read(ledger.path(name)) or b"")
    return files.address(folder)
