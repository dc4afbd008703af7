"""Runs the trials of one sweep that its store lacks. A cluster is asked for only if there are any."""

import contextlib
import functools
import logging
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.chains.progress import is_complete
from orchestrator.chains.stage import Stage
from orchestrator.core.errors import SpecError, StartInterrupted, StoreDamaged, StoreError
from orchestrator.core.records import RunEnd
from orchestrator.driver.code_keeping import CodeKeeper
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.handover import Handover
from orchestrator.driver.logs import DebugLog
from orchestrator.driver.loop import Driver
from orchestrator.driver.notifying import EndEvent
from orchestrator.driver.pool import Cluster
from orchestrator.driver.progress import Progress
from orchestrator.driver.resume import resume
from orchestrator.driver.signals import STDERR, mute_closed_streams, recording_signals
from orchestrator.driver.stale_trials import OnStale
from orchestrator.driver.updates import Updates
from orchestrator.outcomes.earlier_sweeps import EarlierSweeps
from orchestrator.outcomes.evaluation_reuse import EvaluationReview
from orchestrator.outcomes.staleness import Staleness
from orchestrator.outcomes.sweep_outcome import SweepOutcome, from_history
from orchestrator.search.samplers.interface import MakeSampler
from orchestrator.search.stored_trials import Member
from orchestrator.spec.settings import inside_job
from orchestrator.spec.sweep import Spec
from orchestrator.store.backends.protocol import OUTAGE
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.tracker import BACKLOG, Trackers

log = logging.getLogger(__name__)
SIGNAL_STATUS_BASE = 128  # a shell gives this plus the signal's number as the status of a process that it ended
Connect = Callable[[Driver], contextlib.AbstractContextManager[Cluster]]


@dataclass
class Outcome:
    """How a run has ended, with the sweep's results."""

    results: SweepOutcome
    failure: str | None = None  # why the sweep gave up
    signal: int | None = None  # the one that interrupted it
    busy_share: float | None = None  # the fraction of the slots' ready time in which they ran trials
    cut_short: bool = False  # it was halted with trials still to run

    @property
    def event(self) -> EndEvent:
        """The word that the `notify` command is given."""
        if self.failure:
            return "failed"
        if self.signal or self.cut_short:
            return "stopped"
        return "finished" if self.results.has_answer else "failed"

    @property
    def status(self) -> int:
        """The exit status of the command."""
        if self.signal:
            return SIGNAL_STATUS_BASE + self.signal
        return 1 if self.failure or not self.results.has_answer else 0


def run(
    stage: Stage,
    connect: Connect,
    sampler_maker: Callable[[Spec], MakeSampler],
    debug: DebugLog,
    progress: Progress,
    on_stale: OnStale,
    handover: Handover,
    began: float,
) -> Outcome:
    """Claim a sweep's store, run the trials that it lacks, and record the run's end.

    `connect` gives the cluster, and is called only if there is work. An update may replace `stage.spec` meanwhile.
    `began` is the monotonic time from which `limits.time` counts.
    """
    spec = stage.spec
    make_sampler = sampler_maker(spec)
    earlier = _check_and_warn(spec)
    spec.builder.finder.digests.remember()
    store = SweepStore(spec.settings.store_location, spec.settings.name)
    signals: list[int] = []

    with contextlib.closing(Journal(store)) as journal, debug.saved_in(journal), recording_signals(signals):
        staleness = Staleness.of(spec, store, journal.history)
        coordinator, first = resume(spec, journal, make_sampler, on_stale, earlier.sweeps, staleness)
        trackers = Trackers(spec.settings.tracking, store)
        driver = None
        keeper = None
        slot_seconds = 0.0
        was_refused = False
        try:
            if first and not coordinator.failure:
                _log_destinations(store, earlier, trackers)
                journal.listeners.append(progress.watch(coordinator.planner))
                updates = Updates(stage, journal, sampler_maker, on_stale)
                updates.listeners.append(progress.watch)
                driver = Driver(coordinator, first, lambda: len(signals), began, handover, updates)
                keeper = CodeKeeper(coordinator, driver.code)
                trackers.start()  # now, so that a short sweep does not wait for their imports at its end
                with connect(driver) as cluster:
                    slot_seconds = driver.run(cluster, functools.partial(_show_progress, progress, signals))
        except StartInterrupted:
            log.debug("A signal has ended the start of the cluster.")
        except StoreError as error:
            coordinator.failure = _describe_store_error(error)
        except SpecError:
            was_refused = True
            raise
        finally:
            cut_short = driver is not None and _was_cut_short(driver, stage)
            end_run(coordinator, slot_seconds, signals, cut_short)
            if keeper:
                keeper.finish(give_up=lambda: _cannot_wait_for_store(journal, signals))
            _wait_for_trackers(trackers, journal, signals, was_refused)
        results = from_history(store, journal.history)
        if not first:  # otherwise time has passed, and the inputs must be looked at again
            results.staleness = staleness
        results.planned = {trial_id: trial.spec for trial_id, trial in coordinator.planner.trials.items()}
        members = [Member(trial.record, trial.spec) for trial in coordinator.planner.trials.values()]
        review = EvaluationReview(stage.spec, journal.history, results.staleness)
        results.stale_by_evaluations = review.stale_reasons(members)
        results.spec_warnings = [str(problem) for problem in stage.spec.warnings]
    return Outcome(
        results=results,
        failure=coordinator.failure,
        signal=signals[0] if signals else None,
        busy_share=min(coordinator.trial_seconds / slot_seconds, 1) if slot_seconds else None,
        cut_short=cut_short,
    )


