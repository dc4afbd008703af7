"""The driver: one loop over one queue. Only this thread changes state, and whatever may block happens on others."""

import contextlib
import functools
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.core.errors import ClusterLost, SpecError, StoreDown, StoreError, SweepError
from orchestrator.core.formatting import format_duration
from orchestrator.core.messages import AttemptEnded, GroupClosed, GroupEvent, GroupReady, Posted, Stacks
from orchestrator.core.records import Checkpoint
from orchestrator.driver.capacity import Capacity
from orchestrator.driver.code_copy import CodeCopy
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.handover import Handover
from orchestrator.driver.pool import MOST_STARTING, Cluster, WorkerGroup
from orchestrator.driver.preparation import Preparation, Prepared
from orchestrator.driver.silence import Silence
from orchestrator.driver.updates import Update, Updates
from orchestrator.search.attempt import Attempt
from orchestrator.search.planner import Planner
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.spec.validation import Context
from orchestrator.store.backends import files
from orchestrator.store.ledger_writer import Safety
from orchestrator.store.requests import STOP, Requests

log = logging.getLogger(__name__)
# All in seconds.
TICK, POLL_EVERY, STATUS_EVERY = 0.1, 1.0, 30.0
LINGER, LINGER_BETWEEN_ROUNDS = 5.0, 60.0
LAST_WORDS = 5.0  # for trials to save, once Ray is dead
UNPLACED_WARNING, OUTAGE_WARNING = 60.0, 30.0


@dataclass
class Requested:
    """What other commands have left in the store."""

    names: list[str]


Event = GroupEvent | Capacity | Prepared | Requested | Update | Exception


