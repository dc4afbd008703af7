"""Holds a sweep for its driver: the claim, the ledger and the history that the ledger gives.

The "claim" is the lock that lets one driver at a time write, and its number is the "epoch". The "ledger" is the log of
records. From time to time it is compacted into a "snapshot" of the history, which begins a new "generation" of files. A
"part" is one Parquet file of logged metrics, and "garbage" is what is yet to be deleted.
"""

import functools
import logging
import time
from collections.abc import Callable, Iterable

from orchestrator.core import snapshot
from orchestrator.core.encoding import encode, to_json
from orchestrator.core.errors import StoreDown
from orchestrator.core.history import History
from orchestrator.core.records import Drop, Log, LogBatch, Record, Refresh
from orchestrator.core.trial_record import MetricsFile
from orchestrator.store.backends.protocol import LONGEST_OUTAGE
from orchestrator.store.background_writer import BackgroundWriter
from orchestrator.store.claim import Claim
from orchestrator.store.ledger import Generation, generation_of, newest_generation
from orchestrator.store.ledger_reader import LedgerReader
from orchestrator.store.ledger_secrets import without_secrets
from orchestrator.store.ledger_writer import LedgerWriter, Safety, Snapshot
from orchestrator.store.metrics import next_part
from orchestrator.store.migrations import to_format2
from orchestrator.store.sweeps import SweepStore, attempt_of

log = logging.getLogger(__name__)

# The "tail" is the records since the last snapshot. These limits say when it is time for the next one.
MAX_SEGMENTS = 256
MAX_TAIL_BYTES = 8 * 2**20
MAX_TAIL_SECONDS = 300.0

# A snapshot tells the next driver of at most this many names to delete. They pile up where deleting keeps failing.
MAX_GARBAGE_NAMES = 1000


