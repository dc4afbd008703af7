"""The warm groups: starts those that the coming trials need, and releases those that none does."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import Action, Answer, GroupClosed, GroupReady
from orchestrator.driver.capacity import Capacity, Shape

log = logging.getLogger(__name__)
MOST_STARTING = 16  # each brings actors to the head, also while it waits for a node
START_FAILURES = 3


class Cluster(Protocol):
    """Only `poll` may block. What the groups do arrives as events on the driver's queue."""

    def poll(self) -> Capacity: ...

    def start_group(self, group: int, shape: Shape) -> None: ...

    def close_group(self, group: int, cause: str) -> None: ...

    def assign(self, group: int, assignment: Assignment) -> None: ...

    def answer(self, group: int, answer: Answer) -> None: ...

    def notify(self, group: int, attempt_id: str, action: Action) -> None: ...

    def ask_for_forks(self, group: int, attempt_id: str, steps: frozenset[int]) -> None: ...

    def ask_for_stacks(self, group: int, attempt_id: str) -> None: ...


@dataclass(eq=False)
class WorkerGroup:
    number: int
    shape: Shape
    slot: int
    state: Literal["starting", "idle", "busy", "closed"] = "starting"
    since: float = field(default_factory=time.monotonic)
    ready_at: float | None = None
    device: GroupReady | None = None
    trial: str = ""
    pulse_every: float = 0.0  # as that trial was told
    draining: bool = False
    code_files: int = 0  # how many of the run's copy it has been sent
    heard: tuple[float, str] = (0.0, "")  # the time and the kind of its latest message

    def __str__(self) -> str:
        if self.state != "busy":
            return f"{self.number} has been {self.state} for {time.monotonic() - self.since:.0f} s"
        return f"{self.number} runs {self.trial} ({self.heard[1]} {time.monotonic() - self.heard[0]:.0f} s ago)"


class Pool:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.groups: dict[int, WorkerGroup] = {}
        self.failure: str | None = None  # set when groups cannot be started at all
        self.slot_seconds = 0.0
        self.start_seconds = 0.0  # the longest that a group has taken to be ready
        self._numbers = itertools.count()
        self._failures = 0

    def __str__(self) -> str:
        return "; ".join(map(str, self.groups.values())) or "none"

    def having(self, *states: str) -> list[WorkerGroup]:
        return [group for group in self.groups.values() if group.state in states]

    def begin_anew(self) -> None:
        """For the next sweep, which has slot time and a copy of the code of its own."""
        self.slot_seconds, now = 0.0, time.monotonic()
        for group in self.having("idle"):
            group.since, group.ready_at, group.code_files = now, now, 0

    def seconds_ready(self) -> float:
        """Of the groups that have closed, and of those that go on."""
        return self.slot_seconds + sum(time.monotonic() - x.ready_at for x in self.groups.values() if x.ready_at)

    def room(self, shape: Shape, capacity: Capacity) -> int:
        """How many more trials of this shape could run."""
        return capacity.room(shape, (group.shape for group in self.having("busy")))

    def take(self, shape: Shape) -> WorkerGroup | None:
        """The group that was used last, so that spare ones stay idle and can go."""
        group = max((x for x in self.having("idle") if x.shape == shape), key=lambda x: x.since, default=None)
        if group:
            group.state = "busy"
        return group

    def give_back(self, group: WorkerGroup, broken: bool) -> None:
        if broken or group.draining or not group.shape.reuse:
            self.close(group, "it was replaced")
        elif group.state == "busy":
            group.state, group.since = "idle", time.monotonic()

    def close(self, group: WorkerGroup, reason: str) -> None:
        if self.groups.pop(group.number, None):
            group.state = "closed"
            self.slot_seconds += time.monotonic() - group.ready_at if group.ready_at else 0
            self.cluster.close_group(group.number, reason)

    def resize(self, demand: Iterable[tuple[Shape, int]], most: int, capacity: Capacity, linger: float) -> None:
        """Serve shapes strictly in order, so that a wide trial is never starved by narrow ones.

        At most `most` more trials may start. An idle group that nothing waits for goes after `linger` seconds.
        """
        wanted: Counter[Shape] = Counter()
        for shape, count in demand:
            if most <= 0:
                break
            wanted[shape] += min(count, most)
            most -= count
            spare = [group for group in self.having("idle", "starting") if group.shape == shape]
            if missing := max(wanted[shape] - len(spare), 0):
                if capacity.room(shape, (group.shape for group in self.groups.values())) < missing:
                    for group in self.having("idle", "starting"):
                        if group.shape not in wanted:
                            self.close(group, "another shape needed its resources")
                room = capacity.room(shape, (group.shape for group in self.groups.values()))
                for _ in range(min(missing, room, MOST_STARTING - len(self.having("starting")))):
                    self._start(shape)
                if room < missing:
                    break
        for group in [*self.having("idle"), *self.having("starting")]:
            wanted[group.shape] -= 1
            if wanted[group.shape] < 0 and time.monotonic() - group.since > linger:
                self.close(group, "no trial needed it")

    def _start(self, shape: Shape) -> None:
        taken = {group.slot for group in self.groups.values()}
        group = WorkerGroup(next(self._numbers), shape, next(slot for slot in itertools.count() if slot not in taken))
        self.groups[group.number] = group
        log.debug("Starting group %d of %s.", group.number, shape)
        self.cluster.start_group(group.number, shape)

    def ready(self, event: GroupReady) -> None:
        log.debug("Group %d is ready on %s.", event.group, event.description)
        if group := self.groups.get(event.group):
            group.state, group.device, self._failures = "idle", event, 0
            self.start_seconds = max(self.start_seconds, time.monotonic() - group.since)
            group.since = group.ready_at = time.monotonic()

    def closed(self, event: GroupClosed) -> None:
        log.debug("Group %d has closed: %s. %s", event.group, event.cause, event.details)
        if not (group := self.groups.get(event.group)):
            return
        if group.state == "starting":
            self._failures += 1
            if self._failures >= START_FAILURES or "runtime environment" in event.details.lower().replace("_", " "):
                self.failure = f"A group of {group.shape} could not be started:\n{event.details}"
        self.close(group, event.cause)