def _check_and_warn(spec: Spec) -> EarlierSweeps:
    """Raise SpecError if the spec cannot run, and log its warnings. Return the earlier sweeps that it learns from."""
    if spec.provisional:  # it still holds placeholders for the results of a sweep that it needs
        raise SpecError(f"{spec.settings.name} cannot start, since a sweep that it needs has changed. Run it again.")
    if spec.blockers:
        raise SpecError(spec.blockers)
    earlier = EarlierSweeps(spec)
    spec.warnings += earlier.warnings
    for warning in spec.warnings:
        log.warning(warning)
    return earlier


def _log_destinations(store: SweepStore, earlier: EarlierSweeps, trackers: Trackers) -> None:
    """Say where the results go, and which earlier sweeps are used."""
    remark = " (outside the job, whose folder is thrown away)" if inside_job() else ""
    log.info(f"Store: {store.address}{remark}")
    if earlier.sweeps:
        log.info(earlier.text())
    for tracker in trackers.all:
        log.info(f"{tracker.target.title}: {tracker.target.shown}")


def _show_progress(progress: Progress, signals: list[int], slots: int, waiting_for: str) -> None:
    """Refresh the console. If the pipe that it writes to has closed, interrupt the sweep as SIGPIPE would."""
    closed_pipes = mute_closed_streams()
    if STDERR in closed_pipes and progress.visible and not signals:
        signals.append(signal.SIGPIPE)
    progress.tick(slots, waiting_for)


def _describe_store_error(error: StoreError) -> str:
    if isinstance(error, StoreDamaged):
        return str(error)
    return f"{error} The ledger is intact: the same command continues."


def _was_cut_short(driver: Driver, stage: Stage) -> bool:
    """Tell whether the sweep was halted with trials still to run, for another reason than reaching its target."""
    if driver.was_halted and not driver.planner.evaluations.is_finished:
        return True
    if not driver.was_halted or driver.planner.has_ended_on_target:
        return False
    trials = driver.planner.trials
    outcome = from_history(driver.journal.store, driver.journal.history)
    outcome.records = [trial.record for trial in trials.values()]
    outcome.planned = {trial_id: trial.spec for trial_id, trial in trials.items()}
    return not is_complete(stage.spec, outcome)


def _cannot_wait_for_store(journal: Journal, signals: list[int]) -> bool:
    """Tell whether the store is out of reach or another driver's, or the user has interrupted twice."""
    return bool(journal.claim.lost) or journal.outage > OUTAGE or len(signals) > 1


def _wait_for_trackers(trackers: Trackers, journal: Journal, signals: list[int], was_refused: bool) -> None:
    """Let the trackers catch up, unless nothing ran, the store is out of reach, or the user interrupts twice.

    `was_refused` says that a SpecError ended the run. After one signal, there is no extra wait for logged values.
    """
    is_pointless = was_refused or _cannot_wait_for_store(journal, signals)
    trackers.finish(journal.count, lambda: is_pointless or len(signals) > 1, backlog=lambda: 0 if signals else BACKLOG)


def end_run(coordinator: Coordinator, slot_seconds: float, signals: list[int], cut_short: bool) -> None:
    """Record the run's end, if its start was recorded, and write out the ledger. A store error fails the run.

    A store error is not raised, but put into `coordinator.failure`. `slot_seconds` is the total time for which worker
    groups stood ready, and `cut_short` says that the sweep was halted with trials still to run.
    """
    journal = coordinator.journal
    runs = journal.history.runs
    coordinator.drop_checkpoints()  # even with no changed trial, this looks again at checkpoints that were kept
    if runs and not runs[-1].end:
        run_end = RunEnd(
            state=_end_state(coordinator, was_interrupted=bool(signals) or cut_short),
            time=time.time(),
            slot_seconds=slot_seconds,
            trial_seconds=coordinator.trial_seconds,
            limit=coordinator.planner.ended_by,
            stops=coordinator.planner.stops,
        )
        journal.emit(run_end)
    try:
        journal.finish(give_up=lambda: len(signals) > 1)
    except StoreError as error:
        if not coordinator.failure:
            coordinator.failure = str(error)
    log.debug("The run ends. Failure: %s. Signals: %s.", coordinator.failure, signals)


def _end_state(coordinator: Coordinator, was_interrupted: bool) -> EndEvent:
    """Return the state that the ledger gives the run. One that a target or a limit has ended counts as finished."""
    if coordinator.failure:
        return "failed"
    if was_interrupted:
        return "stopped"
    planner = coordinator.planner
    if planner.on_target or planner.ended_by:
        return "finished"
    has_trials_left = any(trial.record.state in ("paused", "pending") for trial in planner.trials.values())
    return "stopped" if has_trials_left else "finished"
