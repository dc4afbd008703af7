"""Drives the real coordinator, planner and store with pretend workers, so that logic is tested without Ray."""

import contextlib
import math
from dataclasses import dataclass, field

from orchestrator.engine.coordinator import Coordinator
from orchestrator.engine.observer import Observer
from orchestrator.engine.opening import open_run
from orchestrator.results.view import from_history
from orchestrator.search.planner import Planner
from orchestrator.spec.loading import load
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.trial import Action

FACTS = {"device": "cpu", "description": "cpu", "bf16": False}


def main(params, trial):
    """The spec needs a function. A curve stands in for it."""


class Listener(Observer):
    def __init__(self):
        self.said = []

    def say(self, message):
        self.said.append(message)


@dataclass
class Simulation:
    """`curve(params, step, state)` gives a report's metrics. `state` is a dict that checkpoints carry."""

    folder: object
    curve: object
    steps: int = 9
    saves: bool = True
    evaluated: list = field(default_factory=list)  # (trial id, step)
    saved: dict = field(default_factory=dict)
    most_checkpoints: int = 0
    check: object = None  # called with the coordinator after every event

    def run(self, spec, slots=1, die_after=math.inf):
        """`die_after` ends it without any clean-up, after that many reports."""
        base = {"name": "sim", "recipe": "function", "function": f"{__file__}:main", "objective": {"minimize": "loss"}}
        spec = load({**base, "store": str(self.folder), "tracking": False, **spec})
        store, self.observer = SweepStore(str(self.folder), "sim"), Listener()
        with contextlib.closing(Journal(store)) as journal:
            planner = Planner(spec, journal.history, journal.emit, self.observer.warn)
            self.coordinator = coordinator = Coordinator(spec, journal, planner, self.observer)
            work, running, stop_at = open_run(coordinator), [], len(self.evaluated) + die_after
            while len(self.evaluated) < stop_at:
                while len(running) < slots and not coordinator.halted and (work := work or planner.next()):
                    running.append(self._worker(coordinator.begin(work, len(running), FACTS)))
                    work = None
                if not running:
                    coordinator.tidy()
                    break
                running.append(running.pop(0))
                if next(running[-1], "ended") == "ended":
                    running.pop()
                held = sum(len(trial.checkpoints) for trial in journal.history.trials.values())
                self.most_checkpoints = max(self.most_checkpoints, held)
                if self.check:
                    self.check(coordinator)
            journal.flush()
            return from_history(store, journal.history)

    def _worker(self, attempt):
        brief, params = attempt.brief, attempt.work.spec.config.params
        known = self.coordinator.journal.history.trials
        assert not brief.source or brief.source[1] in known[brief.source[0]].checkpoints
        state, reports, action = dict(self.saved[brief.source]) if brief.source else {"step": 0}, brief.reports, 0

        def tell(**event):
            return self.coordinator.handle(attempt, event)

        for step in range(state["step"] + 1, self.steps + 1):
            state["step"], reports, name = step, reports + 1, f"step-{step}.{brief.start}"
            try:
                metrics = self.curve({**params, "seed": brief.seed}, step, state)
            except Exception as error:
                tell(kind="error", text=repr(error))
                break
            self.evaluated.append((brief.id, step))
            metrics = metrics if isinstance(metrics, dict) else {"loss": metrics}
            offer = {"offer": name if self.saves else None, "saves": self.saves, "asks": True}
            action, wanted = tell(kind="report", step=step, progress=step, metrics=metrics, time=step, **offer)
            if self.saves and (wanted or action == Action.PAUSE):
                self.saved[brief.id, name] = dict(state)
                tell(kind="saved", name=name, step=step, reports=reports, resumable=True)
            yield
            if action:
                break
        tell(kind="end", broken=False, stopped=bool(action), seconds=1.0)

    def state_at(self, trial):
        """What the checkpoint of a row of the results holds."""
        return self.saved[trial["id"], trial["checkpoint"].rpartition("/")[2]]
