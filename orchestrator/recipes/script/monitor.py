"""Makes a script's reports and checkpoints, on all ranks together.

The ranks work in rounds. In each, they poll their scripts, exchange what they have seen, and then all do the same
thing. Only rank 0 reads metrics, so it decides when there is a report or a retraction, which takes back all reports so
far.

A tapped training loop is one, such as Lightning's, that tells us when it has saved for an evaluation, and then waits
until its weights are copied. Spares are our own copies of weights that the script has saved outside the checkpoint
folder.
"""

import dataclasses
import enum
import functools
import time
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.errors import NoObjective, TrialError
from orchestrator.core.messages import ProfileUpdate
from orchestrator.core.records import Attribution
from orchestrator.recipes.capture import saved_outputs
from orchestrator.recipes.capture.evaluations import Evaluation
from orchestrator.recipes.script.checkpoints import weights_in
from orchestrator.recipes.script.timeline import QUIET
from orchestrator.recipes.script.watcher import ScriptState, ScriptWatcher
from orchestrator.recipes.script.weights import ScriptWeights
from orchestrator.trial.ranks import HEARTBEAT
from orchestrator.trial.saver import Save
from orchestrator.trial.trial import Trial

# The seconds in a round: as a rule, and while a report waits for its weights.
ROUND = 0.1
SHORT_ROUND = 0.02
# The most seconds that a copy of the checkpoint folder is put off.
WAIT_FOR_QUIET = 1.0  # if the folder keeps changing, but no file in it is open for writing
WAIT_FOR_OPEN_FILE = 5.0  # if a file is open for writing, but nothing changes
WAIT_FOR_WRITING = 300.0  # if a file is open for writing, and the script may still be saving


class _Folder(enum.IntEnum):
    """What the checkpoint folder holds to resume from. Of the ranks' values, the greatest counts."""

    EMPTY = 0
    UNCHANGED = 1  # since the last copy
    CHANGED = 2


class _Work(enum.IntEnum):
    """What rank 0 has for all ranks to do."""

    NONE = 0
    SOON = 1  # a report waits for its weights
    NOW = 2  # a report or a retraction is due


class _Round(NamedTuple):
    """What all ranks know after they have met."""

    states: list[int]  # each rank's ScriptState
    folder: _Folder
    work: _Work


class _Order(NamedTuple):
    """The report or the retraction that rank 0 tells all ranks to make."""

    retraction: bool | None = None  # for a retraction, whether the script has restarted. No other field then counts
    step: int = 0
    is_last: bool = False
    loop_weights: str | None = None  # the path to which a tapped training loop has saved at this step
    loop_saved_in_folder: bool = False  # that path lies in the checkpoint folder
    has_only_spares: bool = False  # the checkpoint folder is empty, but there are spares to export


