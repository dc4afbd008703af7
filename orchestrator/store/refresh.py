"""Makes trials begin anew, and archives the ranking as it was in a sweep of its own."""

import uuid
from collections.abc import Collection

from orchestrator.core import records, snapshot
from orchestrator.core.history import History
from orchestrator.store.journal import Journal
from orchestrator.store.kept_code import KeptCode
from orchestrator.store.ledger import PER_TRIAL_FOLDERS
from orchestrator.store.sweeps import SweepStore


def refresh(journal: Journal, trials: Collection[str]) -> SweepStore:
    """Make these trials pending again, and return a new sweep that archives the results as they were.

    The archive has every trial's old score, but only these trials' files, which are moved there, and a copy of the
    code that they ran.
    """
    journal.finish()
    archive = journal.store.create_empty_archive()
    archived_history = _history_for_archive(journal.history, trials)
    # Opening a journal with `replace` stores that history as the archive's ledger.
    Journal(archive, replace=lambda _: archived_history).close()
    starts = [span.start for trial_id in trials for span in journal.history.trials[trial_id].spans]
    KeptCode(journal.store).copy_to(KeptCode(archive), journal.history.runs_at(starts))
    for trial_id in trials:
        journal.emit(records.Refresh(id=trial_id, archived_sweep=archive.name))
    journal.flush()
    finish_moving(journal)
    return archive


def _history_for_archive(history: History, refreshed: Collection[str]) -> History:
    """Return a copy of the history in which only the refreshed trials have files."""
    archived = snapshot.copy(history)
    uid = uuid.uuid4().hex  # a new one, so that a tracker keeps the two sweeps apart
    for run in archived.runs:
        run.uid = uid
    for trial_id in archived.trials.keys() - set(refreshed):
        trial = archived.trials[trial_id]
        trial.checkpoints = {}
        trial.set_aside = []
        trial.artifacts = {}
        trial.parts = []
    return archived


def finish_moving(journal: Journal) -> None:
    """Move the files of refreshed trials that have not started again into their archive.

    The files move after the ledger has changed, and a kill can come in between. So every run calls this, and no
    refreshed trial finds old files to resume from.
    """
    store = journal.store
    for trial in journal.history.trials.values():
        if not trial.archived_sweeps or trial.starts:
            continue
        for subfolder in PER_TRIAL_FOLDERS:
            folder = f"{store.name}/{subfolder}/{trial.id}"
            if store.files.list(folder):
                store.files.rename(folder, f"{trial.archived_sweeps[-1]}/{subfolder}/{trial.id}")