class Journal:
    """The driver's handle for adding to a sweep's ledger.

    A record counts in the history at once. The store is written by other threads, and only `flush` and `finish` wait.

    Attributes:
        listeners: Functions that are called with each record but the logs, once the history has taken it.
    """

    def __init__(self, store: SweepStore, replace: Callable[["Journal"], History] | None = None) -> None:
        """Claim the sweep, read its history, and end the attempts that a dead driver left running.

        Raises SpecError if a live driver holds the sweep. `replace` is called once the sweep is claimed, and returns a
        history that is stored in place of the old one.
        """
        store.check_format(create=True)
        self.store = store
        self.history = History()
        self.claim = Claim(store.files, store.claims, after=store.ledger.last_epoch())
        self.listeners: list[Callable[[Record], None]] = []
        self._writer = LedgerWriter(store.ledger, self.claim)
        self._background = BackgroundWriter(self._writer, store.address)
        self._warn_once = functools.cache(log.warning)
        # The keys are names within the sweep's folder that are to be deleted, and may still exist. A dict keeps them in
        # order, so that a snapshot can hand the newest ones on to the next driver.
        self._garbage: dict[str, None] = {}
        self._trial_lines: dict[str, bytes] = {}  # the last snapshot's line for each trial that has not changed since
        self._snapshots_queued = 0
        self._last_snapshot_bytes = 0
        self._last_snapshot_time = time.monotonic()
        self._tail_bytes = 0  # the size of the records that were emitted since the last snapshot
        self._is_compact = True  # whether the ledger is one snapshot and nothing else
        try:
            self._load(replace)
            self._clean_up_after_last_driver()
        except BaseException:
            self.close()
            raise

    @property
    def count(self) -> int:
        """The number of records that the sweep has had."""
        return self.history.count

    @property
    def outage(self) -> float:
        """The seconds since the last stored heartbeat, or since commits began to fail if that is longer.

        This is a few seconds at most while a bucket is healthy. For a store in a folder it is always 0.
        """
        if self.store.files.local():
            return 0.0
        began = self.claim.renewed
        failing_since = self._background.failing_since
        if failing_since:
            began = min(began, failing_since)
        return time.monotonic() - began

    def emit(self, record: Record) -> None:
        """Apply a record to the history, and queue it for the next commit."""
        # Each driver's records must follow a snapshot of its own. That is put off until its first record, so that a
        # run which changes nothing writes nothing.
        if not self._snapshots_queued:
            self._queue_snapshot()
        record = without_secrets(record)
        self.history.apply(record)
        line = encode(record)
        self._writer.append(line)
        self._tail_bytes += len(line)
        self._is_compact = False
        self._trial_lines.pop(getattr(record, "id", ""), None)  # the trial has changed, so its cached line is outdated
        # A refreshed trial's files move to an archive, so cancel its pending deletions.
        if isinstance(record, Refresh):
            garbage = self._garbage.copy()  # since the deleting thread changes it
            self._forget_garbage(name for name in garbage if name.startswith(f"trials/{record.id}/"))
        if not isinstance(record, Log | LogBatch):
            for listener in self.listeners:
                listener(record)

    def commit(self, safety: Safety = Safety.SOON) -> None:
        """Start writing what has been emitted. Raise what an earlier write raised, unless the store is only down."""
        error = self._background.error
        if error and not isinstance(error, StoreDown):
            self._background.error = None
            raise error
        if self._is_snapshot_due():
            self._queue_snapshot()
        self._background.commit(safety)

    def flush(self, give_up: Callable[[], bool] = lambda: False, patient: bool = False) -> None:
        """Wait until all that has been emitted is safely stored, or until `give_up` returns True.

        With `patient`, an outage of up to LONGEST_OUTAGE is waited out. Otherwise it raises StoreDown.
        """
        while True:
            self._background.error = None  # this commit tries again
            self.commit(Safety.MACHINE)
            if not self._background.wait_until_idle(give_up):
                return
            error = self._background.error
            if not error:
                return
            may_wait = patient and isinstance(error, StoreDown) and self.outage < LONGEST_OUTAGE
            if not may_wait or give_up():
                raise error
            self._warn_once("The store is down. Waiting to write the last records; interrupt twice to leave them.")

    def finish(self, give_up: Callable[[], bool] = lambda: False) -> None:
        """Flush, and leave the ledger as one snapshot, with every logged metric in a Parquet file."""
        self.flush(give_up, patient=True)
        if not self._is_compact and not give_up():
            self._queue_snapshot()
            self.flush(give_up, patient=True)

    def close(self) -> None:
        """Release the sweep. Records that have not been flushed may be lost."""
        self._background.close()
        self.claim.release()

    # Opening

    def _load(self, replace: Callable[["Journal"], History] | None) -> None:
        """Read the stored history. One that is replaced, or migrated from format 1, is written back at once."""
        store = self.store
        names = store.ledger.listing()
        is_format1 = bool(names) and not newest_generation(names)
        if not replace and not is_format1:
            reader = LedgerReader(store.ledger, keep_lines=True)
            self.history = reader.read()
            self._trial_lines = reader.trial_lines
            self._is_compact = reader.is_compact
            self._garbage = dict.fromkeys(reader.garbage)
            return
        store.upgrade_format_file()  # first, so that older releases keep away from now on
        if replace:
            self.history = replace(self)
        else:
            self.history = to_format2.migrate(store.ledger, store.metrics, self.claim.epoch)
        self._queue_snapshot()
        self.flush()

    def _clean_up_after_last_driver(self) -> None:
        """End the attempts that a killed driver left running, and discard the checkpoints that it never recorded.

        A trial may have left such a checkpoint if it was running, or if it can save and has records after the last
        snapshot. No checkpoints are looked for in a history that was just replaced or migrated.
        """
        may_have_been_saving = []
        history_was_rewritten = self._snapshots_queued > 0
        if not history_was_rewritten:
            for trial in self.history.trials.values():
                has_changed_since_snapshot = trial.id not in self._trial_lines
                if trial.state == "running" or (trial.saves and has_changed_since_snapshot):
                    may_have_been_saving.append(trial.id)
        for record in self.history.abandoned():
            self.emit(record)
        for trial_id in may_have_been_saving:
            self.discard_unfinished(trial_id)

    # Snapshots

    def _is_snapshot_due(self) -> bool:
        """Tell whether the records since the last snapshot, the tail, should be compacted into a new one.

        That is so if the tail has too many files, or if it is large or old and also has more bytes than the last
        snapshot. It is never so while the last snapshot is still waiting to be written.
        """
        last_is_unwritten = self._writer.generation.number < self._snapshots_queued
        if last_is_unwritten or not self._tail_bytes:
            return False
        if self._writer.segments > MAX_SEGMENTS:
            return True
        is_large = self._tail_bytes > MAX_TAIL_BYTES
        is_old = time.monotonic() - self._last_snapshot_time > MAX_TAIL_SECONDS
        return (is_large or is_old) and self._tail_bytes > self._last_snapshot_bytes

    def _queue_snapshot(self) -> None:
        """Queue a snapshot of the history, which begins a new generation. Logged metrics move into Parquet files.

        The trials' logs leave the history at once. The writing thread later stores the new Parquet files, and then the
        snapshot that names them. Only after that are the older ledger files and the merged Parquet files deleted.
        """
        trials = self.history.trials
        metrics = self.store.metrics
        epoch = self.claim.epoch
        new_parts = [next_part(trial, epoch) for trial in trials.values() if trial.logs]

        # This driver's first snapshot also cleans up after a killed one. That one may have left files undeleted, and
        # may have written these same logs into a Parquet file that no snapshot names.
        parts_to_keep: dict[str, list[MetricsFile]] = {}
        if not self._snapshots_queued:
            for name in self._garbage:
                self._background.delete_after_commit(functools.partial(self._delete_garbage, name))
            parts_to_keep = {new.trial: [*new.replaces, *trials[new.trial].parts] for new in new_parts}
        merged_parts = [f"metrics/{new.trial}/{part.name}" for new in new_parts for part in new.replaces]
        self._garbage |= dict.fromkeys(merged_parts)

        is_first_snapshot = not self._snapshots_queued

        def write_parts() -> None:
            if is_first_snapshot:  # format 2 opens as it is, but a release that wrote it cannot read what follows
                self.store.upgrade_format_file()
            for trial_id, parts in parts_to_keep.items():
                metrics.remove_others(trial_id, parts, epoch)
            for new_part in new_parts:
                metrics.write(new_part)

        def delete_superseded(generation: Generation) -> None:
            self._background.delete_soon(lambda: self._delete_superseded(generation, merged_parts))

        lines = self._history_lines()
        header = self._snapshot_header(line_count=len(lines) + 1)
        self._writer.append(Snapshot(lines=[header, *lines], before=write_parts, after=delete_superseded))
        self._snapshots_queued += 1
        self._last_snapshot_time = time.monotonic()
        self._last_snapshot_bytes = sum(map(len, lines))
        self._tail_bytes = 0
        self._is_compact = True

    def _history_lines(self) -> list[bytes]:
        """Return the history as a snapshot's lines. Only trials that have changed are encoded again."""
        trials = self.history.trials
        for trial_id in trials.keys() - self._trial_lines.keys():
            self._trial_lines[trial_id] = snapshot.trial_line(trials[trial_id])
        return [*snapshot.sweep_lines(self.history), *(self._trial_lines[trial_id] for trial_id in trials)]

    def _snapshot_header(self, line_count: int) -> bytes:
        header = {
            "kind": "snapshot",
            "lines": line_count,
            "records": self.history.count,
            "garbage": list(self._garbage)[-MAX_GARBAGE_NAMES:],
        }
        return to_json(header).encode() + b"\n"

    def _delete_superseded(self, generation: Generation, merged_parts: list[str]) -> None:
        """Delete what a new generation has replaced: all older ledger files, and the parts that were merged."""
        store = self.store
        paths = [f"{store.name}/{name}" for name in merged_parts]
        for name in store.ledger.listing():
            file_generation = generation_of(name)  # a file in format 1 has none
            if file_generation is None or file_generation < generation:
                paths.append(store.ledger.path(name))
        store.files.remove(paths)
        self._forget_garbage(merged_parts)

    # Deleting checkpoints

    def drop(self, trial: str, checkpoint: str) -> None:
        """Record that a checkpoint is gone, and then delete its files."""
        self.emit(Drop(id=trial, name=checkpoint))
        self.discard(trial, checkpoint)

    def discard(self, trial: str, checkpoint: str) -> None:
        """Delete a checkpoint's files after the next commit, when the stored ledger no longer needs them."""
        name = f"trials/{trial}/checkpoints/{checkpoint}"
        self._garbage[name] = None
        self._background.delete_after_commit(functools.partial(self._delete_garbage, name))

    def discard_unfinished(self, trial: str) -> None:
        """Delete the trial's checkpoint folders that the ledger has no record of, after the next commit.

        Workers leave such folders when they are killed while they save.
        """
        record = self.history.trials[trial]
        recorded = {*record.checkpoints, *record.set_aside}
        attempts_so_far = record.starts

        def delete_unrecorded() -> None:
            for name in self.store.files.folders(self.store.trial_folder(trial, "checkpoints")) - recorded:
                if attempt_of(name) <= attempts_so_far:  # a later attempt may be saving by now
                    self.store.files.delete(self.store.checkpoint(trial, name))

        self._background.delete_after_commit(delete_unrecorded)

    def _delete_garbage(self, name: str) -> None:
        if name in self._garbage:  # a refresh may have cancelled this
            self.store.files.delete(f"{self.store.name}/{name}")
            self._forget_garbage([name])

    def _forget_garbage(self, names: Iterable[str]) -> None:
        for name in names:
            self._garbage.pop(name, None)
