"""Runs the driver's one loop over one queue. Only its thread changes state, and whatever may block runs on others."""

import contextlib
import functools
import logging
import math
import queue
import time
from collections.abc import Callable

from orchestrator.core.data_task import DataProgress
from orchestrator.core.errors import ClusterLost, StoreDown, StoreError
from orchestrator.core.messages import AttemptEnded, GroupClosed, GroupReady, Posted, Stacks
from orchestrator.core.records import Checkpoint
from orchestrator.driver.background import BackgroundTasks
from orchestrator.driver.capacity import Capacity
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.data_preparation import DataPreparation
from orchestrator.driver.dispatcher import Dispatcher, has_resource_key
from orchestrator.driver.events import DataPrepared, Event, Prepared, Requested, Update
from orchestrator.driver.handover import Handover
from orchestrator.driver.pool import Cluster, Pool
from orchestrator.driver.preparation import Preparation
from orchestrator.driver.shares.keeper import ShareKeeper
from orchestrator.driver.shares.membership import Membership
from orchestrator.driver.shares.tenants import Board, Occupancy, Tenant
from orchestrator.driver.stalls import StallMonitor
from orchestrator.driver.store_outage import OutageMonitor
from orchestrator.driver.updates import Updates
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.spec.sweep import Spec
from orchestrator.store.ledger_writer import Safety
from orchestrator.store.requests import STOP, Requests

log = logging.getLogger(__name__)
# All are in seconds.
TICK = 0.1
POLL_EVERY = 1.0
EXCHANGE_EVERY = 0.3  # with the other sweeps on the cluster
LOG_STATUS_EVERY = 30.0
GRACE_AFTER_CLUSTER_LOSS = 5.0  # for trials to save, once Ray is dead


