"""Makes a damaged sweep usable again, with all that is intact. A trial that may have lost a record is run again.

A "gap" is a place in the ledger where records are lost, and a "suspect" is a trial that may have lost one there. A
"part" is one Parquet file of logged metrics.
"""

import contextlib
import re
import time
from collections.abc import Collection, Iterable, Iterator

from orchestrator.core import records
from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.records import Record
from orchestrator.core.trial_record import TrialRecord
from orchestrator.store.journal import Journal
from orchestrator.store.ledger import PER_TRIAL_FOLDERS, newest_generation
from orchestrator.store.migrations import format1, to_format2
from orchestrator.store.migrations.format1 import Gap
from orchestrator.store.salvage import DamagedGeneration
from orchestrator.store.sweeps import SweepStore

RECORDS_OF_RUNNING_TRIALS = (records.Report, records.Log, records.LogBatch, records.Checkpoint, records.Verdict)
DISPENSABLE_LINE_STARTS = (b'{"kind":"log"', b'{"kind":"drop"')  # no result rests on these records
ZEROED_BLOCK_BYTES = 8  # so many zero bytes in a damaged line may stand where other records were
LOST_RECORDS_ERROR = "Some of its records were lost to damage in the store. The next run repeats it."


def repair(store: SweepStore) -> list[str]:
    """Repair a sweep, and return sentences that say what was wrong and what was done. An intact sweep gives none."""
    if _is_intact(store):
        return []
    rebuilder = _HistoryRebuilder(store)
    with contextlib.closing(Journal(store, replace=rebuilder.rebuild)) as journal:
        journal.finish()
    return rebuilder.notes


def _is_intact(store: SweepStore) -> bool:
    """Tell whether the ledger and all logged metrics can be read."""
    try:
        trials = store.history().trials
    except StoreDamaged:
        return False
    return not any(_damaged_parts(store, trial) for trial in trials.values())


def _damaged_parts(store: SweepStore, trial: TrialRecord) -> dict[str, str]:
    """Return a sentence for the user about each of a trial's metrics files that cannot be read, by the file's name."""
    notes = {}
    for part in trial.parts:
        try:
            store.metrics.read(trial.id, part)
        except StoreDamaged as error:
            notes[part.name] = f"{error.what}, so trial {trial.id} loses {part.rows:,} logged values."
    return notes


