"""The warm groups: starts those that the coming trials need, and releases those that none does."""

import itertools
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ray

from orchestrator.engine.group import run_group
from orchestrator.engine.shapes import Capacity, Shape

MOST_STARTING = 16  # each brings actors to the head, also while it waits for a node
START_FAILURES = 3


@dataclass(eq=False)
class Group:
    number: int
    shape: Shape
    slot: int
    state: str = "starting"  # then idle, busy and closed
    since: float = field(default_factory=time.monotonic)
    ready_at: float | None = None
    facts: dict[str, Any] = field(default_factory=dict)


class Pool:
    """Call with `changed` held. It is notified when a group comes or goes."""

    def __init__(
        self, mailbox: Any, changed: threading.Condition, preload: list[str], scratch: str, label: str
    ) -> None:
        self.mailbox, self.changed = mailbox, changed
        self._options = preload, scratch, label
        self.groups: dict[int, Group] = {}
        self.threads: list[threading.Thread] = []
        self.failure: str | None = None  # set when groups cannot be started at all
        self.slot_seconds = 0.0
        self._numbers = itertools.count()
        self._failures = 0

    def having(self, *states: str) -> list[Group]:
        return [group for group in self.groups.values() if group.state in states]

    def take(self, shape: Shape) -> Group | None:
        """The group that was used last, so that spare ones stay idle and can go."""
        group = max((x for x in self.having("idle") if x.shape == shape), key=lambda x: x.since, default=None)
        if group:
            group.state = "busy"
        return group

    def give_back(self, group: Group, broken: bool) -> None:
        if broken or not group.shape.reuse:
            self.close(group, "it was replaced")
        elif group.state == "busy":
            group.state, group.since = "idle", time.monotonic()

    def close(self, group: Group, reason: str) -> None:
        if self.groups.pop(group.number, None):
            group.state = "closed"
            self.slot_seconds += time.monotonic() - group.ready_at if group.ready_at else 0
            self.mailbox.close.remote(group.number, reason)
            self.changed.notify_all()

    def reconcile(self, demand: Iterable[tuple[Shape, int]], most: int, capacity: Capacity, linger: float) -> None:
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
        group = Group(next(self._numbers), shape, next(slot for slot in itertools.count() if slot not in taken))
        self.groups[group.number] = group
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        for target in (self._live, self._await_ready):
            self.threads.append(
                threading.Thread(target=target, args=(group,), name=f"group-{group.number}", daemon=True)
            )
            self.threads[-1].start()

    def _await_ready(self, group: Group) -> None:
        try:
            facts = ray.get(self.mailbox.readiness.remote(group.number, group.shape.workers))
        except ray.exceptions.RayError:
            return
        with self.changed:
            if facts and group.state == "starting":
                group.state, group.facts = "idle", facts
                group.since = group.ready_at = time.monotonic()
                self._failures = 0
                self.changed.notify_all()

    def _live(self, group: Group) -> None:
        text = "its workers ended"
        try:
            run_group(self.mailbox, group.number, group.shape, *self._options)
        except Exception as error:
            text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        with self.changed:
            if group.state == "starting":
                self._failures += 1
                if self._failures >= START_FAILURES or "runtime environment" in text.lower().replace("_", " "):
                    self.failure = f"A group of {group.shape} could not be started:\n{text[-3000:]}"
            self.close(group, _cause(text))


def _cause(text: str) -> str:
    if "running low on memory" in text or "OutOfMemoryError" in text:
        return "Ray ended a worker because its node ran out of memory"
    if "node has died" in text or "node was terminated" in text:
        return "its node was lost"
    return "a worker process died: it crashed, or was killed, perhaps for lack of memory"
