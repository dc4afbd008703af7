"""Shows a running sweep on standard error: a live table on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import Counter
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from orchestrator.core import ranking
from orchestrator.core.history import ENDED, SCHEDULER, STATES, TrialRecord
from orchestrator.core.values import show
from orchestrator.engine.observer import Observer
from orchestrator.results.text import cause, duration, table, values
from orchestrator.search.planner import Planner

LEADERS = 5
QUIET_FOR = 30.0  # seconds without a line before the log says how things stand


class Progress(Observer):
    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.live: Live | None = None
        self.planner: Planner | None = None
        self.leaders: dict[str, ranking.Standing] = {}
        self._causes: set[str] = set()
        self._said = self._drawn = time.monotonic()
        self._began: tuple[float, float] | None = None

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()

    def watch(self, planner: Planner) -> None:
        self.planner = planner
        for entry in planner.entries.values():
            self.reported(entry.record)

    def say(self, message: str) -> None:
        self._said = time.monotonic()
        if self.live:
            self.console.print(message, soft_wrap=True)
        else:
            print(
                message if sys.stderr.isatty() else f"{time.strftime('%H:%M:%S')} {message}",
                file=sys.stderr,
                flush=True,
            )

    def reported(self, trial: TrialRecord) -> None:
        assert self.planner
        if len(trial.reports) < 200 or trial.state != "running" or len(trial.reports) % 50 == 0:
            self.leaders[trial.id] = ranking.standing(trial, self.planner.objectives)
            best = sorted((x for x in self.leaders.values() if x.losses), key=lambda x: x.key)[:LEADERS]
            self.leaders = {item.trial.id: item for item in best}

    def ended(self, trial: TrialRecord) -> None:
        assert self.planner
        self.reported(trial)
        if trial.reason == SCHEDULER or (self.live and not trial.error):
            return
        line = f"{trial.id} {trial.state}"
        if report := ranking.standing(trial, self.planner.objectives).report:
            line += "".join(f" {x.metric}={show(report.metrics[x.metric])}" for x in self.planner.objectives)
        line += f" in {duration(trial.seconds)}  {values(trial.params)}"
        if trial.error and cause(trial.error) not in self._causes:
            line += "\n    " + trial.error.replace("\n", "\n    ")
            self._causes.add(cause(trial.error))
        elif trial.error:
            line += "  (for a cause shown above)"
        self.say(line.rstrip())

    def tick(self, slots: int) -> None:
        now = time.monotonic()
        if (
            self.console.is_terminal
            and not self.console.is_jupyter
            and now - self._drawn > 0.5 + len(self._records()) / 5000
        ):
            self._drawn = now
            if not self.live:
                self.live = Live(console=self.console, auto_refresh=False, transient=True, redirect_stdout=False)
                self.live.start()
            self.live.update(Group(Text(self._status(slots), style="bold"), *self._leaders()), refresh=True)
        elif not self.live and now - self._said > QUIET_FOR:
            self.say(self._status(slots))

    def _records(self) -> Any:
        assert self.planner
        return self.planner.entries.values()

    def _status(self, slots: int) -> str:
        assert self.planner
        counts = Counter(entry.record.state for entry in self._records())
        total = max(self.planner.spec.total, counts.total())
        counts["pending"] += total - counts.total()
        text = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state])
        if not slots:
            return f"{text}. Starting workers."
        done = float(sum(counts[state] for state in (*ENDED, "failed")))
        if not self.planner.spec.builder.recipe.own_code:
            done += sum(x.record.progress for x in self._records() if x.record.state in ("running", "paused"))
        began, before = self._began = self._began or (time.monotonic(), done)
        left = (
            f", about {duration((time.monotonic() - began) * (total - done) / (done - before))} left"
            if done > before
            else ""
        )
        return f"{text}. {counts['running']} of {slots} slots busy{left}."

    def _leaders(self) -> list[Any]:
        assert self.planner
        metrics = [objective.metric for objective in self.planner.objectives]
        rows = [
            [x.trial.id, x.trial.state, *(show(x.report.metrics[name]) for name in metrics), values(x.trial.params)]
            for x in self.leaders.values()
            if x.report
        ]
        lines = table(["leader", "state", *metrics, "params"], rows).splitlines() if rows else []
        return [Text(line, no_wrap=True, overflow="ellipsis") for line in lines]
