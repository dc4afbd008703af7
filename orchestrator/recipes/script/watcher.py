"""Watches one rank's script: what it prints, the events that it sends, and the files that it saves."""

import contextlib
import enum
import time
from collections.abc import Iterator

from orchestrator.recipes.capture.final_model import OutputModels
from orchestrator.recipes.script.checkpoints import CheckpointFolder, weights_in
from orchestrator.recipes.script.events import EventReceiver
from orchestrator.recipes.script.metrics import MetricReader
from orchestrator.recipes.script.process import Process
from orchestrator.recipes.script.saved_reports import SavedReports
from orchestrator.recipes.script.timeline import Timeline
from orchestrator.trial.trial import Trial


class ScriptState(enum.IntEnum):
    """How a script stands. The values are integers, since that is what ranks can exchange cheaply."""

    RUNNING = 0
    SUCCEEDED = 1
    FAILED = 2


class ScriptWatcher:
    """Feeds what a script does into its curve and its timeline. It never waits for another rank, nor for the driver.

    Attributes:
        listing: The files in the checkpoint folder, as they were last seen.
    """

    def __init__(
        self, trial: Trial, *, process: Process, events: EventReceiver, reader: MetricReader, folder: CheckpointFolder
    ) -> None:
        self.process = process
        self.events = events
        self.reader = reader
        self.folder = folder
        self.state = ScriptState.RUNNING
        self._trial = trial
        self._evaluations = reader.curve.evaluations
        self._started = time.monotonic()
        self._seconds_frozen = 0.0
        self._last_listed_at = 0.0
        self._last_read_at = 0.0
        self._is_holding = False  # an event has not been acknowledged yet
        known_lag = trial.context.options.program_profile.get("lag")
        self.timeline = Timeline(started=0.0, may_save=folder.is_known_to_script, lag=known_lag)
        self.listing = folder.listing()
        self.saved_reports = SavedReports(
            self.timeline,
            OutputModels(trial.folder, without=(folder.path, folder.spares)),
            has_weights=bool(weights_in(self.listing)),
            scored_by=trial.context.judging.scored_by,
        )
        # Evaluations that came with the checkpoint were not printed by this script, so they get no times.
        self._last_timed_evaluation = self._evaluations.waiting[-1] if self._evaluations.waiting else None
        if trial.rank > 0:
            self._evaluations.waiting.clear()

    def now(self) -> float:
        """Return the script's own time: the seconds since its start, without those in which it was frozen."""
        return time.monotonic() - self._started - self._seconds_frozen

    def poll(self, timeout: float, acknowledge: bool = True) -> None:
        """Take in what the script has done, waiting up to `timeout` seconds for it to do something.

        This updates `state`, `listing` and the timeline, and on rank 0 also the curve. A script is blocked at an event
        that names files for us to copy. With `acknowledge` it is let go on, as far as `release_script` allows.
        """
        if self.state != ScriptState.RUNNING:
            time.sleep(timeout if self._trial.world_size > 1 else 0)  # other ranks' scripts may still run
            return
        seconds_unread = self.now() - self._last_read_at  # a line may have waited for so long
        batches = self.process.read(timeout, self.events.wakeup_descriptor)
        events = self.events.read()
        # After these events the script is blocked, so one more read gets all that it printed before.
        if any(event["kind"] in ("settled", "saving") for event in events):
            batches += self.process.read(0)
        self._last_read_at = self.now()
        self.list_folder()
        if self.process.status is not None:
            self.state = ScriptState.FAILED if self.process.status else ScriptState.SUCCEEDED
        if self._trial.rank == 0:
            self.reader.curve.read_between = (self._last_read_at - seconds_unread, self._last_read_at)
            for event in events:
                self.reader.read_event(event)
            for texts, is_stderr, is_first_rank in batches:
                for text in texts:
                    self.reader.read_line(text, is_stderr, is_first_rank=is_first_rank)
            if self.state == ScriptState.SUCCEEDED:
                self.reader.finish(seconds=time.monotonic() - self._started)
            self._time_new_evaluations()
            self.saved_reports.note_poll(events, self._last_read_at, has_weights=bool(weights_in(self.listing)))
            # Whether the script has read its checkpoint matters only until it makes a new evaluation.
            if self._evaluations.has_any and not self._evaluations.is_resuming:
                self.folder.stop_watching()
        if (events or self._is_holding) and acknowledge:
            self.release_script()

    def poll_for(self, seconds: float) -> None:
        """Keep polling for this long, or until the script ends. A training loop that has saved is kept waiting."""
        deadline = time.monotonic() + seconds
        while self.state == ScriptState.RUNNING:
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                break
            self.poll(remaining, acknowledge=not self.reader.settled)

    def release_script(self) -> None:
        """Let a script that waits at an event go on, unless a report has yet to copy the weights that it has saved.

        That is so for a training loop's latest evaluation, and for any evaluation that another has followed.
        """
        waiting = self._evaluations.waiting
        self._is_holding = len(waiting) > 1 or bool(self.reader.settled and waiting)
        if self._is_holding:
            return
        self.reader.settled = None
        self.events.acknowledge()

    def list_folder(self) -> None:
        """List the checkpoint folder again, and add the changes to its weights to the timeline."""
        previous_listing = self.listing
        self.listing = self.folder.listing()
        now = self.now()
        changed = weights_in(dict(self.listing.items() - previous_listing.items()))
        for modified_ns in sorted(stamp.modified_ns for stamp in changed.values()):
            age = time.time() - modified_ns / 1e9
            # A disk's clock may differ from ours, but the change must have come since the last listing.
            self.timeline.add_change(min(max(now - age, self._last_listed_at), now))
        self._last_listed_at = now

    @contextlib.contextmanager
    def frozen(self) -> Iterator[list[str]]:
        """Suspend the script and its clock for the block, poll it once, and give the files that it is writing."""
        with self.process.frozen() as files_being_written:
            frozen_at = time.monotonic()
            if self.state == ScriptState.RUNNING:
                self.poll(0, acknowledge=False)
            else:
                self.list_folder()
            yield files_being_written
            self._seconds_frozen += time.monotonic() - frozen_at
            self._last_read_at = self.now()
            self._last_listed_at = self._last_read_at

    def _time_new_evaluations(self) -> None:
        """Add the new evaluations to the timeline. Those of a series that was chosen late were printed earlier."""
        new_evaluations = list(self._evaluations.waiting)
        for index, evaluation in enumerate(new_evaluations):
            if evaluation is self._last_timed_evaluation:
                new_evaluations = new_evaluations[index + 1 :]
                break
        for evaluation in new_evaluations:
            if evaluation.is_first and self.timeline.reports:  # the curve has begun anew
                self.timeline.forget_reports()
            earliest, latest = evaluation.read_between or (self._last_read_at, self._last_read_at)
            self.timeline.add_report(evaluation.step, earliest, latest)
            self._last_timed_evaluation = evaluation