class Driver:
    def __init__(
        self,
        coordinator: Coordinator,
        first: Attempt,
        interrupts: Callable[[], int],
        began: float,
        handover: Handover | None = None,
        updates: Updates | None = None,
    ) -> None:
        """limits.time counts from `began`."""
        self.coordinator, self.interrupts, self._began = coordinator, interrupts, began
        self.journal, self._updates = coordinator.journal, updates
        self.handover, self._posting = handover or Handover(), threading.Lock()
        self.events: queue.SimpleQueue[Event] = self.handover.events
        self.next: Attempt | None = first  # chosen, but not started yet
        self.busy: dict[str, WorkerGroup] = {}  # by the attempt's uid
        self._devices = {trial.record.ran_on for trial in self.planner.trials.values() if trial.record.device}
        self.warn_once, self._over = coordinator.warn_once, threading.Event()
        self._preparation, self._preparing = Preparation(self.journal), True
        self._silence, self._outage_told = Silence(coordinator), False
        self._last_moment, self.was_halted = math.inf, False
        self._code = CodeCopy(self.journal.store.location)
        for trial in self.spec.with_code.values():
            self._code.add(trial)
        # Begun now, while the cluster starts. No group is asked for until the hub has accepted every name.
        self._in_background(lambda: self._preparation.pin([x.first for x in self.spec.cells], strict=True))

    @property
    def planner(self) -> Planner:
        """An update replaces it, and the spec with it."""
        return self.coordinator.planner

    @property
    def spec(self) -> Spec:
        return self.coordinator.spec

    @property
    def _limit(self) -> int:
        return self.coordinator.limits.concurrency or 10**9

    def run(self, cluster: Cluster, on_tick: Callable[[int], None] = lambda slots: None) -> float:
        """Until nothing is left to do. The cluster posts to `events`. Gives the seconds for which slots stood ready."""
        self.cluster, self.pool, self.capacity = cluster, self.handover.take_over(cluster, self._code), cluster.poll()
        self.planner.free_slots = self._free_slots
        for spec in (self.spec, *(x for x in self.handover.later if not any(map(_is_resource, x.document.unknown)))):
            self._check_fit(spec)
        self._in_background(cluster.poll, repeat=True)
        self._in_background(self._requests, repeat=True)
        ticked = described = 0.0
        try:
            while not self._over.is_set() and self.interrupts() < 2 and time.monotonic() < self._last_moment:
                with contextlib.suppress(queue.Empty):
                    self._handle(self.events.get(timeout=TICK))
                if time.monotonic() - ticked > TICK:
                    self._tick()
                    on_tick(len(self.pool.having("idle", "busy")))
                    ticked = time.monotonic()
                if time.monotonic() - described > STATUS_EVERY:
                    described = time.monotonic()
                    log.debug("The cluster %s. Groups: %s", self.capacity, self.pool)
                self._notify()
        finally:
            with self._posting:
                self._over.set()
            self.was_halted = self.coordinator.halted
            self.coordinator.halt()
            for attempt in list(self.coordinator.attempts.values()):
                self.coordinator.handle(attempt, AttemptEnded(lost="the sweep ended"))
            self.handover.leave()
            if self._updates:
                self._updates.close()
            with contextlib.suppress(StoreError):  # the last flush will raise it
                self.journal.commit(Safety.MACHINE)
        return self.pool.seconds_ready()

    def _requests(self) -> Requested:
        with contextlib.suppress(StoreDown):
            return Requested(Requests(self.journal.store, self.journal.claim.epoch).names())
        return Requested([])

    def _in_background(self, work: Callable[[], Event], repeat: bool = False) -> None:
        def post(event: Event) -> None:
            with self._posting:  # the queue may be the next sweep's by now
                if not self._over.is_set():
                    self.events.put(event)

        def run() -> None:
            try:
                post(work())
                while repeat and not self._over.wait(POLL_EVERY):
                    post(work())
            except Exception as error:
                post(error)

        threading.Thread(target=run, name="driver-io", daemon=True).start()

    def _handle(self, event: Event) -> None:
        match event:
            case Posted():
                return self._receive(event)
            case GroupReady():
                self.pool.ready(event)
                self._leave_draining_nodes()
            case Stacks():
                self._silence.show(event)
            case GroupClosed():
                self.pool.closed(event)
                for uid in [uid for uid, group in self.busy.items() if group.number == event.group]:
                    self._receive(Posted(uid, [AttemptEnded(group_broken=True, lost=event.cause)]))
            case Capacity():
                self.capacity = event
                self._leave_draining_nodes()
            case Prepared():
                self._preparing = False
                for pin in event.pins:
                    self.journal.emit(pin)
            case Requested():
                for name in event.names:
                    if name == STOP:
                        self.coordinator.halt("Asked to stop. Pausing the running trials.")
                    elif self._updates and self._updates.is_next(name):
                        self._in_background(functools.partial(self._updates.read, name))
                    else:
                        self.coordinator.cancel(name)
                self.next = self.next if self.next and self.next.trial.active else None
            case Update() if self._updates and self._updates.take(event, self.coordinator, self._check_fit):
                self.next, self.planner.free_slots = None, self._free_slots
            case ClusterLost():
                if self.interrupts():  # Slurm, for one, signals every process of a job
                    log.info("Ray has ended too, so trials that have not saved go back to their last checkpoints.")
                else:
                    log.warning(str(event))  # now, since Ray may end this process at any moment
                    self.coordinator.give_up(str(event))
                self._last_moment = min(self._last_moment, time.monotonic() + LAST_WORDS)
            case Exception():
                raise event
        return self._fill_slots()

    def _receive(self, posted: Posted) -> None:
        safety = Safety.SOON
        for message in posted.messages:
            if not (attempt := self.coordinator.attempts.get(posted.attempt_id)):
                break
            group = self.busy[posted.attempt_id]
            group.heard = time.monotonic(), type(message).__name__
            if answer := self.coordinator.handle(attempt, message):
                self.cluster.answer(group.number, answer)
            if isinstance(message, AttemptEnded):
                log.debug("Trial %s leaves group %d, %s.", attempt.id, group.number, attempt.trial.record.state)
                self.pool.give_back(self.busy.pop(posted.attempt_id), message.group_broken)
                self._fill_slots()
            safety = Safety.PROCESS if isinstance(message, AttemptEnded | Checkpoint) else safety
        self.journal.commit(safety)

    def _tick(self) -> None:
        if time.monotonic() - self._began > (self.coordinator.limits.time or math.inf):
            self.coordinator.halt("limits.time is up. Pausing the running trials.")
        if self.pool.failure and not self.coordinator.failure:
            self.coordinator.give_up(self.pool.failure)
        if self.journal.claim.lost:
            self.journal.claim.check()
        self._mind_the_store()
        for attempt in self.coordinator.overdue():
            self.pool.close(self.busy[attempt.uid], "it did not stop in time")
        if self.events.empty():  # else a sign of life may be waiting
            self._silence.check(self.busy, self.cluster, self.pool)
        self._fill_slots()
        self._resize_pool()
        self.journal.commit()

    def _mind_the_store(self) -> None:
        outage, address = self.journal.outage, self.journal.store.address
        if outage > files.LONGEST_OUTAGE:
            raise StoreDown(f"{address} has been down for {format_duration(outage)}.")
        if outage > OUTAGE_WARNING and not self._outage_told:
            self._outage_told = True
            log.warning(
                f"{address} takes no writes. Trials go on, and pause after {format_duration(files.OUTAGE)} of this."
            )
        if outage > files.OUTAGE:
            if not self.coordinator.holding:
                log.warning(f"{address} is still down. Trials pause, and go on when it is back.")
            self.coordinator.hold()
        elif outage < OUTAGE_WARNING and self._outage_told:
            self._outage_told = self.coordinator.holding = False
            log.info(f"{address} is back.")

    def _leave_draining_nodes(self) -> None:
        if self.capacity.driver_draining:
            self.coordinator.halt("The driver's own node is being drained. Pausing the running trials.")
        for group in self.pool.having("idle", "busy") if self.capacity.draining else ():
            if group.draining or not (nodes := group.device and group.device.nodes & self.capacity.draining.keys()):
                continue
            group.draining = True
            if group.state == "idle":
                self.pool.close(group, "its node is being drained")
            for uid in (uid for uid, own in self.busy.items() if own is group):
                log.info(f"A node of trial {group.trial} is being drained. The trial saves, and goes on elsewhere.")
                left = min(filter(None, map(self.capacity.draining.get, nodes)), default=None)
                self.coordinator.move(self.coordinator.attempts[uid], left)

    def _notify(self) -> None:
        self.planner.sharing.refresh()
        for attempt in self.coordinator.attempts.values():
            if attempt.trunk and attempt.trunk.forks - attempt.told:
                self.cluster.ask_for_forks(self.busy[attempt.uid].number, attempt.uid, attempt.tell_forks())
            if attempt.ending and not attempt.notified:
                attempt.notified = True
                log.debug("Trial %s is told to %s.", attempt.id, attempt.action.name.lower())
                self.cluster.notify(self.busy[attempt.uid].number, attempt.uid, attempt.action)

    def _fill_slots(self) -> None:
        if self.interrupts():
            self.coordinator.halt("Interrupted. Pausing the running trials; interrupt again to end at once.")
        holding = self.coordinator.holding
        while not (self.coordinator.halted or self._preparing or holding) and len(self.busy) < self._limit:
            # As late as can be, so that the choice knows of every result so far.
            if not self.next and (not self.busy or self.pool.having("idle")):
                self.next = self._choose()
            if not self.next:
                break
            trial, copy = self.next.spec, not self.capacity.one_node
            if not self._preparation.is_ready(trial, copy):
                self._preparing = True
                self._in_background(lambda: self._preparation.prepare(trial, copy))  # noqa: B023 (the loop ends here)
            elif group := self.pool.take(self.capacity.shape(trial)):
                self._start(self.next, group)
            else:
                break
        more = self.next or self._preparing or holding or (self._updates and self._updates.pending)
        if not self.busy and (self.coordinator.halted or not more):
            self._over.set()

    def _free_slots(self, trial: TrialSpec) -> int:
        return min(self._limit - len(self.busy), self.pool.room(self.capacity.shape(trial), self.capacity))

    def _choose(self) -> Attempt | None:
        try:
            attempt = self.planner.next()
            if attempt and any(map(_is_resource, attempt.spec.params)):
                self._check_fit(self.spec, [attempt.spec])
        except SweepError as error:
            self.coordinator.give_up(str(error))
            return None
        return attempt

    def _start(self, attempt: Attempt, group: WorkerGroup) -> None:
        assert group.device
        assignment = self.coordinator.begin(attempt, group.slot, group.device)
        assignment.environment.uploads = self._preparation.uploads(attempt.spec)
        self._code.add(attempt.spec)
        if group.code_files < len(self._code.files):
            assignment.environment.code = dict(itertools.islice(self._code.files.items(), group.code_files, None))
            group.code_files = len(self._code.files)
        self.next, self.busy[attempt.uid], group.heard = None, group, (time.monotonic(), "assigned")
        group.trial, group.pulse_every, record = attempt.id, assignment.options.pulse_every, attempt.trial.record
        self.cluster.assign(group.number, assignment)
        log.debug("Trial %s starts on group %d, from %s.", attempt.id, group.number, attempt.source or "nothing")
        if group.device.device != group.shape.device:
            self.warn_once(
                f"The workers hold a {group.shape.device} that their torch cannot use, so they train on the CPU."
            )
        swept = set(self.spec.recipe.keys.device) & set(record.params)
        if self._devices and record.ran_on not in self._devices and not swept:
            earlier, now = " and ".join(sorted(self._devices)), record.ran_on
            self.warn_once(f"Earlier trials ran on {earlier}, and new ones run on {now}. They are ranked together.")
        self._devices.add(record.ran_on)

    def _resize_pool(self) -> None:
        if self._preparing:
            return
        # Groups that start together take longer, by about a second each.
        early = 1.5 * self.pool.start_seconds + 1 + min(len(self.planner.sharing.waiting()), MOST_STARTING)
        coming = [*([(self.next.spec, 1)] if self.next else []), *self.planner.demand(early)]
        idle = self.coordinator.halted or self.coordinator.holding
        demand = [(self.capacity.shape(trial), count) for trial, count in coming if not idle]
        if demand and not self.capacity.room(demand[0][0]):
            self.warn_once(f"A trial needs {demand[0][0]}, but the cluster {self.capacity}. Waiting for nodes.")
        more_follows = self.planner.pauses or self.spec.settings.seeds.top or self.handover.later
        linger = LINGER_BETWEEN_ROUNDS if more_follows else LINGER
        self.pool.resize(demand, self._limit - len(self.busy), self.capacity, linger)
        for group in self.pool.having("starting"):
            if time.monotonic() - group.since > UNPLACED_WARNING:
                self.warn_once(f"Still waiting for a group of {group.shape}. The cluster {self.capacity}.")

    def _check_fit(self, spec: Spec, trials: Sequence[TrialSpec] = ()) -> None:
        """Of these trials, or else of each cell's first."""
        trials = trials or [planned.first for planned in spec.cells]
        context = Context(spec.document.settings, spec.document.origin, ())
        shapes = [shape for shape in dict.fromkeys(map(self.capacity.shape, trials)) if not self.capacity.room(shape)]
        if shapes:
            never = f"which can never fit: the cluster {self.capacity}."
            raise SpecError(context.problem("resources", f"A trial needs {shape}, {never}") for shape in shapes)


def _is_resource(key: str) -> bool:
    return key.startswith("resources.")