class Driver:
    """Takes events from the queue and hands each to the part that it concerns, until the sweep has nothing to do.

    Attributes:
        events: The queue, to which the cluster and the background threads post.
        code: The run's copy of the user's code.
        data: Prepares data before accelerators are taken, once it has been given a way to run tasks.
        board: Where it meets the other sweeps. It is set before `run`, unless nobody else can reach the cluster.
        interrupts: Gives how many signals have arrived. The first pauses the sweep, and the second ends it at once.
        was_halted: After `run`, whether the sweep was halted, as opposed to running out of trials.
    """

    # These exist once `run` has been given a cluster.
    _cluster: Cluster
    _pool: Pool
    _dispatcher: Dispatcher

    def __init__(
        self,
        coordinator: Coordinator,
        first: Attempt,
        interrupts: Callable[[], int],
        began: float,
        handover: Handover | None = None,
        updates: Updates | None = None,
    ) -> None:
        """`first` is the attempt to start with, and `began` the monotonic time from which limits.time counts.

        This already starts a thread that looks up the commits of the spec's Hugging Face hub names.
        """
        self.coordinator = coordinator
        self.journal = coordinator.journal
        self.interrupts = interrupts
        self.handover = handover or Handover()
        self.events = self.handover.events
        self.board: Board | None = None
        self.was_halted = False
        self._first = first
        self._began = began
        self._updates = updates
        self._is_done = False
        self._exit_deadline = math.inf
        self._background = BackgroundTasks(self.events)
        self._preparation = Preparation(self.journal)
        self.data = DataPreparation(coordinator, self._background)
        self._stalls = StallMonitor(coordinator)
        self._outage = OutageMonitor(coordinator)
        self.code = self.handover.code_for(self.spec)
        # This runs while the cluster starts. No group is asked for until the hub has accepted every name.
        first_trials = [planned.first for planned in self.spec.cells]
        self._background.run(functools.partial(self._preparation.pin, first_trials, strict=True))

    @property
    def planner(self) -> Planner:
        """The present planner. An update replaces it."""
        return self.coordinator.planner

    @property
    def spec(self) -> Spec:
        """The present spec. An update replaces it."""
        return self.coordinator.spec

    def run(self, cluster: Cluster, on_tick: Callable[[int, str], None] = lambda slots, waiting_for: None) -> float:
        """Run the sweep on a cluster that posts to `events`. Return the seconds for which slots stood ready.

        `on_tick` is called several times a second, with the number of slots that are ready, and the group
        that the sweep waits for if others hold the cluster.
        """
        self._attach(cluster)
        last_tick = 0.0
        last_status = 0.0
        try:
            while not self._must_exit():
                with contextlib.suppress(queue.Empty):
                    self._handle(self.events.get(timeout=TICK))
                if time.monotonic() - last_tick > TICK:
                    self._tick()
                    on_tick(len(self._pool.having("idle", "busy")), self._dispatcher.waiting_for)
                    last_tick = time.monotonic()
                if time.monotonic() - last_status > LOG_STATUS_EVERY:
                    last_status = time.monotonic()
                    log.debug("The cluster %s. Groups: %s", self._dispatcher.capacity, self._pool)
                self._send_notices()
        finally:
            self._shut_down()
        return self._pool.seconds_ready()

    def _attach(self, cluster: Cluster) -> None:
        """Take over the pool, check that this sweep and those that follow fit the cluster, and begin to poll."""
        self._cluster = cluster
        self._pool = self.handover.take_over(cluster, self.code)
        self._dispatcher = Dispatcher(
            self.coordinator,
            self._pool,
            capacity=cluster.poll(),
            first=self._first,
            preparation=self._preparation,
            data=self.data,
            code=self.code,
            background=self._background,
            shares=self._join(self.board) if self.board else None,
        )
        self.planner.free_slots = self._dispatcher.free_slots
        self._dispatcher.check_fit(self.spec)
        for later_spec in self.handover.later:
            if not has_resource_key(later_spec.document.unknown):  # else its needs depend on results to come
                self._dispatcher.check_fit(later_spec)
        self._dispatcher.request_known_data()
        self._background.run(cluster.poll, repeat_every=POLL_EVERY)
        self._background.run(self._read_requests, repeat_every=POLL_EVERY)

    def _join(self, board: Board) -> ShareKeeper:
        """Take a place among the cluster's sweeps, unless the chain has one, and begin to exchange news with them."""
        if not self.handover.membership:
            job = self.journal.history.runs[-1].job or board.ray_job
            tenant = Tenant(key=board.key, sweep=self.spec.settings.name, job=job, is_new=True)
            self.handover.membership = Membership(self._pool, tenant)
        membership = self.handover.membership
        membership.observe(board.exchange(membership.tenant))  # no group may start before the others are known
        self._background.run(lambda: board.exchange(membership.tenant), repeat_every=EXCHANGE_EVERY)
        return ShareKeeper(membership, self.coordinator)

    def _must_exit(self) -> bool:
        """Tell whether the work is done, a second signal has come, or the grace after losing the cluster is over."""
        return self._is_done or self.interrupts() >= 2 or time.monotonic() >= self._exit_deadline

    def _shut_down(self) -> None:
        """Pause the attempts that still run, and leave the pool to the next sweep."""
        self._background.close()
        self.was_halted = self.coordinator.halted  # read first, since the next line always halts
        self.coordinator.halt()
        for attempt in list(self.coordinator.attempts.values()):
            self.coordinator.handle(attempt, AttemptEnded(lost="the sweep ended"))
        self.handover.leave()
        if self._updates:
            self._updates.close()
        with contextlib.suppress(StoreError):  # the last flush will raise it
            self.journal.commit(Safety.MACHINE)

    def _read_requests(self) -> Requested:
        """Return what other commands have left in the store. This runs on a background thread."""
        try:
            return Requested(Requests(self.journal.store, self.journal.claim.epoch).names())
        except StoreDown:
            return Requested([])

    # Events

    def _handle(self, event: Event) -> None:
        """Act on one event, and start whatever can start after it."""
        match event:
            case Posted():
                self._on_messages(event)
                return  # it fills slots itself, and only if an attempt has ended
            case GroupReady():
                self._pool.on_ready(event)
                self._dispatcher.leave_draining_nodes()
            case GroupClosed():
                self._on_group_closed(event)
            case Stacks():
                self._stalls.show_stacks(event)
            case Capacity():
                self._dispatcher.capacity = event
                self._dispatcher.leave_draining_nodes()
            case Occupancy() if self.handover.membership:
                self.handover.membership.observe(event)
            case Prepared():
                self._dispatcher.is_preparing = False
                for pin in event.pins:
                    self.journal.emit(pin)
            case DataPrepared():
                self.data.finish(event)
            case Requested():
                self._on_requests(event.names)
            case Update():
                self._on_update(event)
            case ClusterLost():
                self._on_cluster_lost(event)
            case Exception():
                raise event
        self._fill_slots()

    def _on_messages(self, posted: Posted) -> None:
        """Hand an attempt's messages to the coordinator, send its answers, and start writing the new records."""
        busy = self._dispatcher.busy
        # Most records may be written a moment later. An attempt's end or a checkpoint must survive a crash of the
        # driver.
        safety = Safety.SOON
        for message in posted.messages:
            attempt = self.coordinator.attempts.get(posted.attempt_id)
            if not attempt:  # it has ended, so its late messages count for nothing
                break
            group = busy[posted.attempt_id]
            group.note_activity(type(message).__name__)
            if isinstance(message, DataProgress):
                self.data.progress.show(message.text)
                continue
            answer = self.coordinator.handle(attempt, message)
            if answer:
                self._cluster.answer(group.number, answer)
            if isinstance(message, AttemptEnded):
                log.debug("Trial %s leaves group %d, %s.", attempt.id, group.number, attempt.trial.record.state)
                self._dispatcher.release(posted.attempt_id, message.group_broken)
                self._fill_slots()
            if isinstance(message, AttemptEnded | Checkpoint):
                safety = Safety.PROCESS
        self.journal.commit(safety)

    def _on_group_closed(self, event: GroupClosed) -> None:
        self._pool.on_closed(event)
        for uid in self._dispatcher.attempts_on(event.group):
            self._on_messages(Posted(attempt_id=uid, messages=[AttemptEnded(group_broken=True, lost=event.cause)]))

    def _on_requests(self, names: list[str]) -> None:
        """Carry out the requests in the store. They stay there, so the same ones arrive with every poll."""
        for name in names:
            if name == STOP:
                self.coordinator.halt("Asked to stop. Pausing the running trials.")
            elif self._updates and self._updates.claim(name):
                self._background.run(functools.partial(self._updates.read, name))
            else:  # the id of a trial. An update that was not claimed matches no trial, so it has no effect here
                self.coordinator.cancel(name)
        self._dispatcher.forget_cancelled_attempts()

    def _on_update(self, update: Update) -> None:
        """Apply or refuse an edited spec. If it is applied, forget the attempts that the old planner had chosen."""
        if not self._updates:
            return
        has_new_planner = self._updates.apply(update, self.coordinator, self._dispatcher.check_fit)
        if has_new_planner:
            self._dispatcher.forget_chosen_attempts()
            self.planner.free_slots = self._dispatcher.free_slots

    def _on_cluster_lost(self, error: ClusterLost) -> None:
        """Leave the trials a moment to save. The sweep has failed, unless it was being interrupted anyway."""
        if self.interrupts():  # Slurm, for one, signals every process of a job
            log.info("Ray has ended too, so trials that have not saved go back to their last checkpoints.")
        else:
            log.warning(str(error))  # now, since Ray may end this process at any moment
            self.coordinator.give_up(str(error))
        self._exit_deadline = min(self._exit_deadline, time.monotonic() + GRACE_AFTER_CLUSTER_LOSS)

    # Regular work

    def _tick(self) -> None:
        """Apply all that depends on the clock: limits, outages, stalls and the size of the pool."""
        coordinator = self.coordinator
        busy = self._dispatcher.busy
        if time.monotonic() - self._began > (coordinator.limits.time or math.inf):
            coordinator.halt("limits.time is up. Pausing the running trials.")
        if self._pool.failure and not coordinator.failure:
            coordinator.give_up(self._pool.failure)
        if self.journal.claim.lost:
            self.journal.claim.check()  # raises ClaimLost, since another driver has taken the sweep over
        self._outage.check()
        for attempt in coordinator.overdue():
            self._pool.close(busy[attempt.uid], "it did not stop in time")
        if self.events.empty():  # else a sign of life may be waiting
            self._stalls.check(busy, self._pool)
        self._fill_slots()
        self._dispatcher.lend_idle_cores()
        self._dispatcher.resize_pool(more_sweeps_follow=bool(self.handover.later))
        self.journal.commit()

    def _send_notices(self) -> None:
        """Tell running attempts of new steps at which to save for other trials, and of new requests to stop."""
        busy = self._dispatcher.busy
        self.planner.sharing.refresh()
        for attempt in self.coordinator.attempts.values():
            if attempt.trunk and attempt.trunk.forks - attempt.told:
                self._cluster.ask_for_forks(busy[attempt.uid].number, attempt.uid, attempt.tell_forks())
            if attempt.ending and not attempt.notified:
                attempt.notified = True
                log.debug("Trial %s is told to %s.", attempt.id, attempt.action.name.lower())
                self._cluster.notify(busy[attempt.uid].number, attempt.uid, attempt.action)

    def _fill_slots(self) -> None:
        """Start what can start, and end the loop if nothing runs and nothing more will."""
        if self.interrupts():
            self.coordinator.halt("Interrupted. Pausing the running trials; interrupt again to end at once.")
        self._dispatcher.fill_slots()
        if self._dispatcher.busy:
            return
        if self.coordinator.halted or not self._expects_more_work():
            self._is_done = True

    def _expects_more_work(self) -> bool:
        """Tell whether a trial may still start: one is chosen, or the sweep waits for files, its store or an edit."""
        if self._dispatcher.has_chosen_attempts or self._dispatcher.is_preparing or self.coordinator.holding:
            return True
        return self._updates is not None and self._updates.pending
