"""A running sweep as Ray metrics."""

from collections import Counter

from ray.util.metrics import Gauge

from orchestrator.core.history import STATES
from orchestrator.search.schedulers.base import Entry


class Gauges:
    def __init__(self, sweep: str) -> None:
        self.tags = {"sweep": sweep}
        self.trials = Gauge("sweep_trials", "Trials by state.", ("sweep", "state"))
        self.busy = Gauge("sweep_busy_slots", "Worker groups that are running a trial.", ("sweep",))
        self.best = Gauge("sweep_best_score", "The best score of a trial that has left its slot.", ("sweep",))
        self._best: float | None = None

    def note_score(self, entry: Entry) -> None:
        entry.refresh()
        if entry.scores and entry.record.state not in ("failed", "diverged"):
            sign = entry.objective.sign
            if self._best is None or entry.scores[-1] < sign * self._best:
                self._best = sign * entry.scores[-1]

    def update(self, counts: Counter[str], busy: int) -> None:
        for state in STATES:
            self.trials.set(counts[state], {**self.tags, "state": state})
        self.busy.set(busy, self.tags)
        if self._best is not None:
            self.best.set(self._best, self.tags)
