"""The driver's hold on a sweep: its claim, its ledger and the history that they give."""

from collections.abc import Callable

from orchestrator.core.history import History, Record
from orchestrator.store.claim import Claim
from orchestrator.store.ledger import LedgerWriter, Safety
from orchestrator.store.sweeps import SweepStore, abandoned


class Journal:
    def __init__(self, store: SweepStore, waiting: Callable[[str], None] = lambda message: None) -> None:
        store.check_format(create=True)
        self.store, self.history = store, History()
        self.claim = Claim(store.files, store.claims, waiting)
        self.count = 0  # records in the ledger
        self.unpinned: set[str] = set()  # hub names that this driver tried in vain
        self._garbage: list[str] = []
        try:
            reader = store.reader()
            for record in reader.read():
                self.history.apply(record)
                self.count += 1
        except BaseException:
            self.claim.release()
            raise
        self._writer = LedgerWriter(reader, self.claim)
        for record in abandoned(self.history):
            self.emit(record)

    def emit(self, record: Record) -> None:
        self.history.apply(record)
        self._writer.append(record)
        self.count += 1

    def drop(self, trial: str, checkpoint: str) -> None:
        self.emit({"kind": "drop", "id": trial, "name": checkpoint})
        self.discard(self.store.checkpoint(trial, checkpoint))

    def discard(self, name: str) -> None:
        """Delete this once the ledger no longer needs it."""
        self._garbage.append(name)

    def discard_unfinished(self, trial: str) -> None:
        """What a killed worker left of checkpoints that never became whole."""
        known = self.history.trials[trial].checkpoints
        for name in self.store.files.folders(self.store.trial_folder(trial, "checkpoints")) - set(known):
            self.discard(self.store.checkpoint(trial, name))

    def commit(self, safety: Safety = Safety.SOON) -> list[str]:
        """Gives what can now be deleted, which the caller may do outside its lock."""
        self._writer.commit(Safety.MACHINE if self._garbage else safety)
        garbage, self._garbage = self._garbage, []
        return garbage

    def flush(self) -> None:
        for name in self.commit(Safety.MACHINE):
            self.store.files.delete(name)

    def close(self) -> None:
        self._writer.close()
        self.claim.release()
