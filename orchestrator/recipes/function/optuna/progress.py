"""Passes an objective's intermediate values on as reports, and keeps the scheduler's verdict until it is asked for."""

import math
import os
from typing import NoReturn

from orchestrator.core.messages import Action, Pruned
from orchestrator.core.records import ScoredAtLast
from orchestrator.trial.reporter import TrialStopped
from orchestrator.trial.trial import Trial


class Progress:
    """The reports of one trial. Rank 0 makes them alone, since Optuna's integrations report only there.

    Attributes:
        was_told_to_stop: Whether `should_prune` has given the objective a stop that the driver has asked for.
    """

    def __init__(self, trial: Trial) -> None:
        self.was_told_to_stop = False
        self._trial = trial
        self._context = trial.context
        self._process_id = os.getpid()
        self._last_step = -1
        self._is_stop_pending = False
        self._has_asked = False
        self._is_last_value_nan = False

    def report(self, value: float, step: int) -> None:
        """Report a value. One that is not finite is only logged, since the objective may still return a number."""
        if self._trial.rank > 0 or os.getpid() != self._process_id or step <= self._last_step:
            return
        if self._is_stop_pending:
            if not self._has_asked:  # so it may never ask
                self.stop()
            return
        context = self._context
        if self._last_step < 0:
            context.tell(ScoredAtLast(id=context.id))
        self._last_step = step
        self._is_last_value_nan = math.isnan(value)
        objectives = context.judging.objectives  # there are none if evaluations give them all
        metrics = {objectives[0] if objectives else "value": value}
        if not math.isfinite(value):
            self._trial.log(metrics, step)
            return
        try:
            with context.alone():
                self._trial.report(metrics, step, progress=step + 1)  # so that the step 0 is judged too
        except TrialStopped:
            # The trial lives on until the objective has asked and cleaned up, or has returned without asking.
            self._is_stop_pending = True
            context.reporter.stopped = False
            context.stopped_alone = False

    def should_prune(self) -> bool:
        """Tell whether the trial is to stop. Under a scheduler a NaN says so too, as it does to Optuna's pruners."""
        self._has_asked = True
        self.was_told_to_stop = self._is_stop_pending
        return self._is_stop_pending or (self._is_last_value_nan and self._context.judging.every_report)

    def prune(self, reason: str) -> NoReturn:
        """End the trial, whose objective has raised TrialPruned."""
        if self._is_stop_pending:
            self.stop()
        self._context.tell(Pruned(reason))
        self._context.reporter.obey(Action.STOP)
        raise TrialStopped

    def stop(self) -> NoReturn:
        """End the trial in the way that the driver has asked for."""
        with self._context.alone():
            self._context.reporter.obey(Action.STOP)
        raise TrialStopped
