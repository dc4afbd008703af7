"""Drives the real coordinator, planner and store with pretend workers, so that logic is tested without Ray."""

import contextlib
import math
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.api.results_object import Results
from orchestrator.cluster.plugins import sampler_maker
from orchestrator.core.messages import Action, AttemptEnded, Failed, GroupReady, Reported
from orchestrator.core.records import NO_FILES, Checkpoint, Log, Report
from orchestrator.driver.resume import resume
from orchestrator.driver.run import end_run
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes.sweep_outcome import from_history
from orchestrator.spec.loading import load
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore

CPU = GroupReady(0, "cpu", "cpu", False)


class Killed(BaseException):
    pass


def main(params, trial):
    """The spec needs a function. A curve stands in for it."""
    return trial.fold


@dataclass
class Simulation:
    """`curve(params, step, state)` gives a report's metrics. `state` is a dict that checkpoints carry."""

    folder: object
    curve: object
    steps: int = 9
    saves: bool = True
    evaluated: list = field(default_factory=list)  # (trial id, step)
    saved: dict = field(default_factory=dict)
    save_every: int = 0  # steps between checkpoints that nothing asked for
    check: object = None  # called with the coordinator after every event
    logs: bool = False  # whether each step is logged too, and each checkpoint has a file
    store: object = None  # in place of the folder's
    resumable: bool = True  # if not, its checkpoints hold only weights

    def run(self, spec, slots=1, die_after=math.inf, kill_after=math.inf, on_stale=OnStale.RERUN):
        """`die_after` ends it without any clean-up, after that many reports.

        `kill_after` does so after that many records, wherever in the driver's work that falls, and gives None.
        """
        base = {"name": "sim", "recipe": "function", "function": f"{__file__}:main", "objective": {"minimize": "loss"}}
        spec = load({**base, "store": str(self.folder), "tracking": False, **spec})
        store = self.store or SweepStore(str(self.folder), "sim")
        with contextlib.closing(Journal(store)) as journal, contextlib.suppress(Killed):
            last = journal.count + kill_after

            def kill(record):
                if journal.count >= last:
                    journal.flush()
                    raise Killed

            journal.listeners.append(kill)
            coordinator, attempt = resume(spec, journal, sampler_maker(spec), on_stale)
            self.coordinator, planner = coordinator, coordinator.planner
            running, stop_at = [], len(self.evaluated) + die_after
            while len(self.evaluated) < stop_at:
                while len(running) < slots and not coordinator.halted and (attempt := attempt or planner.next()):
                    running.append(self._worker(attempt, coordinator.begin(attempt, len(running), CPU)))
                    attempt = None
                if not running:
                    end_run(coordinator, slot_seconds=0.0, signals=[], cut_short=False)
                    break
                running.append(running.pop(0))
                if next(running[-1], "ended") == "ended":
                    running.pop()
                if self.check:
                    self.check(coordinator)
            journal.flush()
            return Results(from_history(store, journal.history))

    def _worker(self, attempt, job):
        params = attempt.spec.config.params
        known = self.coordinator.journal.history.trials
        assert not job.resume.source or job.resume.source[1] in known[job.resume.source[0]].checkpoints
        state, reports, action = (
            dict(self.saved[job.resume.source]) if job.resume.source else {"step": 0},
            job.resume.reports,
            0,
        )

        replicate = {"seed": job.task.seed} | ({"fold": job.task.fold} if job.task.folds else {})

        def tell(message):
            return self.coordinator.handle(attempt, message)

        for step in range(state["step"] + 1, self.steps + 1):
            state["step"], reports, name = step, reports + 1, f"step-{step}.{job.start_count}.1"
            try:
                metrics = self.curve({**params, **replicate}, step, state)
            except Exception as error:
                tell(Failed(repr(error)))
                break
            self.evaluated.append((job.id, step))
            metrics = metrics if isinstance(metrics, dict) else {"loss": metrics}
            if self.logs:
                tell(Log(step, {"lr": 1 / step, "skill": state.get("skill", 0)}, step, job.id))
            report = Report(job.id, step, step, metrics, step, self.saves, name if self.saves else None)
            action, wanted, *_ = tell(Reported(report, waits=True))
            due = self.save_every and step % self.save_every == 0 and not action
            if self.saves and (wanted or due or action == Action.PAUSE):
                self.saved[job.id, name] = dict(state)
                if self.logs:
                    store = self.coordinator.journal.store
                    store.files.upload({f"{store.checkpoint(job.id, name)}/state": Path(__file__)})
                tell(Checkpoint(name, step, reports, self.resumable, job.id, files=int(self.logs) or NO_FILES))
            yield
            if action:
                break
        tell(AttemptEnded(stopped=bool(action), seconds=1.0))

    def state_at(self, trial):
        """What the checkpoint of a row of the results holds."""
        return self.saved[trial["id"], trial["checkpoint"].rpartition("/")[2]]
