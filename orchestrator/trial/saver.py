"""Writes a trial's checkpoints on all its ranks, and decides when one is due."""

import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import Saving
from orchestrator.core.records import NO_FILES, Checkpoint
from orchestrator.store.backends.disk import files_under
from orchestrator.store.sweeps import checkpoint_name
from orchestrator.store.workspace import Workspace
from orchestrator.trial import output_snapshot
from orchestrator.trial.channel import Channel
from orchestrator.trial.forks import Forks
from orchestrator.trial.position import Position
from orchestrator.trial.randomness import separate_randomness

Save = Callable[[Path], object]  # fills the folder that it is given

SAVE_SHARE = 0.02  # the fraction of a trial's time that goes to writing checkpoints to resume from
SHORTEST_SAVE_INTERVAL = 2.0  # seconds
LONGEST_SAVE_INTERVAL = 600.0


class CheckpointSaver:
    """Saves one attempt's checkpoints.

    Attributes:
        writing: The name of the checkpoint whose `save` is running, if there is one.
        reader_state: How far the program's metrics have been read. It is stored with each checkpoint.
        guard_state: What the `ResumeGuard` adds to that.
        recipe_describes_forks: Set by a recipe that copies a running program's files, and so must itself tell the
            driver what each copy holds.
        was_resume_folder_read: Whether the trial's code has asked for the checkpoint to continue from.
        has_new_weights: Whether what the next report offers to save is new. A script's folder may be as it was.
        saves_all_work: Whether the `save` of the present call keeps all the work so far, for a resume. A recipe turns
            this off while it can only offer what a program has saved earlier.
        has_restored_best: Whether a closing evaluation has shown that the program has gone back to its best state.
        ranks_represented: For how many ranks this one saves. It is 1, except while rank 0 acts for the whole group.
    """

    def __init__(
        self, assignment: Assignment, channel: Channel, workspace: Workspace, position: Position, forks: Forks
    ) -> None:
        self.writing: str | None = None
        self.reader_state: dict[str, Any] = {}
        self.guard_state: dict[str, Any] = {}
        self.recipe_describes_forks = False
        self.was_resume_folder_read = False
        self.has_new_weights = True
        self.saves_all_work = True
        self.has_restored_best = False
        self.ranks_represented = 1
        self._assignment = assignment
        self._channel = channel
        self._workspace = workspace
        self._position = position
        self._forks = forks
        self._source = assignment.resume.source
        self._resume_folder: Path | None = None
        self._names_given = 0
        self._last_saved_at = time.monotonic()
        self._last_save_seconds = 0.0

    def resume_folder(self) -> Path | None:
        """Return a local copy of the checkpoint to continue from, or None for a start from nothing."""
        if self._source and self._resume_folder is None:
            self._resume_folder = self._workspace.checkpoint(*self._source)
        self.was_resume_folder_read = True
        return self._resume_folder

    def withdraw_resume_folder(self) -> None:
        """Offer no checkpoint from now on, since the trial has started again from nothing."""
        self._source = None
        self._resume_folder = None

    def new_name(self, step: int) -> str:
        """Return a name for a checkpoint of this step that no other checkpoint of the trial has."""
        self._names_given += 1
        return checkpoint_name(step, self._assignment.start_count, self._names_given, self._assignment.refresh_count)

    def is_due(self, due: bool | None) -> bool:
        """Tell whether to write a checkpoint to resume from.

        The caller's `due` decides. If that is None, a checkpoint is due so often that saving takes about SAVE_SHARE of
        the time, but never while the store is failing.
        """
        if due is not None:
            return due
        interval = self._last_save_seconds / SAVE_SHARE
        interval = min(max(interval, SHORTEST_SAVE_INTERVAL), LONGEST_SAVE_INTERVAL)
        return time.monotonic() - self._last_saved_at >= interval and not self._workspace.files.failing

    def save_weights(self, name: str, export: Save, step: int) -> None:
        """Write a checkpoint that holds only weights. Every rank calls this."""
        self._forks.serving = None  # no other trial starts from this checkpoint
        staged = self._write(name, export)
        self._publish(name, staged, step, resumable=False)

    def save_state(self, name: str, save: Save, step: int, forks: list[int] | None, at_report: bool = False) -> None:
        """Write a checkpoint to resume from. Every rank calls this.

        If other trials can branch off from this one, the driver is also told whether they may start from here.

        Args:
            forks: None if the checkpoint is only for this trial. A list means that other trials will start from it, and
                holds the steps at which they branch off. It is empty on all ranks but rank 0, and also where the driver
                has asked for the checkpoint without naming a step.
            at_report: Whether it follows a report of the same step.
        """
        started = time.monotonic()
        self._forks.serving = forks
        staged = self._write(name, save)
        can_be_forked = bool(self._assignment.fork_plan.mode)
        if can_be_forked and not self.recipe_describes_forks:
            self.snapshot_outputs(staged)
            if self._channel.is_rank_zero:
                has_files = any(self._workspace.outputs.iterdir()) or self._workspace.has_artifacts()
                self._channel.tell(self._forks.point(name, step, at_report=at_report, has_files=has_files))
        self._publish(name, staged, step, resumable=True)
        self._last_saved_at = time.monotonic()
        self._last_save_seconds = self._last_saved_at - started

    def snapshot_outputs(self, checkpoint: Path, without: Collection[Path] = ()) -> None:
        """Copy the trial's folder and artifacts into the checkpoint being written, if it is for other trials."""
        if self._forks.serving is not None and self._channel.ranks.local_rank == 0:
            output_snapshot.save(self._workspace, checkpoint, self._channel.is_rank_zero, without)

    def _write(self, name: str, save: Save) -> Path:
        """Let `save` fill a new staging folder for this rank, and return that folder."""
        self._channel.verify_inputs()
        self._channel.tell_from_rank_zero(Saving())
        staged = self._workspace.staging(name, self._channel.ranks.rank)
        with separate_randomness():  # whether a checkpoint is wanted must not change the result
            self.writing = name
            save(staged)
            self.writing = None  # after an error it stays set, so that the error can be put down to saving
        return staged

    def _publish(self, name: str, staged: Path, step: int, resumable: bool) -> None:
        """Move this rank's files into the store, and tell the driver once they are there.

        Where several ranks wrote a file of one name, the lowest rank's file stands.
        """
        ranks = self._channel.ranks
        own_sizes = {
            inner: 0 if path.is_symlink() else path.stat().st_size for inner, path in files_under(staged).items()
        }
        sizes_by_rank = ranks.share(own_sizes)
        merged_sizes: dict[str, int] = {}
        for sizes in reversed(sizes_by_rank):
            merged_sizes |= sizes
        written_by_lower_ranks = {inner for sizes in sizes_by_rank[: ranks.rank] for inner in sizes}
        checkpoint = Checkpoint(
            id=self._assignment.id,
            name=name,
            step=step,
            reports=self._position.reports,
            resumable=resumable,
            logged=dict(self._position.logged_steps),
            reader_state=self.reader_state | self.guard_state if resumable else self.reader_state,
            files=len(merged_sizes) or NO_FILES,
            size=sum(merged_sizes.values()),
        )
        parts = self.ranks_represented
        link = self._channel.link  # the upload may end after the trial's code has, when the channel is closed

        def announce() -> None:
            for _ in range(parts):  # the driver waits for a part from each rank
                link.tell(checkpoint)

        self._workspace.publish(name, staged, written_by_lower_ranks, announce)
