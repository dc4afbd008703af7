"""Turns the metrics that a function gives to libraries, such as MLflow or Lightning, into the trial's reports.

They count as reports only if the function neither reports nor returns the objective itself. If it does so later, the
reports made so far are retracted (taken back). A tap is our wrapper around a library's logging call, and sends an event
for each call. See `capture` for that and for the terms stream and curve.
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
from orchestrator.recipes.capture.readings import FROM_CODE, Reading, Stream, Trust
from orchestrator.recipes.capture.taps import listener
from orchestrator.recipes.capture.taps.events import Event
from orchestrator.trial.metrics import metrics_from_result
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial


class LibraryReports:
    """Turns the taps' events into reports. Rank 0 makes these alone, since most code logs only there."""

    def __init__(self, trial: Trial, trust: Trust, seems_to_score_itself: bool) -> None:
        """Prepare to follow one attempt of a trial, which may be a resumed one.

        `seems_to_score_itself` is a guess that the function will report or return the objective. Unless the user has
        set `metrics.from`, the libraries' values of the objective are then held back until the function has ended.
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
        # A resumed trial with reports, whose checkpoint names no stream for them, must have made them itself.
        earlier_reports_were_own = trial.context.position.reports > 0 and not self.curve.choice.chosen
        if earlier_reports_were_own:
            self.curve.prefer_own_reports()
        if seems_to_score_itself and not trust.is_set_by_user:
            self.curve.choice.expect(Stream(source=FROM_CODE))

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
        """Make the last reports. Return the function's result, or None if a library's curve stands in its place.

        `result` is what the function has returned. An objective in it wins over the libraries' values, unless the user
        has set `metrics.from` and an objective has already been reported.
        """
        if self._context.reporter.stopped:
            return result
        choice = self.curve.choice
        returned_objectives = self._objectives_in(result)
        user_chose_a_library = self.curve.trust.is_set_by_user and bool(choice.chosen)
        if returned_objectives and not user_chose_a_library:
            for name, number in returned_objectives.items():
                choice.check_returned(name, number)
            self._prefer_own_reports()
        self.curve.finish()
        self._report_waiting(last=True)
        is_scored_by_library = any(stream.source != FROM_CODE for stream in choice.chosen.values())
        return None if is_scored_by_library else result

    def _objectives_in(self, result: object) -> dict[str, float]:
        """Return the objectives among what the function has returned.

        If there is one objective and it already has a curve, a returned list is taken for a history of values, and
        gives no objective.
        """
        objectives = self._context.judging.objectives
        is_history = isinstance(result, list) and len(objectives) == 1 and bool(self.curve.choice.chosen)
        if is_history:
            return {}
        metrics = metrics_from_result(result, objectives) or {}
        return {name: metrics[name] for name in objectives if name in metrics}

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
            elif len(self.curve.waiting) > 1:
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
        curve = self.curve
        if curve.retraction is None and not curve.waiting:
            return
        self._is_reporting = True
        try:
            with self._context.alone():
                if curve.retraction is not None:
                    self._context.retract(restarted=curve.retraction)
                    curve.retraction = None
                while len(curve.waiting) > hold_back:
                    evaluation = curve.waiting.popleft()
                    export = None
                    if weights_path and not curve.waiting:
                        export = functools.partial(self._export, weights_path)
                    self._context.saver.reader_state = curve.reader_state()
                    self._trial.report(evaluation.metrics, evaluation.step, export=export, last=last)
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
