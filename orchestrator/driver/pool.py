"""Keeps the warm worker groups: it starts those that the coming trials need, and releases those that none does.

A shape is what a group asks of the cluster. A trial can run on any idle group of the shape that it needs.
"""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import Action, Answer, CoreLoan, GroupClosed, GroupReady
from orchestrator.driver.capacity import Capacity, Shape

log = logging.getLogger(__name__)
MAX_STARTING = 16  # groups at once. Each brings actors to the head, also while it waits for a node
MAX_START_FAILURES = 3  # in a row
MISPLACED_AFTER = 60.0  # seconds for which a group may wait while it keeps off the nodes that have room for it

GroupState = Literal["starting", "idle", "busy", "closed"]


class Cluster(Protocol):
    """The driver's way to its workers. Only `poll` may block. What groups do arrives on the driver's queue."""

    def poll(self) -> Capacity:
        """Return the nodes that the cluster has, and those that it could start."""

    def start_group(self, group: int, shape: Shape, keep_off: frozenset[str]) -> None:
        """Begin to start a group under this number, on any nodes but `keep_off`. GroupReady or GroupClosed follows."""

    def close_group(self, group: int, cause: str) -> None:
        """End a group at once, whatever it is doing. GroupClosed follows, with this cause."""

    def assign(self, group: int, assignment: Assignment) -> None:
        """Give an idle group an attempt to run."""

    def answer(self, group: int, answer: Answer) -> None:
        """Send the answer that a group waits for."""

    def notify(self, group: int, attempt_id: str, action: Action) -> None:
        """Ask an attempt, between its reports, to stop or to pause."""

    def ask_for_forks(self, group: int, attempt_id: str, steps: frozenset[int]) -> None:
        """Ask an attempt to save at these steps, for other trials to start from."""

    def lend_cores(self, group: int, attempt_id: str, loan: CoreLoan) -> None:
        """Tell an attempt how many cores of idle groups it may use from now on."""

    def ask_for_stacks(self, group: int, attempt_id: str) -> None:
        """Ask where the ranks of a silent attempt are. Stacks follows."""


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """How far a pool may grow on a cluster that it shares."""

    to_start: int  # no group starts while so many are starting
    to_keep_starting: int  # those that are starting beyond so many are closed
    nodes: frozenset[str] = frozenset()  # those on which they have room
    keep_off: frozenset[str] = frozenset()  # those that are kept for others


@dataclass(eq=False)
class WorkerGroup:
    """What the driver knows of one group of workers. Its times are monotonic."""

    number: int  # is never used again
    shape: Shape
    slot: int  # the lowest that was free when it started
    keep_off: frozenset[str] = frozenset()  # the nodes on which it may not be placed
    state: GroupState = "starting"
    since: float = 0.0  # when it began to start, or last became idle
    ready_at: float | None = None
    start_seconds: float = 0.0  # how long it took to be ready
    hardware: GroupReady | None = None  # its device and nodes, once it is ready
    trial_id: str = ""  # of its latest attempt
    pulse_every: float = 0.0  # the seconds between signs of life in its latest attempt
    may_borrow_cores: bool = False  # its latest attempt can use the cores of idle groups
    loan: CoreLoan = field(default_factory=CoreLoan)  # the last that its latest attempt has been told of
    is_lent: bool = False  # it is idle, and is kept since a running trial may use its cores
    draining: bool = False  # one of its nodes is about to go
    code_files_sent: int = 0  # how many files of the run's copy of the code it has
    last_active: float = 0.0
    last_activity: str = ""  # the kind of its latest message, for the debug log

    def note_activity(self, activity: str) -> None:
        """Note that the group has shown life just now."""
        self.last_active = time.monotonic()
        self.last_activity = activity

    def seconds_ready(self) -> float:
        """Return for how long the group has been able to run trials."""
        return time.monotonic() - self.ready_at if self.ready_at else 0

    def __str__(self) -> str:
        now = time.monotonic()
        if self.state == "busy":
            return f"{self.number} runs {self.trial_id} ({self.last_activity} {now - self.last_active:.0f} s ago)"
        return f"{self.number} has been {self.state} for {now - self.since:.0f} s"


