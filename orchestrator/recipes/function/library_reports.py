"""Turns the metrics that a function gives to libraries, such as MLflow or Lightning, into the trial's reports.

They count as reports unless the function reports the objective itself, or returns another score. If it does so later,
the reports made so far are retracted (taken back). A tap is our wrapper around a library's logging call, and sends an
event for each call. See `capture` for that and for the terms series and curve.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.messages import WroteOutside
from orchestrator.core.records import Attribution
from orchestrator.recipes.capture import saved_outputs
from orchestrator.recipes.capture.curve import CurveBuilder
from orchestrator.recipes.capture.readings import Reading
from orchestrator.recipes.capture.summary import Value
from orchestrator.recipes.capture.taps import listener
from orchestrator.recipes.capture.taps.events import Event
from orchestrator.recipes.capture.trust import Trust
from orchestrator.trial.metrics import metrics_from_result
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial

RETURNED = "returned"  # the name under which a returned score is listed among the series


class LibraryReports:
    """Turns the taps' events into reports. Rank 0 makes these alone, since most code logs only there."""

    def __init__(self, trial: Trial, trust: Trust, seems_to_report: bool, seems_to_return: bool) -> None:
        """Prepare to follow one attempt of a trial, which may be a resumed one.

        The last two arguments are guesses, which count unless the user has set `metrics.from`.

        Args:
            seems_to_report: The function will report the objective, so the libraries' values wait for its end.
            seems_to_return: It will return its score, so no scheduler stops the first trials for the libraries' values.
        """
        self.curve = CurveBuilder(trial, trust, was_checkpoint_read=self._was_checkpoint_read)
        self._trial = trial
        self._context = trial.context
        self._lock = threading.RLock()  # libraries may log from threads of their own
        self._function_thread = threading.current_thread()
        self._process_id = os.getpid()
        self._is_reporting = False  # a report that is under way is ours, and not the function's
        self._has_raised_stop = False  # TrialStopped has been raised in the function's own thread
        self._awaits_save = False  # a training loop has evaluated, and will say when it has saved
        # A resumed trial with reports, whose checkpoint says nothing of a library's curve, must have made them itself.
        if trial.context.position.reports > 0 and "course" not in trial.context.resume.reader_state:
            self.curve.prefer_own_reports()
        for selection in self.curve.selections.values():
            selection.awaited_source = "the function" if seems_to_report and not trust.is_set_by_user else None
            selection.may_be_overruled = seems_to_return and not trust.is_set_by_user

    def _was_checkpoint_read(self) -> bool | None:
        """Return True if the function has asked for its checkpoint, and otherwise None: it may have its own files."""
        return True if self._context.saver.was_resume_folder_read else None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Receive the taps' events on rank 0 while the block runs."""
        reporter = self._context.reporter
        if self._trial.rank == 0:
            listener.objectives = self._context.judging.objectives
            listener.sources = tuple(self.curve.trust.sources)
            listener.send = self._on_event
            reporter.before_report = self._prefer_own_reports
        try:
            yield
        finally:
            with self._lock:
                listener.send = None
                reporter.before_report = lambda: None

    def finish(self, result: object) -> object:
        """Make the last reports. Return the function's result, or None if a curve stands in its place.

        `result` is what the function has returned. An objective in it is the score, unless it only closes a curve, or
        the user has set `metrics.from` and a library has given the objective.
        """
        if self._context.reporter.stopped:
            return result
        curve = self.curve
        has_library_values = len(curve.missing_objectives()) < len(curve.selections)
        is_exit_status = type(result) is int and result == 0
        if is_exit_status and (has_library_values or self._context.position.reports):
            result = None
        if not has_library_values or curve.has_own_reports:
            return result
        returned = self._metrics_in(result)
        if not returned.keys().isdisjoint(curve.selections) and not curve.trust.is_set_by_user:
            if not self._only_closes_the_curve(returned):
                self._warn_of_other_value(returned)
                curve.overrule(RETURNED)
                self._report_waiting()
                return result
        curve.finish()
        self._report_waiting(last=True)
        return None

    def _metrics_in(self, result: object) -> dict[str, float]:
        """Return what the function has returned as metrics. With one objective, a list is a history of its values."""
        objectives = self._context.judging.objectives
        if isinstance(result, list) and len(objectives) == 1:
            return {}
        return metrics_from_result(result, objectives) or {}

    def _only_closes_the_curve(self, returned: dict[str, float]) -> bool:
        """Tell whether the function has returned only the last or the best value of each objective's curve."""
        for name, number in returned.items():
            selection = self.curve.selections.get(name)
            if not selection or not selection.is_closed_by(Value(number)):
                return False
        return True

    def _warn_of_other_value(self, returned: dict[str, float]) -> None:
        """Warn if a returned score is neither on a curve that the function gave to a library, nor its mean."""
        for name, selection in self.curve.selections.items():
            if name in returned and selection.table.series and not selection.accounts_for(Value(returned[name])):
                series = selection.table.series[0]
                source = series.label.source
                text = f"{name} is what the function returns, {returned[name]:g}. In {source} it ends at "
                text += f"{series.summary.last.number:g}. To read that one, set `metrics.from: {source}`."
                self._trial.warn(text, f"source of {name}")

    def _prefer_own_reports(self) -> None:
        """Take back the libraries' reports, since the function gives the objective itself.

        This is also called before every `trial.report`, so it does nothing during a report that this class makes.
        """
        with self._lock:
            if not self._is_reporting:
                self.curve.prefer_own_reports()
                self._report_waiting()

    def _on_event(self, event: Event) -> None:
        """Handle a tap's event, which may come from any thread, and unwind the function if the trial is stopped."""
        if os.getpid() != self._process_id:  # a forked child has inherited the listener
            return
        try:
            with self._lock:
                if self._context.reporter.stopped:
                    if event["kind"] == "metrics" and not self._has_raised_stop:
                        raise TrialStopped
                elif listener.send:
                    self._handle(event)
        except TrialStopped:
            if threading.current_thread() is self._function_thread:  # a library's thread cannot unwind the function
                self._has_raised_stop = True
                raise

    def _handle(self, event: Event) -> None:
        """Act on one event: add metrics to the curve, make the reports that are due, or keep params and artifacts.

        A tapped training loop marks an evaluation with `settles`, and sends a "settled" event once it has saved the
        weights. The latest evaluation is not reported until then, so that the report can export those weights.
        """
        if event["kind"] == "metrics":
            if event.get("settles"):
                self._awaits_save = True
            self.curve.add(Reading.from_event(event))
            if not self._awaits_save:
                self._report_waiting()
            elif len(self.curve.evaluations.waiting) > 1:
                self._report_waiting(hold_back=1)
        elif event["kind"] == "settled":
            self._awaits_save = False
            self._report_waiting(weights_path=event["saved"], last=event["last"])
        else:
            saved_outputs.keep_params_or_artifacts(self._trial, event)

    def _report_waiting(self, *, weights_path: str | None = None, last: bool = False, hold_back: int = 0) -> None:
        """Take back the earlier reports if the curve asks for that, and then report the evaluations that wait.

        Args:
            weights_path: What the training loop has saved for the latest evaluation.
            last: The training has ended.
            hold_back: How many of the latest evaluations go on waiting, since their weights are not yet saved.
        """
        evaluations = self.curve.evaluations
        if evaluations.retraction is None and not evaluations.waiting:
            return
        self._is_reporting = True
        try:
            with self._context.alone():
                if evaluations.retraction is not None:
                    self._context.retract(restarted=evaluations.retraction)
                    evaluations.retraction = None
                while len(evaluations.waiting) > hold_back:
                    evaluation = evaluations.waiting.popleft()
                    export = None
                    if weights_path and not evaluations.waiting:
                        export = functools.partial(self._export, weights_path)
                    self._context.saver.reader_state = self.curve.reader_state()
                    # A scheduler stops no trial at its last report, so a doubtful one is marked as that too.
                    is_last = last or evaluation.is_doubtful
                    self._trial.report(evaluation.metrics, evaluation.step, export=export, last=is_last)
        finally:
            self._is_reporting = False

    def _export(self, path: str, target: Path) -> None:
        """Copy a training loop's weights into `target`, and tell the driver which step they are of."""
        context = self._context
        checkpoint_name = str(context.saver.writing)
        step = saved_outputs.copy_weights(self._trial, path, target, context.position.step)
        context.tell(Attribution(id=context.id, steps={checkpoint_name: step}))
        if not saved_outputs.is_in_trial_folder(self._trial, path):
            context.tell(WroteOutside(path))
