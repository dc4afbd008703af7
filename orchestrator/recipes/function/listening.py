"""Takes the metrics that a function gives to libraries. They are its reports only if it makes none itself."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.core.messages import WroteOutside
from orchestrator.core.records import Attribution
from orchestrator.recipes.capture import tracked
from orchestrator.recipes.capture.curve import Curve
from orchestrator.recipes.capture.readings import OWN, Reading, Stream, Trust
from orchestrator.recipes.capture.taps import listener
from orchestrator.trial.metrics import metrics_from_result
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial


class LibraryReports:
    """Rank 0 reports these alone, since most code logs only there."""

    def __init__(self, trial: Trial, trust: Trust, scores_itself: bool) -> None:
        self.trial, self.curve = trial, Curve(trial, trust)
        self._lock, self._thread, self._process = threading.RLock(), threading.current_thread(), os.getpid()
        self._reporting = self._raised = self._settling = False
        if trial.context.position.reports and not self.curve.choice.chosen:
            self.curve.yield_to_code()
        if scores_itself and not trust.asked:
            self.curve.choice.expect(Stream(OWN))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if self.trial.rank == 0:
            listener.objectives, listener.sources = (
                self.trial.context.judging.objectives,
                tuple(self.curve.trust.sources),
            )
            listener.send, self.trial.context.reporter.before_report = self._take, self.yield_to_code
        try:
            yield
        finally:
            with self._lock:
                listener.send, self.trial.context.reporter.before_report = None, lambda: None

    def yield_to_code(self) -> None:
        with self._lock:
            if not self._reporting:
                self.curve.yield_to_code()
                self._pass_on()

    def finish(self, result: Any) -> Any:
        """Gives what the function returned, unless a library's curve stands in its place."""
        if self.trial.context.reporter.stopped:
            return result
        objectives, chosen = self.trial.context.judging.objectives, self.curve.choice.chosen
        is_history = isinstance(result, list) and len(objectives) == 1 and chosen
        values = None if is_history else metrics_from_result(result, objectives)
        if values and not values.keys().isdisjoint(objectives) and not (self.curve.trust.asked and chosen):
            for name in values.keys() & objectives:
                self.curve.choice.check_returned(name, values[name])
            self.yield_to_code()
        self.curve.finish()
        self._pass_on(last=True)
        return None if any(stream.source != OWN for stream in chosen.values()) else result

    def _take(self, event: dict[str, Any]) -> None:
        if os.getpid() != self._process:
            return
        try:
            with self._lock:
                if listener.send and not self.trial.context.reporter.stopped:
                    self._handle(event)
                elif event["kind"] == "metrics" and self.trial.context.reporter.stopped and not self._raised:
                    raise TrialStopped
        except TrialStopped:
            if threading.current_thread() is self._thread:  # a library's own thread cannot unwind the function
                self._raised = True
                raise

    def _handle(self, event: dict[str, Any]) -> None:
        if event["kind"] == "metrics":
            self._settling |= bool(event.get("settles"))
            self.curve.take(Reading.of_event(event))
            if not self._settling or len(self.curve.waiting) > 1:
                self._pass_on(keep=self._settling)
        elif event["kind"] == "settled":
            self._settling = False
            self._pass_on(event["saved"], event["last"])
        else:
            tracked.keep(self.trial, event)

    def _pass_on(self, saved: str | None = None, last: bool = False, keep: int = 0) -> None:
        curve, trial = self.curve, self.trial
        if curve.retraction is None and not curve.waiting:
            return
        self._reporting = True
        try:
            with trial.context.alone():
                if curve.retraction is not None:
                    trial.context.retract(curve.retraction)
                    curve.retraction = None
                while len(curve.waiting) > keep:
                    evaluation = curve.waiting.popleft()
                    export = functools.partial(self._export, saved) if saved and not curve.waiting else None
                    trial.context.saver.reader_state = curve.bookmark()
                    trial.report(evaluation.metrics, evaluation.step, export=export, last=last)
        finally:
            self._reporting = False

    def _export(self, path: str, target: Path) -> None:
        trial = self.trial
        trial.context.tell(
            Attribution(
                trial.id,
                {
                    str(trial.context.saver.writing): tracked.copy_weights(
                        trial, path, target, trial.context.position.step
                    )
                },
            )
        )
        if not tracked.is_own(trial, path):
            trial.context.tell(WroteOutside(path))
