"""From format 1 to 2. The old ledger is the truth until the first snapshot is written, so a kill costs nothing."""

import logging
from collections.abc import Iterable

from orchestrator.core.history import History
from orchestrator.core.records import Log, Record, Refresh
from orchestrator.store.metrics import next_part
from orchestrator.store.migrations import format1
from orchestrator.store.sweeps import SweepStore

log = logging.getLogger(__name__)
MOST_VALUES = 500_000  # that are held in memory


def migrate(store: SweepStore, epoch: int) -> History:
    log.info(f"Moving {store.address} to store format 2. Earlier releases can no longer open this sweep.")
    history, names = History(), store.ledger.listing()
    reader = format1.Reader(store.ledger, names)
    store.files.delete(store.metrics.root)  # of a migration that was cut short
    write_parts(store, epoch, history, reader.apply_to(history))
    if reader.ignored:
        kept = keep_ledger(store, epoch, names)
        log.warning(
            f"{reader.ignored:,} records never counted, since their driver had lost the sweep. They are in {kept}"
        )
    return history


def write_parts(store: SweepStore, epoch: int, history: History, applied: Iterable[Record]) -> None:
    """Keeps the logs of a long ledger out of memory, while its records are applied."""
    values = 0
    for record in applied:
        values += len(record.metrics) if isinstance(record, Log) else 0
        if isinstance(record, Refresh):
            store.files.delete(store.metrics.folder(record.id))  # the sweep that it names has them
        if values > MOST_VALUES:
            for trial in (x for x in history.trials.values() if x.logs):
                store.metrics.write(new := next_part(trial, epoch))
                store.files.remove([store.metrics.path(trial.id, part) for part in new.replaces])
            values = 0


def keep_ledger(store: SweepStore, epoch: int, names: Iterable[str]) -> str:
    """Copies these files out of the way of the next snapshot, and gives their address."""
    folder = f"{store.name}/set-aside/{epoch:06d}"
    for name in names:
        if path := store.files.local(store.ledger.path(name)):
            store.files.upload({f"{folder}/{name}": path})
        else:
            store.files.write(f"{folder}/{name}", store.files.read(store.ledger.path(name)) or b"")
    return store.files.address(folder)
