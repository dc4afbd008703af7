"""Sorts a program's readings into evaluations, which hold the objectives, and logs. It runs on rank 0.

A reading holds the values of one printed line or of one call to a library. An evaluation becomes a report, at the step
that the program names for it. Where those steps are of no use, "reports are counted", which means that they get the
steps 1, 2, 3 and so on. A position is how far the program says that it has come, such as its epoch and its step.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import ProfileUpdate, RawMetrics
from orchestrator.core.metric_names import COUNTERS
from orchestrator.recipes.capture.advice import pattern_advice, shorten
from orchestrator.recipes.capture.choice import StreamChoice
from orchestrator.recipes.capture.readings import FROM_CODE, Reading, Stream, Trust, Value
from orchestrator.trial.resume_check import CurveEnds, ResumeCheck, Verdict
from orchestrator.trial.trial import Trial

Metrics = dict[str, float]
# These sources' steps are batches, so trials with different batch sizes would not meet at the same evaluations.
SOURCES_WITH_BATCH_STEPS = ("wandb", "trainer", "lightning")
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
    has_doubtful_step: bool = False  # its step may only count within an epoch, which the second evaluation will show
    log_count: int = 0  # how many logs the attempt had made by then


class _FirstEvaluation(NamedTuple):
    metrics: Metrics
    named_step: int | None


class CurveBuilder:
    """Builds a trial's curve from readings. Logs go to the trial at once, and reports are left for the caller.

    Attributes:
        waiting: The evaluations that the caller has yet to report.
        retraction: None, unless the caller must first take back all reports. Then it says whether the program has
            restarted.
        has_evaluations: Whether the curve has any, reported or waiting.
    """

    def __init__(
        self,
        trial: Trial,
        trust: Trust,
        counts_reports: bool = False,
        was_checkpoint_read: Callable[[], bool | None] = lambda: True,
    ) -> None:
        """Begin a curve, or continue that of the trial's checkpoint.

        Args:
            counts_reports: Number the reports from 1, and ignore the steps that the program names.
            was_checkpoint_read: Tells whether the program has read its checkpoint, or returns None if that is unknown.
        """
        resume = trial.context.resume
        reader_state = resume.reader_state
        self._trial = trial
        self._context = trial.context
        self._objectives = trial.context.judging.objectives
        self.trust = trust
        self.choice = StreamChoice(trial, trust)
        self.waiting: deque[Evaluation] = deque()
        if resume.source and resume.source[0] == trial.id:  # under PBT it may be another trial's checkpoint
            for step, metrics in reader_state.get("unreported", ()):
                self.waiting.append(Evaluation(step=step, metrics=metrics))
        self.retraction: bool | None = None
        self.has_evaluations = bool(self.waiting or resume.reports)
        self._step = self.waiting[-1].step if self.waiting else resume.step
        learned_counting = reader_state.get("counts", trial.context.options.program_profile.get("counts"))
        self._counts_reports: bool | None = counts_reports or learned_counting  # None until that is known
        self._ends = CurveEnds(**reader_state.get("course", {}))
        self._resume_check = ResumeCheck(self._ends, self._step, was_checkpoint_read) if self.has_evaluations else None
        self._undecided: tuple[Metrics, Reading] | None = None  # the evaluation that the resume check could not judge
        self._partial: Metrics = {}  # the metrics of the next evaluation, while some objectives are still missing
        self._held_back: list[Reading] = []  # from streams that count only if no better one comes
        self._summaries: dict[Stream, Reading] = {}  # first readings that only seem to repeat the score
        self._stream_by_name: dict[str, Stream] = {}  # for the metrics that are no objective
        self._counts_by_name: Counter[str] = Counter()
        self._only_evaluation: _FirstEvaluation | None = None  # the first evaluation, until there is a second

    @property
    def is_resuming(self) -> bool:
        """Whether the program has been given a checkpoint, and has made no new evaluation yet."""
        return self._resume_check is not None

    @property
    def can_recognize_repeats(self) -> bool:
        """Whether the evaluations that the program makes again after a resume would be known by their positions."""
        return self._ends.rising and self._ends.first < self._ends.last

    def reader_state(self) -> dict[str, object]:
        """Return what a checkpoint stores of this curve.

        A script runs ahead of the sweep, so this includes the reports that are not yet made.
        """
        unreported: list[tuple[int, Metrics]] = []
        if self.retraction is None:  # otherwise this checkpoint will be dropped
            unreported = [(evaluation.step, evaluation.metrics) for evaluation in self.waiting]
        return {
            "streams": self.choice.chosen_as_json(),
            "counts": self._counts_reports,
            "course": asdict(self._ends),
            "unreported": unreported,
        }

    def add(self, reading: Reading) -> None:
        """Take in one printed line or one call to a library, and make an evaluation or a log of it.

        Values from sources that are not read are removed from `reading` itself. A reading that only repeats the score
        so far is put aside, and is used only if its stream gives an objective again.
        """
        reading.values = [value for value in reading.values if value.stream.source in self.trust.sources]
        if self._context.options.debug:
            self._tell_raw_metrics(reading)
        for value in reading.values:
            self.choice.record(value, reading.line)
        stream = next((value.stream for value in reading.values if value.name in self._objectives), None)
        if stream and any(map(self.choice.is_summary, reading.values)):
            self._summaries[stream] = reading
            return
        if stream and stream in self._summaries:  # it was the start of a curve after all
            self._report_or_log(self._summaries.pop(stream))
        self._report_or_log(reading)

    def prefer_own_reports(self) -> None:
        """Stop reading the objectives from libraries, since the function gives them itself."""
        for objective in self._objectives:
            if self.choice.choose_if_better(objective, Stream(source=FROM_CODE)):
                self._retract()

    def finish(self, **measured: float) -> None:
        """Make evaluations of the readings that were held back, now that the program has ended without an error.

        That is done only for objectives that no better stream has given. `measured` holds our own values for
        objectives, such as `seconds`, which count if the program has not given them.
        """
        fallback_streams = {
            name: self.choice.best_stream(name)
            for name in self._objectives
            if name not in self.choice.chosen and not self.choice.lacks_evaluation(name)
        }
        for reading in self._held_back:
            objective_values = [value for value in reading.values if fallback_streams.get(value.name) == value.stream]
            if objective_values:
                other_values = [value for value in reading.values if value.name not in self._objectives]
                self._try_report(self._to_metrics(objective_values + other_values), reading)
        missing_objectives = set(self._objectives) - self.choice.chosen.keys()
        for name in measured.keys() & missing_objectives:
            self._try_report({name: measured[name]}, Reading(values=[]))
        self.choice.finish()

    def _tell_raw_metrics(self, reading: Reading) -> None:
        """Show `sweep debug` what each stream has given in a reading."""
        for stream in dict.fromkeys(value.stream for value in reading.values):
            metrics = {value.name: value.number for value in reading.values if value.stream == stream}
            self._context.tell(RawMetrics(source=stream.description, metrics=metrics, line=shorten(reading.line)))

    def _report_or_log(self, reading: Reading) -> None:
        """Make a reading into an evaluation if it completes one, and log it otherwise.

        An objective's value is instead held back for `finish` if a more trusted stream may still come.
        """
        held_back = [
            value for value in reading.values if value.name in self._objectives and self.choice.must_wait(value)
        ]
        if held_back:
            self._held_back.append(reading)
        metrics = self._to_metrics([value for value in reading.values if value not in held_back])
        if not self._try_report(metrics, reading):
            self._log(metrics, reading.step)

    def _to_metrics(self, values: list[Value]) -> Metrics:
        """Return the values by name, so that no name mixes the values of different sources or phases.

        Each name belongs to one stream (see `_claim_name`, which may take back the reports so far). A value of that
        name from another source is left out, and one from another phase gets that phase as a prefix, as in `train
        loss`. An objective is also left out if it comes in another shape. `step` is no metric, unless it is an
        objective.
        """
        metrics: Metrics = {}
        for name, number, stream in sorted(values, key=lambda value: self.trust.rank(value.stream)):
            is_objective = name in self._objectives
            if name == "step" and not is_objective:
                continue
            owner = self._claim_name(name, stream)
            if owner.source != stream.source:
                continue
            if stream.phase not in ("", owner.phase):
                prefixed_name = f"{stream.phase} {name}"
                if prefixed_name not in self._objectives:
                    metrics[prefixed_name] = number
            elif owner == stream or not is_objective:
                metrics[name] = number
        return metrics

    def _claim_name(self, name: str, stream: Stream) -> Stream:
        """Return the stream that a name belongs to, now that this stream has given it.

        An objective goes to the best stream, which takes back the reports of a worse one. A counter belongs to every
        stream, and any other name to the first that gave it.
        """
        if name in self._objectives:
            if self.choice.choose_if_better(name, stream):
                self._retract()
                self._partial.pop(name, None)
            return self.choice.chosen[name]
        if name.lower() in COUNTERS:
            return stream
        return self._stream_by_name.setdefault(name, stream)

    def _log(self, metrics: Metrics, step: int | None) -> None:
        """Log the metrics, without those that the user's function reports itself.

        Without a step, the step is the number of times that the most frequent of these metrics has come.
        """
        if any(stream.source == FROM_CODE for stream in self.choice.chosen.values()):
            reported_names = self._context.reporter.reported_names
            metrics = {name: number for name, number in metrics.items() if name not in reported_names}
        if not metrics:
            return
        self._counts_by_name.update(metrics.keys())
        if step is None:
            step = max(self._counts_by_name[name] for name in metrics)
        self._trial.log(metrics, step)

    def _retract(self, restarted: bool = False) -> None:
        """Begin the curve anew, and ask the caller to take back the reports that have been made.

        `restarted` says that the program has ignored its checkpoint and started from nothing. The caller is told of
        that even if there are no reports.
        """
        if self._context.position.reports or restarted:
            self.retraction = restarted or bool(self.retraction)
        self.waiting.clear()
        self.has_evaluations = False
        self._step = 0
        self._ends = CurveEnds()
        self._resume_check = None
        self._only_evaluation = None
        self._undecided = None

    def _try_report(self, metrics: Metrics, reading: Reading) -> bool:
        """Collect metrics that hold an objective, and make an evaluation once all objectives have come.

        The objectives may come in separate readings. Return whether these metrics completed a set, even if that is then
        dropped as a repeat after a resume.
        """
        if metrics.keys().isdisjoint(self._objectives):
            return False
        self._counts_by_name.update(metrics.keys())
        self._partial |= metrics
        if any(name not in self._partial for name in self._objectives):
            return False
        complete = self._partial
        self._partial = {}
        if self._check_resume(complete, reading):
            self._append(complete, reading)
        return True

    def _check_resume(self, metrics: Metrics, reading: Reading) -> bool:
        """Return whether an evaluation belongs on the curve, and begin the curve anew if the program has restarted.

        After a resume, a program may repeat what came after its last save, or start again from nothing.
        """
        if not self._resume_check:
            return True
        verdict = self._resume_check.judge(reading.position, metrics[self._objectives[0]], self._named_step(reading))
        if verdict is Verdict.UNDECIDED:
            self._undecided = (metrics, reading)
        elif verdict is Verdict.RESTARTED:
            undecided = self._undecided
            self._retract(restarted=True)
            self._trial.warn(RESTART_WARNING)
            self._context.tell(ProfileUpdate({"restarts": True}))
            if undecided:
                self._append(*undecided)
        elif verdict is Verdict.NEW:
            # A trial that starts from another trial's checkpoint must go on exactly where that one's reports end.
            if self._context.resume.parent and self._ends.skips_an_evaluation(reading.position):
                raise TrialError("It left out an evaluation, so the checkpoint was of a later step.")
            self._resume_check = None
        return verdict in (Verdict.NEW, Verdict.RESTARTED)

    def _named_step(self, reading: Reading) -> int | None:
        """Return the step that the program names for an evaluation, or None if reports are counted instead."""
        stream = self.choice.chosen.get(self._objectives[0])
        if self._counts_reports or (stream and stream.source in SOURCES_WITH_BATCH_STEPS):
            return None
        return reading.step

    def _append(self, metrics: Metrics, reading: Reading) -> None:
        """Give an evaluation its step, and add it to those that wait to be reported.

        The step is the one that the program names, unless there is none or it lies before the last step. It is then one
        more than the last. A library's call that only repeats the last evaluation is dropped.
        """
        step = self._named_step(reading)
        number = metrics[self._objectives[0]]
        position = list(reading.position)
        last_position = self._ends.last
        is_from_library = not reading.line
        is_repeat = self.has_evaluations and position == last_position and number == self._ends.last_number
        if is_repeat and reading.step and is_from_library:
            return  # the same call twice, or a summary of it
        if step is not None and self.has_evaluations and step <= self._step and not is_repeat:
            step = self._handle_stalled_step(step, reading)
        elif self._only_evaluation and self._only_evaluation.named_step is not None and self._counts_reports is None:
            self._set_counts_reports(False)  # the second evaluation has not stalled, so the program's steps are used
        if position and position < last_position and step is None and is_from_library:
            self._warn_of_steps("starts again from an earlier step, so several runs may be read as one.")

        is_first = not self.has_evaluations
        self._only_evaluation = _FirstEvaluation(metrics=metrics, named_step=step) if is_first else None
        may_be_step_within_epoch = step is not None and step > 1 and len(position) > 1
        self._ends.add(position, number)
        self._step = self._step + 1 if step is None or step < self._step else step
        self.has_evaluations = True
        evaluation = Evaluation(
            step=self._step,
            metrics=metrics,
            is_first=is_first,
            has_doubtful_step=is_first and self._counts_reports is None and may_be_step_within_epoch,
            log_count=self._context.forks.logs,
        )
        self.waiting.append(evaluation)

    def _handle_stalled_step(self, step: int, reading: Reading) -> int | None:
        """Deal with a named step that is not past the last one, and return the step to use, or None to count on.

        If the curve's first two evaluations name the same step, its reports are counted from then on, and the first is
        made again at step 1 if it had another. Any other stalled step is returned as it is. Both cases give a warning,
        but a library's step of 0 only means that it was given none.
        """
        line = reading.line
        if not line and not step:  # MLflow's step for a call without one
            return None
        first = self._only_evaluation
        if not first or first.named_step != step:
            advice = f" {pattern_advice(line, self._objectives[0])}" if line else ""
            self._warn_of_steps(f"comes at a step that does not advance, so several curves may be read as one.{advice}")
            return step
        quote = f" The line: `{shorten(line)}`" if line else ""
        self._warn_of_steps(f"always comes at step {step}, so its reports are counted instead.{quote}")
        self._set_counts_reports(True)
        if step != 1:  # the first evaluation is made again, at step 1
            ends = self._ends
            self._retract()
            self._ends = ends
            self._step = 1
            self.has_evaluations = True
            self.waiting.append(Evaluation(step=1, metrics=first.metrics, is_first=True))
        return None

    def _set_counts_reports(self, counts_reports: bool) -> None:
        """Decide whether reports are counted, and tell the driver, so that later trials know from their start."""
        self._counts_reports = counts_reports
        self._context.tell(ProfileUpdate({"counts": counts_reports}))

    def _warn_of_steps(self, problem: str) -> None:
        """Give a warning that begins with the first objective's name, and goes on with `problem`."""
        objective = self._objectives[0]
        self._trial.warn(f"{objective} {problem}", f"steps of {objective}")
