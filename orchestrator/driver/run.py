"""`sweep run`: does what the spec asks for and the store lacks. It asks for a cluster only if that is anything."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.chains.chain import Stage
from orchestrator.chains.upstream import is_complete
from orchestrator.core.errors import SpecError, StoreDamaged, StoreError
from orchestrator.core.records import RunEnd
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.handover import Handover
from orchestrator.driver.logs import DebugLog
from orchestrator.driver.loop import Driver
from orchestrator.driver.pool import Cluster
from orchestrator.driver.progress import Progress
from orchestrator.driver.resume import resume
from orchestrator.driver.signals import mute_closed_streams, noting_signals
from orchestrator.driver.updates import Updates
from orchestrator.outcomes.earlier_sweeps import EarlierSweeps
from orchestrator.outcomes.sweep_outcome import SweepOutcome, from_history
from orchestrator.search.samplers.base import MakeSampler
from orchestrator.spec.settings import inside_job
from orchestrator.spec.sweep import Spec
from orchestrator.store.backends.files import OUTAGE
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.tracker import BACKLOG, Trackers

log = logging.getLogger(__name__)
Connect = Callable[[Driver], contextlib.AbstractContextManager[Cluster]]


@dataclass
class Outcome:
    results: SweepOutcome
    failure: str | None = None  # why the sweep gave up
    signal: int | None = None
    busy_share: float | None = None  # of the time for which slots stood ready
    left: bool = False  # whether it was stopped with trials still to run

    @property
    def event(self) -> str:
        """As `notify` is told."""
        if self.failure or not (self.results.best or self.signal or self.left):
            return "failed"
        return "stopped" if self.signal or self.left else "finished"

    @property
    def status(self) -> int:
        return 128 + self.signal if self.signal else int(bool(self.failure) or self.results.best is None)


def run(
    stage: Stage,
    connect: Connect,
    sampler_maker: Callable[[Spec], MakeSampler],
    debug: DebugLog,
    progress: Progress,
    refresh: bool,
    handover: Handover,
) -> Outcome:
    spec, signals, began = stage.spec, list[int](), time.monotonic()
    settings, make_sampler = spec.settings, sampler_maker(spec)
    if spec.provisional:
        raise SpecError(f"{settings.name} cannot start, since a sweep that it needs has changed. Run it again.")
    if spec.blockers:
        raise SpecError(spec.blockers)
    earlier = EarlierSweeps(spec)
    spec.warnings += earlier.warnings
    for warning in spec.warnings:
        log.warning(warning)
    spec.builder.finder.digests.remember()
    store = SweepStore(settings.store_location, settings.name)

    def tick(slots: int) -> None:
        if 2 in mute_closed_streams() and progress.visible and not signals:
            signals.append(signal.SIGPIPE)
        progress.tick(slots)

    with contextlib.closing(Journal(store)) as journal, debug.saved_in(journal), noting_signals(signals):
        coordinator, first = resume(spec, journal, make_sampler, refresh, earlier.sweeps)
        trackers, slot_seconds, refused = Trackers(settings.tracking, store), 0.0, False
        driver = None
        try:
            if first:
                outside = " (outside the job, whose folder is thrown away)" * inside_job()
                log.info(f"Store: {store.address}{outside}")
                if earlier.sweeps:
                    log.info(earlier.text())
                for tracker in trackers.all:
                    log.info(f"{tracker.target.title}: {tracker.target.shown}")
                journal.listeners.append(progress.watch(coordinator.planner))
                (updates := Updates(stage, journal, sampler_maker)).listeners.append(progress.watch)
                driver = Driver(coordinator, first, signals.__len__, began, handover, updates)
                trackers.start()  # now, so that a short sweep does not wait for its imports at the end
                with connect(driver) as cluster:
                    slot_seconds = driver.run(cluster, tick)
        except StoreError as error:
            advice = " The ledger is intact: the same command continues." * (not isinstance(error, StoreDamaged))
            coordinator.failure = f"{error}{advice}"
        except SpecError:
            refused = True  # nothing ran, so there is nothing to wait for
            raise
        finally:
            halted = driver and driver.was_halted and not coordinator.planner.on_target
            left = bool(halted and not is_complete(stage.spec, journal.history.members))
            _close(coordinator, slot_seconds, signals, left)
            gone = refused or journal.claim.lost or journal.outage > OUTAGE
            trackers.finish(journal.count, lambda: gone or len(signals) > 1, backlog=lambda: 0 if signals else BACKLOG)
        results = from_history(store, journal.history)
        results.planned = {name: trial.spec for name, trial in coordinator.planner.trials.items()}
        results.spec_warnings = [str(problem) for problem in stage.spec.warnings]
    share = min(coordinator.trial_seconds / slot_seconds, 1) if slot_seconds else None
    return Outcome(results, coordinator.failure, signals[0] if signals else None, share, left)


def _close(coordinator: Coordinator, slot_seconds: float, signals: list[int], cut_short: bool) -> None:
    journal, history = coordinator.journal, coordinator.journal.history
    coordinator.drop_checkpoints()
    if history.runs and not history.runs[-1].end:
        left, limit = any(x.state in ("paused", "pending") for x in history.members), coordinator.planner.ended_by
        stopped = signals or cut_short or (left and not (coordinator.planner.on_target or limit))
        times = time.time(), slot_seconds, coordinator.trial_seconds, limit
        journal.emit(RunEnd("failed" if coordinator.failure else "stopped" if stopped else "finished", *times))
    try:
        journal.finish(give_up=lambda: len(signals) > 1)
    except StoreError as error:
        coordinator.failure = coordinator.failure or str(error)
    log.debug("The run ends. Failure: %s. Signals: %s.", coordinator.failure, signals)
