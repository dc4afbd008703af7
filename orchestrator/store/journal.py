"""The driver's hold on a sweep: its claim, its ledger and the history that they give."""

import concurrent.futures
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

from orchestrator.core import snapshot
from orchestrator.core.encoding import encode, to_json
from orchestrator.core.errors import StoreDown, StoreError
from orchestrator.core.history import History
from orchestrator.core.records import Drop, Log, Record, Refresh
from orchestrator.store.backends import files
from orchestrator.store.claim import Claim
from orchestrator.store.ledger import Generation, generation_of, newest_generation
from orchestrator.store.ledger_reader import LedgerReader
from orchestrator.store.ledger_writer import LedgerWriter, Safety, Snapshot
from orchestrator.store.metrics import next_part
from orchestrator.store.migrations import to_format2
from orchestrator.store.sweeps import SweepStore, attempt_of

log = logging.getLogger(__name__)
# A snapshot is due after so many objects on S3, or once the records outweigh the last one and one of these holds.
MOST_SEGMENTS, MOST_BYTES, MOST_SECONDS = 256, 8 * 2**20, 300.0
MOST_GARBAGE = 1000  # names that a snapshot hands on, where deleting keeps failing


class Journal:
    """A record counts in the history at once. The store is written by other threads, and only `flush` waits."""

    def __init__(self, store: SweepStore, replace: Callable[["Journal"], History] | None = None) -> None:
        """`replace` gives a history to take the place of the stored one, once the sweep is held."""
        store.check_format(create=True)
        self.store, self.history = store, History()
        self.claim = Claim(store.files, store.claims, after=store.ledger.last_epoch())
        self.listeners: list[Callable[[Record], None]] = []
        self._writer = LedgerWriter(store.ledger, self.claim)
        self._writes, self._deletes = (concurrent.futures.ThreadPoolExecutor(1, name) for name in ("ledger", "delete"))
        self._chores: list[Callable[[], None]] = []  # deletions that wait for the next commit
        self._commits = deque[tuple[Safety, list[Callable[[], None]]]]()  # asked for, and not begun
        self._garbage: dict[str, None] = {}  # within the sweep's folder, and not known to be deleted
        self._write_queued = False
        self._error: Exception | None = None
        self._failing_since: float | None = None
        self._warn_once = functools.cache(log.warning)
        self._trial_lines: dict[str, bytes] = {}  # of the trials that have not changed since the last snapshot
        self._snapshots = self._tail_bytes = self._snapshot_bytes = 0
        self._snapshot_at, self._compact = time.monotonic(), True
        try:
            self._load(replace)
        except BaseException:
            self.close()
            raise
        # A killed driver may have left checkpoints without a record, of any trial that it had in hand.
        trials = () if self._snapshots else self.history.trials.values()
        unsure = [x.id for x in trials if x.state == "running" or (x.saves and x.id not in self._trial_lines)]
        for record in self.history.abandoned():
            self.emit(record)
        for trial in unsure:
            self.discard_unfinished(trial)

    def _load(self, replace: Callable[["Journal"], History] | None) -> None:
        names = self.store.ledger.listing()
        if replace or (names and not newest_generation(names)):
            self.store.raise_format()  # first, so that an earlier release keeps away from now on
            self.history = replace(self) if replace else to_format2.migrate(self.store, self.claim.epoch)
            self._snapshot()
            return self.flush()
        reader = LedgerReader(self.store.ledger, keep_lines=True)
        self.history = reader.read()
        self._trial_lines, self._compact = reader.trial_lines, reader.is_compact
        self._garbage = dict.fromkeys(reader.garbage)
        return None

    @property
    def count(self) -> int:
        return self.history.count

    @property
    def outage(self) -> float:
        """For how many seconds a bucket has taken no writes."""
        if self.store.files.local():
            return 0.0
        return time.monotonic() - min(self.claim.renewed, self._failing_since or self.claim.renewed)

    def emit(self, record: Record) -> None:
        if not self._snapshots:  # not before, so that a run which changes nothing writes nothing
            self._snapshot()
        self.history.apply(record)
        self._writer.append(line := encode(record))
        self._tail_bytes, self._compact = self._tail_bytes + len(line), False
        self._trial_lines.pop(getattr(record, "id", ""), None)
        if isinstance(record, Refresh):  # its files move, and their names will be used again
            for name in [x for x in self._garbage.copy() if x.startswith(f"trials/{record.id}/")]:
                self._garbage.pop(name, None)
        for listener in () if isinstance(record, Log) else self.listeners:
            listener(record)

    # Snapshots

    def _snapshot(self) -> None:
        history, store, first = self.history, self.store, not self._snapshots
        parts = [next_part(trial, self.claim.epoch) for trial in history.trials.values() if trial.logs]
        if first:  # a killed driver may have left these
            self._chores += [functools.partial(self._delete, name) for name in self._garbage]
        merged = [f"metrics/{new.trial}/{part.name}" for new in parts for part in new.replaces]
        self._garbage |= dict.fromkeys(merged)
        for name in history.trials.keys() - self._trial_lines.keys():
            self._trial_lines[name] = snapshot.trial_line(history.trials[name])
        lines = [*snapshot.sweep_lines(history), *map(self._trial_lines.__getitem__, history.trials)]
        header = {"lines": len(lines) + 1, "records": history.count, "garbage": list(self._garbage)[-MOST_GARBAGE:]}
        known = {new.trial: [*new.replaces, *history.trials[new.trial].parts] for new in parts if first}

        def before() -> None:
            for trial, own in known.items():  # a killed driver may have written these logs into a part already
                store.metrics.remove_others(trial, own, self.claim.epoch)
            for new in parts:
                store.metrics.write(new)

        def after(generation: Generation) -> None:
            self._deletes.submit(self._deleting, lambda: self._clear(generation, merged))

        self._writer.append(Snapshot([to_json({"kind": "snapshot", **header}).encode() + b"\n", *lines], before, after))
        self._snapshots, self._snapshot_at, self._compact = self._snapshots + 1, time.monotonic(), True
        self._snapshot_bytes, self._tail_bytes = sum(map(len, lines)), 0

    def _is_snapshot_due(self) -> bool:
        if self._writer.generation.number < self._snapshots or not self._tail_bytes:
            return False
        much = self._tail_bytes > MOST_BYTES or time.monotonic() - self._snapshot_at > MOST_SECONDS
        return self._writer.segments > MOST_SEGMENTS or (much and self._tail_bytes > self._snapshot_bytes)

    def _clear(self, generation: Generation, merged: list[str]) -> None:
        """What a snapshot has replaced."""
        store = self.store
        names = [f"{store.name}/{name}" for name in merged]
        older = (x for x in store.ledger.listing() if (generation_of(x) or (0, 0)) < generation)
        store.files.remove([*names, *map(store.ledger.path, older)])
        self._deleted(merged)

    # Deletions

    def drop(self, trial: str, checkpoint: str) -> None:
        self.emit(Drop(trial, checkpoint))
        self.discard(trial, checkpoint)

    def discard(self, trial: str, checkpoint: str) -> None:
        """Delete its files once the ledger no longer needs them."""
        self._garbage[name := f"trials/{trial}/checkpoints/{checkpoint}"] = None
        self._chores.append(functools.partial(self._delete, name))

    def discard_unfinished(self, trial: str) -> None:
        """What killed workers left of checkpoints that never became whole. A later attempt may run meanwhile."""
        known, attempts = set(self.history.trials[trial].checkpoints), self.history.trials[trial].starts

        def delete() -> None:
            for name in self.store.files.folders(self.store.trial_folder(trial, "checkpoints")) - known:
                if attempt_of(name) <= attempts:
                    self.store.files.delete(self.store.checkpoint(trial, name))

        self._chores.append(delete)

    def _delete(self, name: str) -> None:
        if name in self._garbage:
            self.store.files.delete(f"{self.store.name}/{name}")
            self._deleted([name])

    def _deleted(self, names: Iterable[str]) -> None:
        for name in names:
            self._garbage.pop(name, None)

    def _deleting(self, chore: Callable[[], None]) -> None:
        """A file too many is no reason to stop."""
        try:
            chore()
        except StoreDown:
            self._commits.append((Safety.SOON, [chore]))
        except StoreError as error:
            log.debug("A deletion failed: %s", error)
            self._warn_once(f"Files that are no longer needed pile up in {self.store.address}: {error.__cause__}")

    # Writing

    def commit(self, safety: Safety = Safety.SOON) -> None:
        """Start writing what has been emitted. Raises what an earlier write raised, unless the store is only down."""
        if (error := self._error) and not isinstance(error, StoreDown):
            self._error = None
            raise error
        if self._is_snapshot_due():
            self._snapshot()
        self._commits.append((Safety.MACHINE if self._chores else safety, self._chores))
        self._chores = []
        if not self._write_queued:
            self._write_queued = True
            self._writes.submit(self._write)

    def flush(self, give_up: Callable[[], bool] = lambda: False, patient: bool = False) -> None:
        """With `patient` it waits out an outage."""
        while True:
            self._error = None  # this write tries again
            self.commit(Safety.MACHINE)
            for thread in (self._writes, self._deletes):
                done, started = thread.submit(int), time.monotonic()
                while concurrent.futures.wait([done], 0.1).not_done:
                    if give_up() and time.monotonic() - started > 2:
                        return
            if not self._error:
                return
            if not (patient and isinstance(self._error, StoreDown) and self.outage < files.LONGEST_OUTAGE) or give_up():
                raise self._error
            self._warn_once("The store is down. Waiting to write the last records; interrupt twice to leave them.")

    def finish(self, give_up: Callable[[], bool] = lambda: False) -> None:
        """Leaves one snapshot, with every logged metric in a part."""
        self.flush(give_up, patient=True)
        if not self._compact and not give_up():
            self._snapshot()
            self.flush(give_up, patient=True)

    def _write(self) -> None:
        """One write serves all commits that wait, or a store that fails slowly would hold the exit for each."""
        self._write_queued = False
        if not (commits := [self._commits.popleft() for _ in range(len(self._commits))]):
            return
        safety, chores = max(x for x, _ in commits), [chore for _, own in commits for chore in own]
        started = time.monotonic()
        try:
            self._writer.commit(safety)
        except Exception as error:
            log.debug("The store failed: %r", error)
            self._error, self._failing_since = error, self._failing_since or started
            self._commits.append((Safety.MACHINE, chores))
            return
        self._failing_since = None
        if isinstance(self._error, StoreDown):
            self._error = None
        for chore in chores:
            self._deletes.submit(self._deleting, chore)

    def close(self) -> None:
        self._commits.clear()
        self._writes.submit(self._writer.close)
        self._writes.shutdown(wait=False)
        self._deletes.shutdown(wait=False, cancel_futures=True)
        self.claim.release()
