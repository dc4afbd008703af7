"""`sweep run`: does what the spec asks for and the store lacks. Ray is imported only if that is anything."""

import contextlib
import gc
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from orchestrator.core.errors import SpecError, StoreError
from orchestrator.engine.coordinator import Coordinator
from orchestrator.engine.embedded import LOOPBACK_ENV, EmbeddedCluster
from orchestrator.engine.observer import Observer
from orchestrator.engine.opening import open_run
from orchestrator.engine.pins import pin_hub_names
from orchestrator.engine.signals import Interrupts
from orchestrator.results.view import Results, from_history
from orchestrator.search.planner import Planner, Work
from orchestrator.spec.settings import inside_job
from orchestrator.spec.sweep import Spec
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.tracker import Tracker

RAY_ENV = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints its tables whatever the verbosity
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # SIGTERM is a pause, not a crash
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "31536000",  # the pool decides how long a group waits for nodes
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more actor for each slot, and a lost node is handled anyway
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # it would print around the filter for secrets
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "31536000",  # the ledger is what a sweep resumes from
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",
    "TUNE_WARN_INSUFFICIENT_RESOURCE_THRESHOLD_S": "31536000",
}


@dataclass
class Outcome:
    results: Results
    failure: str | None = None  # why the sweep gave up
    signal: int | None = None
    busy_share: float | None = None  # of the time for which slots stood ready

    @property
    def status(self) -> int:
        return 128 + self.signal if self.signal else int(bool(self.failure) or self.results.best is None)


def run(spec: Spec, observer: Observer, address: str | None = None, dashboard: bool = False) -> Outcome:
    settings = spec.settings
    deadline = time.monotonic() + (settings.limits.time or math.inf)
    if spec.blockers:
        raise SpecError(spec.blockers)
    for warning in spec.warnings:
        observer.warn(str(warning))
    spec.builder.finder.digests.remember()
    store = SweepStore(settings.store_location, settings.name)
    with contextlib.closing(Journal(store, observer.say)) as journal, Interrupts() as interrupts:
        planner = Planner(spec, journal.history, journal.emit, observer.warn)
        coordinator = Coordinator(spec, journal, planner, observer)
        first = open_run(coordinator)
        tracker = Tracker(settings.tracking, store, observer.warn)
        slot_seconds, refused = 0.0, False
        try:
            if first:
                observer.say(
                    f"Store: {store.address}" + " (outside the job, whose folder is thrown away)" * inside_job()
                )
                if tracker.address:
                    observer.say(f"MLflow: {tracker.address}")
                slot_seconds = _drive(coordinator, first, tracker, interrupts, deadline, address, dashboard)
        except StoreError as error:
            coordinator.failure = f"{error} The ledger is intact: the same command continues."
        except SpecError:
            refused = True  # nothing ran, so there is nothing to wait for
            raise
        finally:
            _close(journal, coordinator, slot_seconds, interrupts)
            tracker.finish(journal.count, hurry=lambda: refused or interrupts.count > 1 or journal.claim.lost)
        results = from_history(store, journal.history)
    share = min(coordinator.trial_seconds / slot_seconds, 1) if slot_seconds else None
    return Outcome(results, coordinator.failure, interrupts.number, share)


def _drive(
    coordinator: Coordinator,
    first: Work,
    tracker: Tracker,
    interrupts: Interrupts,
    deadline: float,
    address: str | None,
    dashboard: bool,
) -> float:
    spec, observer = coordinator.spec, coordinator.observer
    attached = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    address = None if attached else address or os.environ.get("RAY_ADDRESS")
    own = not attached and address in (None, "", "local")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(RAY_ENV | (LOOPBACK_ENV if own else {})))
        if own:
            preload = ["torch", "torch.distributed", *first.spec.config.preload()]
            embedded = stack.enter_context(contextlib.closing(EmbeddedCluster(preload, dashboard)))
        tracker.start()  # now, so that a short sweep does not wait for its imports at the end
        pin_hub_names((planned.first for planned in spec.cells), coordinator.journal, observer, strict=True)
        from orchestrator.engine import cluster, driver

        if own:
            address = embedded.wait()["address"]
            if embedded.wait()["dashboard"]:
                observer.say(f"Ray dashboard: http://{embedded.wait()['dashboard']}")
        if interrupts.count:
            return 0.0
        stack.enter_context(cluster.connected(address))
        interrupts.install()
        gc.freeze()  # every slot waits while the collector walks Ray's modules and the spec's cells
        stack.callback(gc.unfreeze)
        return driver.Driver(coordinator, first, interrupts, deadline, own).run()


def _close(journal: Journal, coordinator: Coordinator, slot_seconds: float, interrupts: Interrupts) -> None:
    try:
        coordinator.tidy()
        if journal.history.runs and "end" not in journal.history.runs[-1]:
            left = journal.history.counts["paused"] + journal.history.counts["pending"]
            stopped = interrupts.count or (left and not coordinator.planner.on_target)
            state = "failed" if coordinator.failure else "stopped" if stopped else "finished"
            times = {"time": time.time(), "slot_seconds": slot_seconds, "trial_seconds": coordinator.trial_seconds}
            journal.emit({"kind": "end", "state": state, **times})
        journal.flush()
    except StoreError as error:
        coordinator.failure = coordinator.failure or str(error)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """For the length of the sweep only, since the caller may be a notebook."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.__setitem__(name, value)
