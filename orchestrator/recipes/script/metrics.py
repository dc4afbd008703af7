"""Sorts a script's metrics into reports, which hold the objective, and logs."""

import json
from collections import Counter, deque
from typing import Any

from orchestrator.recipes.script import parsing
from orchestrator.trial import Trial

SECONDS = "seconds"
SUMMARIES = ("min", "max", "best", "last")  # W&B names a metric's summary `loss.min`
Metrics = dict[str, float]


def _step(metrics: Metrics) -> int | None:
    step = metrics.get("step", metrics.get("global_step"))
    return int(step) if step is not None and 0 <= step < 2**53 and step == int(step) else None


class MetricReader:
    """Logs go to the trial at once. Reports wait in `waiting`, since all ranks make them together."""

    def __init__(self, trial: Trial, count_reports: bool, waiting: list[Any]) -> None:
        self.trial, self.objectives, self.count_reports = trial, trial.assignment.objectives, count_reports
        self.waiting: deque[tuple[int, Metrics]] = deque((step, metrics) for step, metrics in waiting)
        self.step = self.waiting[-1][0] if self.waiting else trial.assignment.step
        self.reported = bool(self.waiting or trial.assignment.reports)
        self.seen: Counter[str] = Counter()
        self._catching_up = self.reported
        self._partial: Metrics = {}
        # After wandb.init, what is printed would only repeat what is logged. It is kept in case nothing is.
        self._held: list[Metrics] | None = None

    def printed(self, line: str, from_errors: bool) -> None:
        if from_errors and line.startswith(("  ", "\t")):  # tracebacks and warnings quote source code
            return
        if not (metrics := parsing.metrics(line, self.objectives)):
            return
        if self._held is None:
            self._take(metrics, _step(metrics))
        elif not metrics.keys().isdisjoint(self.objectives) and not self.reported:
            self._held.append(metrics)

    def logged(self, line: str) -> None:
        """A line from the stand-in for wandb."""
        event = json.loads(line)
        self._held = self._held or []
        metrics = event["metrics"]
        for objective in self.objectives:
            name, _, summary = objective.rpartition(".")
            if summary in SUMMARIES and name in metrics:
                metrics.setdefault(objective, metrics[name])
        if metrics:
            self._take(metrics, _step(event))

    def finish(self, seconds: float) -> None:
        """The script has ended well."""
        for metrics in (self._held or []) if not self.reported else []:
            self._take(metrics, _step(metrics))
        if SECONDS in self.objectives and not self.seen[SECONDS]:
            self._take({SECONDS: seconds}, None)

    def _take(self, metrics: Metrics, step: int | None) -> None:
        self.seen.update(metrics.keys())
        metrics = {name: value for name, value in metrics.items() if name != "step" or name in self.objectives}
        if not metrics.keys().isdisjoint(self.objectives):
            self._partial |= metrics  # several objectives may come on a line each
            if all(name in self._partial for name in self.objectives):
                metrics, self._partial = self._partial, {}
                self._report(metrics, None if self.count_reports else step)
                return
        if metrics:
            self.trial.log(metrics, max(self.seen[name] for name in metrics) if step is None else step)

    def _report(self, metrics: Metrics, step: int | None) -> None:
        if self._catching_up and step is not None and step <= self.step:
            return  # a resumed script repeats what came after its last save
        self._catching_up, self.reported = False, True
        self.step = self.step + 1 if step is None or step < self.step else step
        self.waiting.append((self.step, metrics))
