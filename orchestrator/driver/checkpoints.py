"""Records the checkpoints that workers store, and drops those that are no longer needed."""

from collections.abc import Iterable

from orchestrator.core.records import Checkpoint, Warned
from orchestrator.driver.branching import Branching
from orchestrator.driver.checkpoint_removal import CheckpointRemover
from orchestrator.search.attempt import Attempt
from orchestrator.search.candidate import Candidate
from orchestrator.search.planner import Planner
from orchestrator.search.retention import Retention
from orchestrator.store.journal import Journal


class CheckpointHandler:
    """Keeps the ledger's checkpoints in step with what workers have stored, and with what retention wants kept."""

    def __init__(
        self, journal: Journal, remover: CheckpointRemover, planner: Planner, retention: Retention, branching: Branching
    ) -> None:
        self._journal = journal
        self._remover = remover
        self._planner = planner
        self._retention = retention
        self._branching = branching

    def add_part(self, attempt: Attempt, checkpoint: Checkpoint) -> bool:
        """Count one rank's part of a checkpoint. Return whether all ranks have now stored theirs."""
        attempt.parts[checkpoint.name] += 1
        if attempt.parts[checkpoint.name] < attempt.spec.resources.workers:
            return False
        del attempt.parts[checkpoint.name]
        attempt.saving -= 1
        return True

    def record(self, attempt: Attempt, checkpoint: Checkpoint) -> None:
        """Add a checkpoint that all ranks have stored to the ledger, and offer it to trials that could start from it.

        A checkpoint is deleted instead if PBT has just changed the trial's values and no report has followed yet.
        """
        if attempt.change and checkpoint.reports == attempt.reports:
            # PBT's new values count only after the next report. A checkpoint before that would resume with the old.
            self._journal.discard(checkpoint.id, checkpoint.name)
            return
        self._branching.mark_as_fork_point(attempt, checkpoint)
        self._journal.emit(checkpoint)
        self._planner.sharing.add_point(checkpoint)

    def drop_surplus(self, changed: Iterable[Candidate], running: Iterable[Attempt]) -> None:
        """Drop the checkpoints that are no longer needed, now that the `changed` trials have saved or changed state.

        Trials whose state has changed without the driver, as when a scheduler gives up a paused one, count too. A
        checkpoint from which another trial's running attempt has started is kept.
        """
        running = list(running)
        in_use = {attempt.source for attempt in running if attempt.source and attempt.source[0] != attempt.id}
        in_use |= {attempt.source for attempt in running if attempt.source and attempt.evaluation}
        in_use |= {(attempt.id, attempt.held_weights) for attempt in running if attempt.held_weights}
        planned = self._planner.trials
        changed_ids = [*(trial.record.id for trial in changed), *self._remover.take_ids_with_new_state()]
        still_planned = [planned[trial_id] for trial_id in changed_ids if trial_id in planned]
        for trial_id, name in self._retention.surplus(still_planned, in_use):
            self._remover.drop_surplus(trial_id, name)

    def drop_damaged(self, trial_id: str, source: tuple[str, str], damage: str) -> Warned:
        """Drop a checkpoint that a trial could not continue from. Return a warning that says what the trial does now.

        `source` is the id of the trial that owns the checkpoint, and the checkpoint's name. The owner is another trial
        if this one was to share its first steps, or to copy it under PBT. `damage` says what is wrong, in words that
        follow "The checkpoint".
        """
        owner_id, name = source
        trials = self._journal.history.trials
        if name in trials[owner_id].checkpoints:
            self._remover.drop_damaged(owner_id, name)
        record = trials[trial_id]
        was_to_share_steps = bool(record.origin) and owner_id != trial_id  # a copy under PBT sets no origin
        if was_to_share_steps:
            consequence = "goes without it"
        elif record.resume_point:
            consequence = f"goes back to step {record.resume_point.step}"
        else:
            consequence = "starts again from nothing"
        text = f"The checkpoint {damage}, so trial {trial_id} {consequence}."
        return Warned(id=trial_id, text=text, topic=f"lost {name}")
