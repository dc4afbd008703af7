"""Is the one way in which a run drops a recorded checkpoint, so that no rule of a run can delete protected weights."""

from orchestrator.core.records import Record, SetAside, StateChange
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.protected_weights import protected_weights
from orchestrator.store.journal import Journal


class CheckpointRemover:
    """Drops checkpoints, but leaves the weights that a finished run has kept or that another sweep needs.

    One instance serves a whole `sweep run`, with all its updates.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._protected = protected_weights(journal.store, journal.history)
        self._ids_with_new_state: dict[str, None] = {}  # an ordered set
        journal.listeners.append(self._note_state_change)

    def _note_state_change(self, record: Record) -> None:
        if isinstance(record, StateChange):
            self._ids_with_new_state[record.id] = None

    def take_ids_with_new_state(self) -> list[str]:
        """Return the trials whose state has changed since the last call, and whose checkpoints may so be surplus."""
        trial_ids = list(self._ids_with_new_state)
        self._ids_with_new_state.clear()
        return trial_ids

    def drop_surplus(self, trial_id: str, name: str) -> None:
        """Drop a checkpoint that this run has no use for, unless it is protected."""
        if (trial_id, name) not in self._protected:
            self._journal.drop(trial_id, name)

    def drop_void(self, record: TrialRecord, kept_reports: int | None) -> None:
        """Drop a trial's checkpoints past its first `kept_reports` reports, or all of them if that is None.

        Call this before the later reports are taken back. A protected checkpoint is set aside instead: its files stay
        where they are, but it is no longer the trial's result, and no trial starts from it.
        """
        for checkpoint in list(record.checkpoints.values()):
            if kept_reports is None or checkpoint.reports > kept_reports:
                self.drop_one_void(record, checkpoint.name)

    def drop_one_void(self, record: TrialRecord, name: str) -> None:
        """Drop a checkpoint whose report is taken back, or set it aside if it is protected."""
        if (record.id, name) in self._protected:
            self._journal.emit(SetAside(id=record.id, name=name))
        else:
            self._journal.drop(record.id, name)

    def drop_damaged(self, trial_id: str, name: str) -> None:
        """Drop a checkpoint that has lost files or bytes, even if it is protected."""
        self._journal.drop(trial_id, name)
