"""The driver's hold on a sweep: its claim, its ledger and the history that they give."""

import concurrent.futures
import logging
import time
from collections import deque
from collections.abc import Callable

from orchestrator.core.history import History
from orchestrator.core.records import Drop, Record
from orchestrator.store.claim import Claim
from orchestrator.store.ledger import LedgerWriter, Safety
from orchestrator.store.sweeps import SweepStore, attempt_of

log = logging.getLogger(__name__)


class Journal:
    """A record counts in the history at once. The store is written by other threads, and only `flush` waits."""

    def __init__(self, store: SweepStore) -> None:
        store.check_format(create=True)
        self.store, self.history = store, History()
        self.claim = Claim(store.files, store.claims)
        self.count = 0  # records in the ledger
        self.listeners: list[Callable[[Record], None]] = []
        try:
            reader = store.reader()
            for record in reader.read():
                self.history.apply(record)
                self.count += 1
        except BaseException:
            self.claim.release()
            raise
        self._writer = LedgerWriter(reader, self.claim)
        self._writes, self._deletes = (concurrent.futures.ThreadPoolExecutor(1, name) for name in ("ledger", "delete"))
        self._garbage: list[Callable[[], None]] = []
        self._commits = deque[tuple[Safety, list[Callable[[], None]]]]()  # asked for, and not begun
        self._error: Exception | None = None
        for record in self.history.abandoned():
            self.emit(record)

    def emit(self, record: Record) -> None:
        self.history.apply(record)
        self._writer.append(record)
        self.count += 1
        for listener in self.listeners:
            listener(record)

    def drop(self, trial: str, checkpoint: str) -> None:
        self.emit(Drop(trial, checkpoint))
        self.discard(trial, checkpoint)

    def discard(self, trial: str, checkpoint: str) -> None:
        """Delete its files once the ledger no longer needs them."""
        self._garbage.append(lambda: self.store.files.delete(self.store.checkpoint(trial, checkpoint)))

    def discard_unfinished(self, trial: str) -> None:
        """What killed workers left of checkpoints that never became whole. A later attempt may run meanwhile."""
        known, attempts = set(self.history.trials[trial].checkpoints), self.history.trials[trial].starts

        def delete() -> None:
            for name in self.store.files.folders(self.store.trial_folder(trial, "checkpoints")) - known:
                if attempt_of(name) <= attempts:
                    self.store.files.delete(self.store.checkpoint(trial, name))

        self._garbage.append(delete)

    def commit(self, safety: Safety = Safety.SOON) -> None:
        """Start writing what has been emitted. Raises what an earlier write or deletion raised."""
        if error := self._error:
            self._error = None
            raise error
        self._commits.append((Safety.MACHINE if self._garbage else safety, self._garbage))
        self._garbage = []
        self._writes.submit(self._noting_errors, self._write)

    def flush(self, give_up: Callable[[], bool] = lambda: False) -> None:
        self._error = None  # this write tries again
        self.commit(Safety.MACHINE)
        for thread in (self._writes, self._deletes):
            done, started = thread.submit(int), time.monotonic()
            while concurrent.futures.wait([done], 0.1).not_done:
                if give_up() and time.monotonic() - started > 2:
                    return
        if self._error:
            raise self._error

    def _write(self) -> None:
        """One write serves all commits that wait, or a store that fails slowly would hold the exit for each."""
        if commits := [self._commits.popleft() for _ in range(len(self._commits))]:
            self._writer.commit(max(safety for safety, _ in commits))
        for delete in (delete for _, garbage in commits for delete in garbage):
            self._deletes.submit(self._noting_errors, delete)

    def _noting_errors(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            log.debug("The store failed: %r", error)
            self._error = error

    def close(self) -> None:
        self._writes.submit(self._writer.close)
        self._writes.shutdown(wait=False)
        self._deletes.shutdown(wait=False, cancel_futures=True)
        self.claim.release()
