"""Keeps the curve of code that reports by itself true across attempts, whether or not that code can resume.

Code that can resume has to ask for its checkpoint even on a fresh start. So code that reports without having asked
cannot be paused. It may still be interrupted, and then either starts again from nothing or goes on from files of its
own in the trial's folder. `ResumeCheck` tells these apart, as it does for scripts.

A report's "position" is the step that the code gave it, or else the counters among its metrics, such as `epoch`.
"""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from orchestrator.core.assignment import Resume
from orchestrator.core.messages import ProfileUpdate, Reported
from orchestrator.core.metric_names import COUNTERS
from orchestrator.core.records import Metrics, Report, Warned
from orchestrator.store.backends.disk import files_under
from orchestrator.store.workspace import Workspace
from orchestrator.trial.channel import Channel
from orchestrator.trial.position import Position
from orchestrator.trial.ranks import REPORT
from orchestrator.trial.read_watch import ReadWatch
from orchestrator.trial.resume_check import CurveEnds, ResumeCheck, Verdict
from orchestrator.trial.saver import CheckpointSaver

STATE_KEY = "own_reports"  # in a checkpoint's reader state
RESTART_WARNING = (
    "The function does not go on from trial.checkpoint: after a pause it reported its old steps again. So that "
    "trial's curve begins anew, and no more trials are paused. Save the step too, and continue after it."
)


class Ability(enum.IntEnum):
    """How the code could go on after an interruption, as far as this attempt has shown."""

    NONE = 0
    OWN_FILES = 1  # it has not asked for its checkpoint, but it uses the trial's folder
    CHECKPOINT = 2


