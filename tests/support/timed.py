"""Drives the real coordinator on a pretend clock, so that budgets and estimates are tested without waiting."""

import contextlib
import heapq
import itertools
import types
from dataclasses import dataclass, field

from orchestrator.api.results_object import Results
from orchestrator.core.messages import Action, AttemptEnded, Reported
from orchestrator.core.records import NO_FILES, Checkpoint, Report
from orchestrator.driver import coordinator, pauses, resume, run
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes.earlier_sweeps import EarlierSweeps
from orchestrator.outcomes.sweep_outcome import from_history
from orchestrator.planning.plan import SweepPlan
from orchestrator.search.budget import forecast, policy, spending
from orchestrator.spec.loading import load
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support import simulation

HOUR = 3600.0


def falling(params, step):
    return params["x"] + 1 / step


@dataclass
class Timed:
    """`seconds(params)` is the time of one step. By default a whole run takes an hour."""

    folder: object
    monkeypatch: object
    curve: object = falling
    steps: int = 20
    seconds: object = None
    saves: bool = True
    save_seconds: float = 0.0
    now: float = 1e9
    evaluated: list = field(default_factory=list)  # (params, step)
    written: int = 0  # checkpoints

    def __post_init__(self):
        clock = types.SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        for module in (coordinator, pauses, resume, run, forecast, policy, spending):
            self.monkeypatch.setattr(module, "time", clock)

    def spec(self, keys):
        base = {"name": "sim", "recipe": "function", "function": f"{simulation.__file__}:main", "tracking": False}
        return load({**base, "objective": {"minimize": "loss"}, "store": str(self.folder), **keys})

    def plan(self, keys):
        return SweepPlan(self.spec(keys))

    def run(self, keys, slots=1, hours=1e6, on_stale=OnStale.RERUN):
        """It is interrupted after `hours` of wall time."""
        spec, queue, order, deadline = self.spec(keys), [], itertools.count(), self.now + hours * HOUR
        store, free = SweepStore(str(self.folder), spec.settings.name), list(range(slots))
        with contextlib.closing(Journal(store)) as journal:
            self.coordinator, attempt = resume.resume(
                spec, journal, on_stale=on_stale, earlier=EarlierSweeps(spec).sweeps
            )
            driver = self.coordinator
            while True:
                while free and not driver.halted and (attempt := attempt or driver.planner.next()):
                    worker = self._worker(attempt, driver.begin(attempt, slot := free.pop(0), simulation.CPU))
                    heapq.heappush(queue, (self.now + next(worker, 0), next(order), slot, worker))
                    attempt = None
                if not queue:
                    break
                self.now, _, slot, worker = heapq.heappop(queue)
                driver.halt() if self.now > deadline else driver.overdue()
                if (wait := next(worker, None)) is None:
                    free.append(slot)
                else:
                    heapq.heappush(queue, (self.now + wait, next(order), slot, worker))
            run.end_run(driver, 0, [], driver.halted)
            self.now += 1
            return Results(from_history(store, journal.history))

    def _worker(self, attempt, job):
        params, began, action = attempt.spec.config.params, self.now, Action.CONTINUE
        for step in range(job.resume.reports + 1, self.steps + 1):
            yield self.seconds(params) if self.seconds else HOUR / self.steps
            self.evaluated.append((params, step))
            metrics, name = self.curve(params, step), f"step-{step}.{job.start_count}"
            metrics = metrics if isinstance(metrics, dict) else {"loss": metrics}
            report = Report(job.id, step, step, metrics, self.now, self.saves, name if self.saves else None)
            action, wanted, *_ = self.coordinator.handle(attempt, Reported(report, waits=True))
            if self.saves and (wanted or action == Action.PAUSE):
                yield self.save_seconds
                self.written += 1
                self.coordinator.handle(attempt, Checkpoint(name, step, step, True, job.id, files=NO_FILES))
            if action:
                break
        self.coordinator.handle(attempt, AttemptEnded(stopped=bool(action), seconds=self.now - began))
