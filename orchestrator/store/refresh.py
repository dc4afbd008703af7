"""Makes trials begin anew, and keeps the ranking as it was in a sweep of its own."""

import contextlib
import dataclasses
import uuid
from collections.abc import Collection

from orchestrator.core import records
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore


def refresh(journal: Journal, trials: Collection[str]) -> SweepStore:
    """Gives the sweep that has the old results. It holds every score, and the files of these trials."""
    journal.flush()
    aside, uid, moved = journal.store.dated_sibling(), uuid.uuid4().hex, set(trials)
    with contextlib.closing(Journal(aside)) as copy:
        for record in journal.store.reader().read():
            if isinstance(record, records.Run):
                copy.emit(dataclasses.replace(record, uid=uid))  # so that a tracker keeps the two apart
            elif not isinstance(record, records.Log | records.Artifact) or record.id in moved:
                copy.emit(record)
        for trial in copy.history.trials.values():
            for name in [] if trial.id in moved else list(trial.checkpoints):
                copy.emit(records.Drop(trial.id, name))
        copy.flush()
    for name in trials:
        journal.emit(records.Refresh(name, aside.name))
    journal.flush()
    finish_moving(journal)
    return aside


def finish_moving(journal: Journal) -> None:
    """The files follow the ledger, so every run checks that none is left for a refreshed trial to resume from."""
    store = journal.store
    for trial in journal.history.trials.values():
        if trial.asides and not trial.starts and store.files.list(store.trial_folder(trial.id)):
            store.files.rename(store.trial_folder(trial.id), f"{trial.asides[-1]}/trials/{trial.id}")