class ResumeGuard:
    """Judges the reports of one attempt. Rank 0 decides, and all ranks act on that.

    Attributes:
        ability: What the ranks agreed on at the latest report.
    """

    def __init__(
        self,
        *,
        trial_id: str,
        resume: Resume,
        objectives: Sequence[str],
        channel: Channel,
        workspace: Workspace,
        position: Position,
        saver: CheckpointSaver,
        retract: Callable[[bool], None],
    ) -> None:
        """`retract` takes back all reports, and is told whether the code has restarted."""
        self.ability = Ability.NONE
        self._trial_id = trial_id
        self._resume = resume
        self._objective = objectives[0] if objectives else ""  # evaluations may give them all
        self._channel = channel
        self._workspace = workspace
        self._position = position
        self._saver = saver
        self._retract = retract
        stored = resume.reader_state.get(STATE_KEY, {})
        self._ends = CurveEnds(**stored.get("course", {}))
        # How many reports the code makes before it asks for its checkpoint, or None if it has never asked.
        self._reports_before_asking: int | None = stored.get("before_asking")
        self._unasked_reports = 0  # in this attempt
        self._is_checking = bool(resume.reports or resume.void_reports)
        self._check: ResumeCheck | None = None
        self._is_undecided = False
        self._void_reports = resume.void_reports  # until they are restored, or the code has restarted
        self._own_files = ReadWatch()
        if stored:  # a heartbeat may save before the next report
            saver.guard_state = {STATE_KEY: stored}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """While the block runs, notice whether the code reads what an earlier attempt left in the trial's folder."""
        may_use_own_files = self._is_checking and self._reports_before_asking is None
        if may_use_own_files and self._channel.is_rank_zero:
            folder = self._workspace.outputs
            self._own_files.watch(folder, files_under(folder).values())
        try:
            yield
        finally:
            self._own_files.close()

    def is_state_useful(self) -> bool:
        """On rank 0, tell whether a checkpoint that is written between reports could be resumed from.

        It could not while it is open whether the code has restarted without asking for its checkpoint, since it would
        then pair the new weights with the old reports.
        """
        ability = self._own_ability()
        return ability is Ability.CHECKPOINT or (ability is Ability.OWN_FILES and not self._is_checking)

    def resumes_from_checkpoints(self) -> bool:
        """On rank 0, tell whether the code has shown by now that it would go on from a checkpoint."""
        return self._own_ability() is Ability.CHECKPOINT

    def _own_ability(self) -> Ability:
        """Return how the code could go on, going by what it has done on this rank."""
        if self._saver.was_resume_folder_read:
            return Ability.CHECKPOINT
        return Ability.OWN_FILES if self._workspace.were_outputs_asked_for else Ability.NONE

    def judge(self, metrics: Metrics, step: int | None) -> Verdict:
        """Return what a report is, given rank 0's metrics and the step that the code gave. Every rank calls this.

        After RESTARTED the earlier reports have been taken back. If the code has gone on from its own files, the
        reports that the trial had made since its last checkpoint have been restored.
        """
        decision: list[int] = []
        restored: list[Report] = []
        if self._channel.is_rank_zero:
            verdict = self._decide(metrics, step)
            restored = self._restore_void_reports(verdict)
            decision = [self._own_ability(), verdict.value, len(restored)]
        ability, verdict_value, restored_count = self._channel.ranks.agree(REPORT, decision)[0]
        self.ability = Ability(ability)
        verdict = Verdict(verdict_value)
        if restored_count:
            self._position.reports += restored_count
            self._position.step = self._resume.void_reports[-1].step
        if verdict is Verdict.RESTARTED:
            self._start_again()
        return verdict

    def add(self, metrics: Metrics, step: int | None) -> None:
        """On rank 0, take note of a report that is being made, for the checkpoints that follow it."""
        if self._position.reports == 1:  # any earlier reports have been taken back
            self._ends = CurveEnds()
        self._add_to_ends(metrics, step)
        state: dict[str, Any] = {"course": dataclasses.asdict(self._ends), "before_asking": self._reports_before_asking}
        self._saver.guard_state = {STATE_KEY: state}

    def _add_to_ends(self, metrics: Metrics, step: int | None) -> None:
        if self._objective not in metrics:
            return
        position = _position_of(metrics, step)
        if position and position == self._ends.last:  # such positions cannot tell a repeat from a new report
            self._ends.rising = False
        self._ends.add(position, metrics[self._objective])

    def _decide(self, metrics: Metrics, step: int | None) -> Verdict:
        """Return rank 0's verdict on a report."""
        has_asked = self._saver.was_resume_folder_read
        if has_asked:
            self._reports_before_asking = self._unasked_reports
        else:
            self._unasked_reports += 1
            if self._unasked_reports <= (self._reports_before_asking or 0):
                return Verdict.REPEATED  # such as a baseline, which the code reports on every start
        # The reporter checks a trial that starts from another trial's steps, which must not start again by itself.
        if not self._is_checking or self._resume.parent:
            return Verdict.NEW

        number = metrics.get(self._objective, math.nan)
        position = _position_of(metrics, step)
        if has_asked:
            verdict = self._judge_after_asking(position, number, step)
        else:
            verdict = self._judge_without_asking(position, number, step)
        self._is_undecided = verdict is Verdict.UNDECIDED
        self._is_checking = verdict in (Verdict.REPEATED, Verdict.UNDECIDED)
        return verdict

    def _judge_after_asking(self, position: list[float], number: float, step: int | None) -> Verdict:
        """Judge a report of code that has asked for its checkpoint, and may yet have ignored it."""
        if not self._position.reports:
            return Verdict.NEW
        # Nothing obliges a counter to go on after a resume, so it counts only if the first value has come again too.
        if step is None and number != self._ends.first_number and not self._is_undecided:
            return Verdict.NEW
        self._check = self._check or ResumeCheck(self._ends, self._resume.step, was_checkpoint_read=lambda: True)
        return self._check.judge(position, number, step)

    def _judge_without_asking(self, position: list[float], number: float, step: int | None) -> Verdict:
        """Judge a report of code that can only have gone on from files of its own."""
        if self._check:
            return self._check.judge(position, number, step)
        for report in self._resume.void_reports:
            self._add_to_ends(report.metrics, None if step is None else report.step)
        ends = self._ends
        has_read_own_files = self._own_files.was_read()
        if has_read_own_files is None:  # the disk does not record reads, or there is nothing to read
            has_read_own_files = any(self._workspace.outputs.iterdir())
        # Its files may lie elsewhere too. A checkpoint of an older release says nothing of the curve but its step.
        last_position = ends.last
        if not ends.count and step is not None:
            last_position = [self._resume.step]
        is_past_the_curve = bool(last_position) and position > last_position and ends.count != 1
        is_behind_old_checkpoint = not ends.count and not is_past_the_curve
        if is_behind_old_checkpoint or not (has_read_own_files or is_past_the_curve):
            return Verdict.RESTARTED
        self._check = ResumeCheck(ends, self._resume.step, was_checkpoint_read=lambda: None)
        return self._check.judge(position, number, step)

    def _restore_void_reports(self, verdict: Verdict) -> list[Report]:
        """Send the reports after the checkpoint again, once the code is seen to go on from its own, later files.

        Return those that were sent. Their weights were deleted when this attempt began.
        """
        goes_on_by_itself = self._check is not None and not self._saver.was_resume_folder_read
        if not goes_on_by_itself or verdict not in (Verdict.NEW, Verdict.REPEATED):
            return []
        restored = self._void_reports
        self._void_reports = []
        for report in restored:
            self._channel.tell(Reported(report=dataclasses.replace(report, weights=None), inherited=True))
        return restored

    def _start_again(self) -> None:
        """Take back the earlier reports, and tell the driver that pausing this program would lose work."""
        self._void_reports = []
        self._reports_before_asking = None
        self._ends = CurveEnds()
        if not self._position.reports:
            return
        self._saver.withdraw_resume_folder()
        self._retract(True)
        self._channel.tell_from_rank_zero(ProfileUpdate({"restarts": True}))
        if self.ability is Ability.CHECKPOINT:
            self._channel.tell_from_rank_zero(Warned(id=self._trial_id, text=RESTART_WARNING))


def _position_of(metrics: Metrics, step: int | None) -> list[float]:
    """Return how far the code says that it has come at a report. The result is empty if it does not say."""
    if step is not None:
        return [step]
    return [metrics[name] for name in COUNTERS if name in metrics]