class _HistoryRebuilder:
    """Builds a history from what is left of a sweep, and gathers `notes` for the user on the way."""

    def __init__(self, store: SweepStore) -> None:
        self.store = store
        self.history = History()
        self.notes: list[str] = []
        # This has to be asked now, since opening the journal rewrites the format file that the answer depends on.
        self._is_mixed = store.ledger.is_mixed(store.ledger.listing())
        # A suspect is a trial that may have lost a record. Each maps to the checkpoints that it had before the damage.
        self._suspects: dict[str, set[str]] = {}

    def rebuild(self, journal: Journal) -> History:
        """Return the repaired history, and move all files that it does not account for into a backup folder."""
        ledger = self.store.ledger
        epoch = journal.claim.epoch
        names = ledger.listing()
        backup_address = to_format2.back_up_ledger(ledger, epoch, names)
        backup_folder = to_format2.backup_folder(ledger, epoch)
        if self._is_mixed:
            self.notes.append("The sweep is now as its ledger in format 1 says, and the rest is kept as a backup.")
            self.store.files.rename(self.store.metrics.root, f"{backup_folder}/metrics")

        self._replay_ledger(names, epoch)
        self._fail_suspects()
        self._move_stray_folders(backup_folder)
        for trial in self.history.trials.values():
            self._forget_lost_checkpoints(trial)
            self._move_damaged_parts(trial, backup_folder)
        for run in self.history.runs:
            run.trials = {trial_id: None for trial_id in run.trials if trial_id in self.history.trials}
        self.history.count += 1  # trackers such as MLflow go by this count, so raising it makes them sync again

        if not self.notes:
            self.notes.append("Nothing was lost.")
        self.notes.append(f"What was replaced is kept in {backup_address}")
        return self.history

    def _replay_ledger(self, names: Collection[str], epoch: int) -> None:
        """Fill the history from the newest generation, or else from the files in format 1."""
        store = self.store
        newest = None if self._is_mixed else newest_generation(names)
        if newest:
            generation = DamagedGeneration(store.ledger, newest, names)
            self.notes += generation.notes
            generation.restore_snapshot(self.history)
            for item in generation.later_records():
                self._apply(item)
        elif names:
            store.files.delete(store.metrics.root)  # a migration that met the damage may have left Parquet files
            applied = self._apply_each(format1.Reader(store.ledger, names))
            to_format2.write_parts(store.metrics, epoch, self.history, applied)
        else:
            self.notes.append("The whole ledger is gone, so every trial has to run again.")

    def _apply_each(self, items: Iterable[Record | Gap]) -> Iterator[Record]:
        """Apply the items one by one, and yield each record that the history has taken."""
        for item in items:
            record = self._apply(item)
            if record is not None:
                yield record

    def _apply(self, item: Record | Gap) -> Record | None:
        """Apply a record to the history and return it, or return None for a gap or a record that cannot be applied.

        A gap marks the trials that may have lost a record there as suspects.
        """
        if isinstance(item, Gap):
            self._find_suspects(item)
            return None
        if isinstance(item, RECORDS_OF_RUNNING_TRIALS):
            trial = self.history.trials.get(item.id)
            if trial and trial.state != "running":  # only a running trial makes such a record, so its Start is lost
                self._replace_lost_start(trial)
        try:
            self.history.apply(item)
        except (LookupError, TypeError):  # it rests on a record that is lost
            return None
        return item

    def _replace_lost_start(self, trial: TrialRecord) -> None:
        """Start a trial whose Start record is lost. Which of its reports still stand is unknown, so it begins anew."""
        self._suspects[trial.id] = set()
        start = records.Start(
            id=trial.id,
            time=trial.last_heard if trial.spans else 0,
            reports=0,
            resumed=False,
            change=None,
            slot=0,
            device=None,
            precision=None,
        )
        self.history.apply(start)

    def _find_suspects(self, gap: Gap) -> None:
        """Note a gap for the user, and mark the trials that may have lost a record there as suspects.

        If the damaged text is one record of a known trial, only that trial is a suspect, and not even that one if the
        record was a Log or a Drop. Otherwise every running trial is.
        """
        self.notes.append(f"{self.store.files.address(gap.file)} {gap.problem}.")
        owner = self._owner_of(gap.text)
        if owner and gap.text.startswith(DISPENSABLE_LINE_STARTS):
            owner.count += 1  # so that its later records keep their numbers
            return
        running = [trial for trial in self.history.trials.values() if trial.state == "running"]
        suspects = [owner] if owner else running
        for trial in suspects:
            self._suspects.setdefault(trial.id, set(trial.checkpoints))

    def _owner_of(self, damaged_text: bytes) -> TrialRecord | None:
        """Return the trial that a damaged line belongs to, if the line is one record and names one known trial."""
        trial_ids = set(re.findall(rb'"id":"([0-9a-f]{12})"', damaged_text))
        is_one_record = damaged_text.count(b'"kind":') <= 1 and damaged_text.count(b"\0") < ZEROED_BLOCK_BYTES
        if len(trial_ids) != 1 or not is_one_record:
            return None
        return self.history.trials.get(trial_ids.pop().decode())

    def _fail_suspects(self) -> None:
        """Mark each suspect as failed, with only the checkpoints that it had before the damage."""
        for trial_id, trusted in self._suspects.items():
            trial = self.history.trials[trial_id]
            trial.checkpoints = {name: saved for name, saved in trial.checkpoints.items() if name in trusted}
            failure = records.StateChange(id=trial_id, state="failed", error=LOST_RECORDS_ERROR, time=time.time())
            self.history.apply(failure)
            self.notes.append(
                f"Trial {trial_id} may have lost a record. It counts as failed, and the next run repeats it."
            )

    def _move_stray_folders(self, backup_folder: str) -> None:
        """Move away the folders of trials that the history never started, or they would mix with the next run's."""
        store = self.store
        started = {trial.id for trial in self.history.trials.values() if trial.starts}
        for subfolder in PER_TRIAL_FOLDERS:
            for name in sorted(store.files.folders(f"{store.name}/{subfolder}") - started):
                store.files.rename(f"{store.name}/{subfolder}/{name}", f"{backup_folder}/{subfolder}/{name}")

    def _forget_lost_checkpoints(self, trial: TrialRecord) -> None:
        """Take the checkpoints that lack files out of a trial's record. Those without a file count are not checked."""
        for checkpoint in list(trial.checkpoints.values()):
            if checkpoint.files > 0 and self.store.checkpoint_damage(checkpoint):
                self.notes.append(
                    f"Trial {trial.id} goes without its checkpoint {checkpoint.name}, whose files are gone."
                )
                del trial.checkpoints[checkpoint.name]

    def _move_damaged_parts(self, trial: TrialRecord, backup_folder: str) -> None:
        """Take a trial's unreadable metrics files out of its record, and move what is left of them to the backup."""
        files = self.store.files
        damaged = _damaged_parts(self.store, trial)
        for name, note in damaged.items():
            self.notes.append(note)
            path = f"{self.store.metrics.folder(trial.id)}/{name}"
            content = files.read(path)
            if content:
                files.write(f"{backup_folder}/metrics/{trial.id}/{name}", content)
                files.delete(path)
        trial.parts = [part for part in trial.parts if part.name not in damaged]
