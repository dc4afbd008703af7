"""Makes trials begin anew, and keeps the ranking as it was in a sweep of its own."""

import uuid
from collections.abc import Collection

from orchestrator.core import records, snapshot
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore


def refresh(journal: Journal, trials: Collection[str]) -> SweepStore:
    """Gives the sweep that has the old results. It holds every score, and the files of these trials."""
    journal.finish()
    aside, uid, old = journal.store.dated_sibling(), uuid.uuid4().hex, snapshot.copy(journal.history)
    for run in old.runs:
        run.uid = uid  # so that a tracker keeps the two apart
    for name in old.trials.keys() - set(trials):
        trial = old.trials[name]
        trial.checkpoints, trial.artifacts, trial.parts = {}, {}, []
    Journal(aside, lambda _: old).close()
    for name in trials:
        journal.emit(records.Refresh(name, aside.name))
    journal.flush()
    finish_moving(journal)
    return aside


def finish_moving(journal: Journal) -> None:
    """The files follow the ledger, so every run checks that none is left for a refreshed trial to resume from."""
    store = journal.store
    for trial in journal.history.trials.values():
        for part in ("metrics", "trials") if trial.archived_sweeps and not trial.starts else ():
            if store.files.list(folder := f"{store.name}/{part}/{trial.id}"):
                store.files.rename(folder, f"{trial.archived_sweeps[-1]}/{part}/{trial.id}")
