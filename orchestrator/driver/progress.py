"""Shows a running sweep on standard error: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from orchestrator.core.error_text import error_signature
from orchestrator.core.formatting import format_duration, format_params, format_table
from orchestrator.core.records import Record, Report, StateChange
from orchestrator.core.scoring.standing import ScoredTrial, score_trial
from orchestrator.core.trial_record import ENDED, STATES, TrialRecord
from orchestrator.core.values import format_value
from orchestrator.search.planner import Planner

log = logging.getLogger(__name__)
LEADERS = 5
QUIET_FOR = 30.0  # seconds without a line before the log says how things stand


def _values(trial: TrialRecord) -> str:
    if not trial.changes:
        return format_params(trial.params)
    return f"{format_params(trial.changes[-1]['params'])} (changed at step {trial.changes[-1]['step']})"


class Progress(logging.Handler):
    """The loop only builds the view. It is drawn, and the log is printed, by other threads."""

    planner: Planner

    def __init__(self, visible: bool = True) -> None:
        super().__init__()
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.visible, self.leaders = visible, list[ScoredTrial]()
        self._live: Live | None = None
        self._view, self._causes = Group(), set[str]()
        self._said = self._drawn = time.monotonic()
        self._began: tuple[float, float] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._said, message = time.monotonic(), "Warning: " * (record.levelno > logging.INFO) + record.getMessage()
        with contextlib.suppress(OSError):  # the loop notices a stream that has closed
            if self._live:
                self.console.print(message, soft_wrap=True)
            elif self.visible:
                print(time.strftime("%H:%M:%S ") * (not sys.stderr.isatty()) + message, file=sys.stderr, flush=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._live:
                self._live.stop()
        super().close()

    def watch(self, planner: Planner) -> Callable[[Record], None]:
        """Gives the listener for the records to come."""
        self.planner, self.leaders, self._began = planner, [], None
        for trial in planner.trials.values():
            self._rank(trial.record)
        return self._follow

    def _follow(self, record: Record) -> None:
        if isinstance(record, Report | StateChange):
            trial = self.planner.history.trials[record.id]
            self._rank(trial)
            if (
                isinstance(record, StateChange)
                and trial.reason not in ("scheduler", "drain")
                and (trial.error or not self._live)
            ):
                log.info(self._ended(trial))

    def _rank(self, trial: TrialRecord) -> None:
        if len(trial.reports) < 200 or trial.state != "running" or len(trial.reports) % 50 == 0:
            found = [
                *(x for x in self.leaders if x.trial is not trial),
                score_trial(trial, self.planner.objectives),
            ]
            self.leaders = sorted((x for x in found if x.tier == 0), key=lambda x: x.sort_key)[:LEADERS]

    def _ended(self, trial: TrialRecord) -> str:
        line = f"{trial.id} {trial.state}"
        scores = score_trial(trial, self.planner.objectives).scores(self.planner.objectives)
        line += "".join(f" {metric}={format_value(score)}" for metric, score in scores.items())
        line += f" in {format_duration(trial.seconds)}  {_values(trial)}"
        if trial.error and error_signature(trial.error) not in self._causes:
            line += "\n    " + trial.error.replace("\n", "\n    ")
            self._causes.add(error_signature(trial.error))
        elif trial.error:
            line += "  (for a cause shown above)"
        return line.rstrip()

    def tick(self, slots: int) -> None:
        now = time.monotonic()
        if not (self.visible and self.console.is_terminal) or self.console.is_jupyter:
            if now - self._said > QUIET_FOR:
                self._said = now
                log.info(self._status(slots))
        elif now - self._drawn > 0.5 + len(self.planner.trials) / 5000:
            self._drawn, self._view = now, Group(Text(self._status(slots), style="bold"), *self._leaders())
            if not self._live:
                options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "refresh_per_second": 2}
                self._live = Live(console=self.console, get_renderable=lambda: self._view, **options)
                self._live.start()

    def _status(self, slots: int) -> str:
        records = [trial.record for trial in self.planner.trials.values()]
        counts = Counter(record.state for record in records)
        total = max(self.planner.spec.total, counts.total())
        counts["pending"] += total - counts.total()
        text = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state])
        if not slots:
            return f"{text}. Starting workers."
        done = float(counts["failed"] + sum(counts[state] for state in ENDED))
        if self.planner.spec.recipe.knows_run_length:
            done += sum(x.progress for x in records if x.state in ("running", "paused"))
        began, before = self._began = self._began or (time.monotonic(), done)
        seconds = (time.monotonic() - began) * (total - done) / (done - before) if done > before else None
        left = "" if seconds is None else f", about {format_duration(seconds)} left"
        return f"{text}. {counts['running']} of {slots} slots busy{left}."

    def _leaders(self) -> list[Any]:
        metrics = [objective.metric for objective in self.planner.objectives]
        rows = [
            [
                x.trial.id,
                x.trial.state,
                *map(format_value, x.scores(self.planner.objectives).values()),
                _values(x.trial),
            ]
            for x in self.leaders
        ]
        lines = format_table(["leader", "state", *metrics, "params"], rows).splitlines() if rows else []
        return [Text(line, no_wrap=True, overflow="ellipsis") for line in lines]