class Pool:
    """The worker groups that are starting, idle or busy.

    Attributes:
        groups: Those groups, by number.
        failure: Why groups cannot be started at all, once that is clear.
        start_seconds: The longest that a group has taken to be ready.
        allowance: How far it may grow, or None while it has the cluster to itself.
        has_been_used: Whether any group has taken a trial.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.groups: dict[int, WorkerGroup] = {}
        self.failure: str | None = None
        self.start_seconds = 0.0
        self.allowance: Allowance | None = None
        self.has_been_used = False
        self._closed_groups_seconds = 0.0
        self._numbers = itertools.count()
        self._start_failures = 0
        self._warnings_shown: set[str] = set()

    def __str__(self) -> str:
        return "; ".join(str(group) for group in self.groups.values()) or "none"

    def having(self, *states: GroupState) -> list[WorkerGroup]:
        """Return the groups that are in any of these states."""
        return [group for group in self.groups.values() if group.state in states]

    def reset_for_next_sweep(self) -> None:
        """Begin to count anew, since each sweep has its own slot time and its own copy of the code."""
        self._closed_groups_seconds = 0.0
        now = time.monotonic()
        for group in self.having("idle"):
            group.since = now
            group.ready_at = now
            group.code_files_sent = 0

    def seconds_ready(self) -> float:
        """Return the time for which groups have stood ready in this sweep, including those that have closed."""
        return self._closed_groups_seconds + sum(group.seconds_ready() for group in self.groups.values())

    def room(self, shape: Shape, capacity: Capacity) -> int:
        """Return how many more trials of this shape could run beside those that are running."""
        return capacity.room(shape, (group.shape for group in self.having("busy")))

    def take(self, shape: Shape) -> WorkerGroup | None:
        """Mark an idle group of this shape as busy and return it, or return None if there is none.

        The group that was used last is chosen, so that any surplus groups stay idle long enough to be closed.
        """
        candidates = [group for group in self.having("idle") if group.shape == shape]
        if not candidates:
            return None
        latest = max(candidates, key=lambda group: group.since)
        latest.state = "busy"
        self.has_been_used = True
        return latest

    def give_back(self, group: WorkerGroup, broken: bool) -> None:
        """Make a group idle after its attempt, or close it if it must not take another."""
        if broken or group.draining or not group.shape.reuse:
            self.close(group, "it was replaced")
        elif group.state == "busy":
            group.state = "idle"
            group.since = time.monotonic()

    def close(self, group: WorkerGroup, reason: str) -> None:
        """End a group, unless it has been closed before."""
        if group.number not in self.groups:
            return
        del self.groups[group.number]
        group.state = "closed"
        self._closed_groups_seconds += group.seconds_ready()
        self.cluster.close_group(group.number, reason)

    def resize(self, demand: Iterable[tuple[Shape, int]], capacity: Capacity, linger: float) -> None:
        """Start groups for the coming trials, and close unneeded ones that have waited for over `linger` seconds.

        `demand` gives shapes with numbers of trials. Shapes are served strictly in order, so that a trial which needs
        many resources is never starved by smaller ones.
        """
        self._withdraw_starting_groups()
        wanted: Counter[Shape] = Counter()
        for shape, count in demand:
            wanted[shape] += count
            available = [group for group in self.having("idle", "starting") if group.shape == shape]
            missing = wanted[shape] - len(available)
            if missing > 0:
                all_fit = self._grow(shape, missing, capacity, shapes_to_keep=wanted)
                if not all_fit:
                    break
        self._close_spare_groups(wanted, linger)

    def _grow(self, shape: Shape, count: int, capacity: Capacity, shapes_to_keep: Container[Shape]) -> bool:
        """Start up to `count` groups, and close unused ones of other shapes to make room. Return whether all fit.

        Groups of `shapes_to_keep` are never closed. No more than MAX_STARTING groups start at once, so some that fit
        may be left to a later call.
        """
        if self._room_for_groups(shape, capacity) < count:
            for group in self.having("idle", "starting"):
                if group.shape not in shapes_to_keep:
                    self.close(group, "another shape needed its resources")
        room = self._room_for_groups(shape, capacity)
        may_start_now = MAX_STARTING - len(self.having("starting"))
        for _ in range(min(count, room, may_start_now)):
            self._start_group(shape)
        return room >= count

    def _room_for_groups(self, shape: Shape, capacity: Capacity) -> int:
        """Return how many more groups of this shape may start beside all present ones, even idle and starting ones."""
        room = capacity.room(shape, (group.shape for group in self.groups.values()))
        if self.allowance is None:
            return room
        return min(room, self.allowance.to_start - len(self.having("starting")))

    def _withdraw_starting_groups(self) -> None:
        """Close the newest starting groups beyond the allowance, and those that wait while they keep off their room."""
        if self.allowance is None:
            for group in self.having("starting"):
                self._close_if_misplaced(group, nodes_with_room=group.keep_off)
            return
        for group in self.having("starting")[self.allowance.to_keep_starting :]:
            self.close(group, "other work needed its resources")
        for group in self.having("starting"):
            self._close_if_misplaced(group, self.allowance.nodes)

    def _close_if_misplaced(self, group: WorkerGroup, nodes_with_room: frozenset[str]) -> None:
        if group.keep_off & nodes_with_room and time.monotonic() - group.since > MISPLACED_AFTER:
            self.close(group, "it kept off the nodes that had room for it")

    def _close_spare_groups(self, wanted: Counter[Shape], linger: float) -> None:
        """Close the unused groups beyond the wanted number of each shape. Ready ones are kept before starting ones."""
        seen: Counter[Shape] = Counter()
        for group in self.having("idle") + self.having("starting"):
            seen[group.shape] += 1
            is_spare = seen[group.shape] > wanted[group.shape]
            if is_spare and not group.is_lent and time.monotonic() - group.since > linger:
                self.close(group, "no trial needed it")

    def _start_group(self, shape: Shape) -> None:
        taken_slots = {group.slot for group in self.groups.values()}
        free_slot = next(slot for slot in itertools.count() if slot not in taken_slots)
        group = WorkerGroup(number=next(self._numbers), shape=shape, slot=free_slot, since=time.monotonic())
        if self.allowance:
            group.keep_off = self.allowance.keep_off
        self.groups[group.number] = group
        log.debug("Starting group %d of %s.", group.number, shape)
        self.cluster.start_group(group.number, shape, group.keep_off)

    def on_ready(self, event: GroupReady) -> None:
        """Make a group idle that has finished starting, unless it was closed meanwhile."""
        log.debug("Group %d is ready on %s.", event.group, event.description)
        group = self.groups.get(event.group)
        if not group:
            return
        if event.warning and event.warning not in self._warnings_shown:
            self._warnings_shown.add(event.warning)
            log.warning(event.warning)
        now = time.monotonic()
        self._start_failures = 0
        group.start_seconds = now - group.since
        self.start_seconds = max(self.start_seconds, group.start_seconds)
        group.state = "idle"
        group.hardware = event
        group.since = now
        group.ready_at = now

    def on_closed(self, event: GroupClosed) -> None:
        """Remove a group that has ended by itself, and set `failure` if it shows that none can start."""
        log.debug("Group %d has closed: %s. %s", event.group, event.cause, event.details)
        group = self.groups.get(event.group)
        if not group:
            return
        if event.halts:
            self.failure = event.details
        elif group.state == "starting":
            self._start_failures += 1
            environment_is_broken = "runtime environment" in event.details.lower().replace("_", " ")
            if environment_is_broken or self._start_failures >= MAX_START_FAILURES:
                self.failure = f"A group of {group.shape} could not be started:\n{event.details}"
        self.close(group, event.cause)