class ScriptMonitor:
    """Acts on what one rank's watcher sees, in step with the other ranks."""

    def __init__(self, trial: Trial, watcher: ScriptWatcher, resumes_by_arguments: bool) -> None:
        """`resumes_by_arguments` says that the spec gives the script further arguments when it has a checkpoint."""
        self._trial = trial
        self._context = trial.context
        self._watcher = watcher
        self._reader = watcher.reader
        self._evaluations = watcher.reader.curve.evaluations
        self._folder = watcher.folder
        self._timeline = watcher.timeline
        self._resumes_by_arguments = resumes_by_arguments
        self._is_known_to_resume = resumes_by_arguments or bool(trial.context.options.program_profile.get("resumes"))
        self._context.saver.saves_all_work = False  # between reports, its folder holds an earlier state
        self._weights = ScriptWeights(trial, watcher)
        self._step = trial.context.resume.step  # of the latest report
        self._logs_before_report = 0
        self._exact_steps: dict[str, int | None] = {}  # the step of each checkpoint from a tapped loop, by its name

    def follow(self) -> None:
        """Follow the script until it has ended on all ranks. Raise TrialError if it fails, or gives no objective."""
        try:
            self._run_rounds()
        finally:
            self._tell_what_was_learned()

    def _run_rounds(self) -> None:
        """Go round by round until all scripts have ended. In each, the ranks meet and then all do the same thing."""
        has_just_acted = False
        while True:
            if not self._is_work_due():
                round_length = SHORT_ROUND if self._evaluations.waiting else ROUND
                self._watcher.poll(0 if has_just_acted else round_length)
            states, folder, work = self._meet_other_ranks()
            has_just_acted = work == _Work.NOW
            if work == _Work.NOW:
                self._report_or_retract(folder, have_all_ended=set(states) == {ScriptState.SUCCEEDED})
            elif ScriptState.FAILED in states and work == _Work.NONE:
                if folder == _Folder.CHANGED:  # the retry can resume from this
                    self._trial.heartbeat(self._step, self._save, due=True)
                raise self._failure(failed_rank=states.index(ScriptState.FAILED))
            elif ScriptState.RUNNING in states:
                save = self._save if folder == _Folder.CHANGED else None
                # While a report waits for its weights, the script may be saving them, so no checkpoint is due.
                # None leaves it to the usual interval.
                due = False if work == _Work.SOON else None
                self._trial.heartbeat(self._step, save, due=due)
            else:
                self._require_report()
                self._weights.store_final_save()
                return

    def _meet_other_ranks(self) -> _Round:
        """Exchange the state of each rank's script and folder, and hear what rank 0 has for all to do."""
        folder = self._folder_state()
        if self._is_work_due():
            work = _Work.NOW
        elif self._evaluations.waiting:
            work = _Work.SOON
        else:
            work = _Work.NONE
        rows = self._context.ranks.agree(HEARTBEAT, [int(self._watcher.state), int(folder), int(work)])
        states, folders, works, *_ = zip(*rows, strict=True)
        return _Round(states=list(states), folder=_Folder(max(folders)), work=_Work(works[0]))

    def _folder_state(self) -> _Folder:
        """Tell whether this rank's folder holds something to resume from, and whether that is new."""
        listing = self._watcher.listing
        # A script that is given arguments to resume would fail on a folder that holds only logs.
        files = weights_in(listing) if self._resumes_by_arguments else listing
        if not files or self._folder.are_spares(files):
            return _Folder.EMPTY
        return _Folder.UNCHANGED if listing == self._folder.last_copied else _Folder.CHANGED

    def _is_work_due(self) -> bool:
        """Tell whether a retraction or a report must be made now.

        The latest evaluation is not reported until the script has had time to save the weights that go with it. It
        waits no longer once another evaluation has come, the script has ended, or a tapped training loop has said that
        it has saved.
        """
        waiting = self._evaluations.waiting
        if self._evaluations.retraction is not None or len(waiting) > 1:
            return True
        if not waiting:
            return False
        if self._watcher.state != ScriptState.RUNNING or self._reader.settled:
            return True
        if self._reader.awaits_save:
            return False
        return not self._timeline.reports or self._timeline.is_ready_to_copy(self._watcher.now())

    def _report_or_retract(self, folder: _Folder, have_all_ended: bool) -> None:
        """On every rank, carry out rank 0's retraction if it has one, and otherwise make its next report."""
        order = _Order()
        metrics: dict[str, float] = {}
        if self._evaluations.retraction is not None:
            order = _Order(retraction=self._evaluations.retraction)
            self._evaluations.retraction = None
        elif self._trial.rank == 0:
            evaluation = self._evaluations.waiting.popleft()
            metrics = evaluation.metrics
            self._logs_before_report = evaluation.log_count
            order = self._report_order(evaluation, folder, have_all_ended)
            self._weights.note_report(evaluation)
            self._folder.drop_superseded_spares()
        order = _Order(*self._context.ranks.share(order)[0])  # every rank takes rank 0's

        if order.retraction is not None:
            self._step = 0
            self._exact_steps = {}
            self._weights.forget_reports()
            self._context.retract(restarted=order.retraction)
            return
        self._step = order.step
        save = None
        if folder != _Folder.EMPTY:
            save = functools.partial(self._save, at_report=True, is_exact=order.loop_saved_in_folder)
        due = None if folder == _Folder.CHANGED else False  # None leaves it to the usual interval
        saver = self._context.saver
        saver.saves_all_work = self._is_known_to_resume and saver.has_new_weights
        self._trial.report(metrics, self._step, save, export=self._exporter(order), due=due, last=order.is_last)
        saver.saves_all_work = False
        self._watcher.release_script()

    def _report_order(self, evaluation: Evaluation, folder: _Folder, have_all_ended: bool) -> _Order:
        """On rank 0, describe the report for an evaluation that has just been taken from those that wait."""
        is_latest = not self._evaluations.waiting
        settled = self._reader.settled if is_latest else None
        loop_weights = settled["saved"] if settled else None
        loop_has_ended = settled is not None and settled["last"]
        return _Order(
            step=evaluation.step,
            # A scheduler stops no trial at its last report. So a report whose step or series may be wrong is marked as
            # the last too, to keep the trial from being stopped for it.
            is_last=evaluation.is_doubtful or (is_latest and have_all_ended) or loop_has_ended,
            loop_weights=loop_weights,
            loop_saved_in_folder=bool(loop_weights and self._folder.holds_any([loop_weights])),
            has_only_spares=folder == _Folder.EMPTY and self._folder.are_spares(self._watcher.listing),
        )

    def _exporter(self, order: _Order) -> Save | None:
        """Return the function that saves a report's weights alone, or None if only its full checkpoint has them."""
        may_be_sharded = order.loop_saved_in_folder and self._trial.world_size > 1  # other nodes may have parts
        if order.loop_weights and not may_be_sharded:
            return functools.partial(self._export_loop_weights, order.loop_weights)
        if order.has_only_spares:
            return functools.partial(self._save, at_report=True)
        return None

    def _export_loop_weights(self, path: str, target: Path) -> None:
        """On rank 0, copy what a tapped training loop has just saved. The loop waits meanwhile."""
        if self._trial.rank == 0:
            checkpoint_name = str(self._context.saver.writing)
            self._exact_steps[checkpoint_name] = saved_outputs.copy_weights(self._trial, path, target, self._step)
            self._reader.record_save(path)

    def _save(self, target: Path, at_report: bool = False, is_exact: bool = False) -> None:
        """Copy the script's folder into `target`, at a moment when no rank's script is writing to that folder.

        A script cannot be asked to save. So each try suspends it and looks whether the folder is at rest, and the copy
        is made once all ranks find that, or have waited as long as the WAIT_FOR constants allow. Every rank calls this.

        Args:
            at_report: The report has waited for the folder already, so the first try is made at once.
            is_exact: A tapped training loop has saved there for this step, and waits.
        """
        watcher = self._watcher
        started = time.monotonic()
        has_waited_already = at_report
        while True:
            listing_before = watcher.listing
            watcher.poll_for(0 if has_waited_already else QUIET)
            with watcher.frozen() as files_being_written:
                is_changing = watcher.listing != listing_before and not has_waited_already
                waited = time.monotonic() - started
                if self._folder.holds_any(files_being_written) and not is_exact:
                    may_be_saving = is_changing or has_waited_already
                    is_ready = waited > (WAIT_FOR_WRITING if may_be_saving else WAIT_FOR_OPEN_FILE)
                else:
                    is_ready = not is_changing or waited > WAIT_FOR_QUIET
                all_are_ready = all(row[0] for row in self._context.ranks.agree(HEARTBEAT, [is_ready]))
                if all_are_ready:
                    self._copy_folder(target, is_exact)
            if all_are_ready:
                break
            has_waited_already = False
        # The polls under `frozen` acknowledge no events, so let the script go on, unless it waits for a report.
        if not self._reader.settled:
            watcher.events.acknowledge()

    def _copy_folder(self, target: Path, is_exact: bool) -> None:
        """Fill a checkpoint from the frozen script's folder, and store with it how far its metrics have been read."""
        context = self._context
        name = str(context.saver.writing)
        self._folder.copy_to(target)
        self._timeline.add_copy(name)
        if is_exact:
            self._exact_steps[name] = self._step
        reader_state = self._reader.curve.reader_state() if self._trial.rank == 0 else {}
        context.saver.reader_state = context.ranks.share(reader_state)[0]
        if context.fork_plan.mode:
            self._describe_fork_point(name, target)

    def _describe_fork_point(self, name: str, target: Path) -> None:
        """Add the trial's other files to a checkpoint, and tell the driver whether other trials may start from it.

        A checkpoint that other trials start from is a fork point. They may only if it is being written for them, and
        its weights are not of a later step than the report. `name` is the checkpoint's name, and `target` is its
        folder.
        """
        context = self._context
        is_for_others = context.forks.serving is not None
        context.saver.snapshot_outputs(target, without=(self._folder.path, self._folder.spares))
        others_may_start = is_for_others and self._trial.rank == 0 and self._is_not_past_report(name)
        point = context.forks.point(name, self._step, at_report=True, has_files=True)
        # The script may have logged more since the report, which trials that start from here must not inherit.
        logs = self._logs_before_report if is_for_others else point.logs
        context.tell(dataclasses.replace(point, open=others_may_start, logs=logs))

    def _is_not_past_report(self, name: str) -> bool:
        """Tell whether other trials can safely start from the named checkpoint as that of the latest report.

        The script does not wait for us, so it may have run past the report before its folder was copied. The copy is
        safe if its weights are of the report's step. Weights of an earlier step are safe too, if the evaluations that a
        trial then makes a second time can be recognized as repeats.
        """
        if self._evaluations.waiting or self._evaluations.retraction is not None:
            return False
        if name in self._exact_steps:
            return True
        steps = self._timeline.steps_of_copies(finished=self._watcher.state == ScriptState.SUCCEEDED)
        return self._timeline.has_not_saved_ahead() and (
            steps[name] == self._step or self._evaluations.can_recognize_repeats
        )

    def _failure(self, failed_rank: int) -> TrialError:
        """Return the error for a failed script, with the cause that the failed rank gives. Every rank calls this.

        The error is the same on every rank, so that the worker group can be kept for the next trial.
        """
        own_cause = self._watcher.process.describe_failure() if self._trial.rank == failed_rank else ""
        cause = self._context.ranks.share(own_cause)[failed_rank]
        subject = f"The script of rank {failed_rank}" if self._trial.world_size > 1 else "The script"
        return TrialError(f"{subject} {cause}")

    def _require_report(self) -> None:
        """Raise NoObjective on every rank if the script has ended without an evaluation."""
        message = ""
        if self._trial.rank == 0 and self._context.judging.objectives and not self._evaluations.has_any:
            process = self._watcher.process
            message = self._reader.explain_missing_objective()
            message += process.describe_untapped_python() + process.describe_last_lines()
        message = self._context.ranks.share(message)[0]
        if message:
            raise NoObjective(message)

    def _tell_what_was_learned(self) -> None:
        """Tell the driver the step of each checkpoint, and how long after a report this program saves."""
        context = self._context
        self._reader.curve.close()
        has_succeeded = self._watcher.state == ScriptState.SUCCEEDED
        steps = self._timeline.steps_of_copies(finished=has_succeeded) | self._exact_steps
        self._weights.tell_unsaved()
        if steps:
            context.tell(Attribution(id=context.id, steps=steps))
        lag = self._timeline.lag or 0.0
        is_lag_known = lag > 0 or has_succeeded  # only a whole run shows that no save follows a report
        # Later trials start from the longest lag seen. The default of -1 lets a first lag of 0 be told too.
        if is_lag_known and lag > context.options.program_profile.get("lag", -1):
            context.tell(ProfileUpdate({"lag": lag}))
