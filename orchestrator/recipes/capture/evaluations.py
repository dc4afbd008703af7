"""Gives the chosen series' values their steps, and queues them for the caller to report.

An evaluation is reported at the step that the program names for it. Where those steps are of no use, "reports are
counted", which means that they get the steps 1, 2, 3 and so on. A position is how far the program says that it has
come, such as its epoch and its step.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import ProfileUpdate
from orchestrator.core.records import Metrics
from orchestrator.recipes.capture.readings import Position, Times
from orchestrator.trial.resume_check import CurveEnds, ResumeCheck, Verdict
from orchestrator.trial.trial import Trial

RESTART_WARNING = (
    "The script does not resume: after a pause it started again from nothing, so that trial's curve begins anew, and "
    "no more trials are paused. If it needs arguments to go on from its checkpoint, list them under `resume`."
)


@dataclass
class Evaluation:
    """A report that is yet to be made."""

    step: int
    metrics: Metrics
    is_first: bool = False  # of the curve
    is_doubtful: bool = False  # its step or its series may turn out wrong, so no scheduler should stop the trial for it
    log_count: int = 0  # how many logs the attempt had made by then
    read_between: Times = None


class Measurement(NamedTuple):
    """The metrics of one evaluation, with what the program has said of its place."""

    metrics: Metrics
    named_step: int | None
    position: Position
    is_doubtful: bool = False
    read_between: Times = None


class Evaluations:
    """The queue of a trial's evaluations.

    Attributes:
        waiting: Those that the caller has yet to report.
        retraction: None, unless the caller must first take back all reports. Then it says whether the program has
            restarted.
        has_any: Whether the curve has any, reported or waiting.
    """

    def __init__(self, trial: Trial, counts_reports: bool, was_checkpoint_read: Callable[[], bool | None]) -> None:
        """Begin a curve, or continue that of the trial's checkpoint.

        Args:
            counts_reports: Number the reports from 1, and ignore the steps that the program names.
            was_checkpoint_read: Tells whether the program has read its checkpoint, or returns None if that is unknown.
        """
        resume = trial.context.resume
        reader_state = resume.reader_state
        self._trial = trial
        self._context = trial.context
        self._objective = next(iter(trial.context.judging.objectives), "")
        self.waiting: deque[Evaluation] = deque()
        if resume.source and resume.source[0] == trial.id:  # under PBT it may be another trial's checkpoint
            for step, metrics in reader_state.get("unreported", ()):
                self.waiting.append(Evaluation(step=step, metrics=metrics))
        self.retraction: bool | None = None
        self.has_any = bool(self.waiting or resume.reports)
        self._step = self.waiting[-1].step if self.waiting else resume.step
        learned_counting = reader_state.get("counts", trial.context.options.program_profile.get("counts"))
        self._counts_reports: bool | None = counts_reports or learned_counting  # None until that is known
        self._ends = CurveEnds(**reader_state.get("course", {}))
        self._resume_check = ResumeCheck(self._ends, self._step, was_checkpoint_read) if self.has_any else None
        self._undecided: Measurement | None = None  # the one that the resume check could not judge
        self._only: Measurement | None = None  # the first, until there is a second

    @property
    def is_resuming(self) -> bool:
        """Whether the program has been given a checkpoint, and has made no new evaluation yet."""
        return self._resume_check is not None

    @property
    def can_recognize_repeats(self) -> bool:
        """Whether the evaluations that the program makes again after a resume would be known by their positions."""
        return self._ends.rising and self._ends.first < self._ends.last

    def reader_state(self) -> dict[str, object]:
        """Return what a checkpoint stores of the curve.

        A script runs ahead of the sweep, so this includes the reports that are not yet made.
        """
        unreported: list[tuple[int, Metrics]] = []
        if self.retraction is None:  # otherwise this checkpoint will be dropped
            unreported = [(evaluation.step, evaluation.metrics) for evaluation in self.waiting]
        return {"counts": self._counts_reports, "course": asdict(self._ends), "unreported": unreported}

    def add(self, measurement: Measurement) -> None:
        """Queue an evaluation, unless the program only repeats it after a resume."""
        if self._counts_reports:
            measurement = measurement._replace(named_step=None)
        if self._resume_check is None or self._is_new(measurement, self._resume_check):
            self._append(measurement)

    def retract(self, restarted: bool = False) -> None:
        """Begin the curve anew, and ask the caller to take back the reports that have been made.

        `restarted` says that the program has ignored its checkpoint and started from nothing. The caller is told of
        that even if there are no reports.
        """
        if self._context.position.reports or restarted:
            self.retraction = restarted or bool(self.retraction)
        self.waiting.clear()
        self.has_any = False
        self._step = 0
        self._ends = CurveEnds()
        self._resume_check = None
        self._only = None
        self._undecided = None

    def _is_new(self, measurement: Measurement, check: ResumeCheck) -> bool:
        """Return whether an evaluation belongs on the curve, and begin the curve anew if the program has restarted.

        After a resume, a program may repeat what came after its last save, or start again from nothing.
        """
        verdict = check.judge(measurement.position, measurement.metrics[self._objective], measurement.named_step)
        if verdict is Verdict.UNDECIDED:
            self._undecided = measurement
        elif verdict is Verdict.RESTARTED:
            undecided = self._undecided
            self.retract(restarted=True)
            self._trial.warn(RESTART_WARNING)
            self._context.tell(ProfileUpdate({"restarts": True}))
            if undecided:
                self._append(undecided)
        elif verdict is Verdict.NEW:
            # A trial that starts from another trial's checkpoint must go on exactly where that one's reports end.
            if self._context.resume.parent and self._ends.skips_an_evaluation(measurement.position):
                raise TrialError("It left out an evaluation, so the checkpoint was of a later step.")
            self._resume_check = None
            self._context.tell(ProfileUpdate({"resumes": True}))
        return verdict in (Verdict.NEW, Verdict.RESTARTED)

    def _append(self, measurement: Measurement) -> None:
        """Give an evaluation its step, and add it to those that wait to be reported."""
        # MLflow gives a call without a step the step 0, and such a reading has no position.
        has_own_step = measurement.named_step is not None and bool(measurement.position)
        if self._only and self._only.named_step is not None and has_own_step:
            self._decide_on_counting(self._only, measurement.named_step)
        named_step = None if self._counts_reports else measurement.named_step
        is_first = not self.has_any
        self._only = measurement if is_first else None
        self._ends.add(measurement.position, measurement.metrics[self._objective])
        self._step = next_step(named_step, None if is_first else self._step)
        self.has_any = True
        may_be_step_within_epoch = named_step is not None and named_step > 1 and len(measurement.position) > 1
        has_doubtful_step = is_first and self._counts_reports is None and may_be_step_within_epoch
        evaluation = Evaluation(
            step=self._step,
            metrics=measurement.metrics,
            is_first=is_first,
            is_doubtful=measurement.is_doubtful or has_doubtful_step,
            log_count=self._context.forks.logs,
            read_between=measurement.read_between,
        )
        self.waiting.append(evaluation)

    def _decide_on_counting(self, first: Measurement, second_step: int | None) -> None:
        """Count the reports from now on if the first two name the same step, and tell later trials which it is.

        The first is then made again at step 1.
        """
        stands_still = second_step == first.named_step
        if stands_still or self._counts_reports is None:
            self._counts_reports = stands_still
            self._context.tell(ProfileUpdate({"counts": stands_still}))
        if stands_still:
            text = f"{self._objective} always comes at step {second_step}, so its reports are counted instead."
            self._trial.warn(text, f"steps of {self._objective}")
        if stands_still and second_step != 1:
            self.retract()
            self._append(first)


def next_step(named_step: int | None, last_step: int | None) -> int:
    """Return a report's step: the one that the program names if that advances, and else one more than the last."""
    if named_step is not None and (last_step is None or named_step > last_step):
        return named_step
    return (last_step or 0) + 1
