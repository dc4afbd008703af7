"""The actor through which the driver, Tune's trials and the warm groups talk."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import ray

Event = dict[str, Any]
PING_TIMEOUT = 5.0


@dataclass
class _Group:
    members: dict[int, dict[str, Any]] = field(default_factory=dict)
    workers: list[Any] = field(default_factory=list)
    controller: Any = None
    ready: list[dict[str, Any]] = field(default_factory=list)
    taken: int = 0  # how many assignments it has been given
    assignment: bytes | None = None
    ticket: str | None = None
    events: list[Event] = field(default_factory=list)
    answer: Any = None
    notice: tuple[str, int] | None = None
    closed: str | None = None  # why
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def until(self, condition: Any) -> None:
        while not (condition() or self.closed):
            await self.changed.wait()


class Mailbox:
    """Assignments pass through as bytes, so this process imports nothing of a recipe."""

    def __init__(self) -> None:
        self.groups: dict[int, _Group] = defaultdict(_Group)

    # Called by a group's processes

    async def enlist_controller(self, number: int, controller: Any) -> None:
        self.groups[number].controller = controller
        if self.groups[number].closed:
            controller.abort.remote()

    async def join(self, number: int, rank: int, size: int, worker: Any, facts: dict[str, Any]) -> list[Any] | None:
        """Every member's facts, once all have come."""
        group = self.groups[number]
        group.members[rank] = facts
        group.workers.append(worker)
        group.wake()
        await group.until(lambda: len(group.members) == size)
        return None if group.closed else [group.members[index] for index in range(size)]

    async def take(self, number: int, count: int, facts: dict[str, Any] | None = None) -> bytes | None:
        """The assignment after the first `count`, or None when the group is to end."""
        group = self.groups[number]
        if facts:
            group.ready.append(facts)
            group.wake()
        await group.until(lambda: group.taken > count)
        return None if group.closed else group.assignment

    async def post(self, number: int, ticket: str, events: list[Event]) -> Any:
        """When the last event asks for an answer, this waits for it."""
        group = self.groups[number]
        if events[-1].get("broken") and not await self._all_alive(group):
            events[-1]["lost"] = "a worker process died"
        if group.ticket == ticket:
            group.events += events
            group.answer = None if events[-1].get("asks") else group.answer
            group.wake()
        if events[-1].get("asks"):
            await group.until(lambda: group.answer is not None)
            return group.answer
        return None

    async def listen(self, number: int, known: Any) -> Any:
        group = self.groups[number]
        await group.until(lambda: group.notice != known)
        return "closed" if group.closed else group.notice

    async def _all_alive(self, group: _Group) -> bool:
        try:
            await asyncio.wait_for(asyncio.gather(*(x.__ray_ready__.remote() for x in group.workers)), PING_TIMEOUT)
        except (ray.exceptions.RayError, TimeoutError):
            return False
        return True

    # Called by Tune's trials

    async def collect(self, number: int, ticket: str) -> list[Event]:
        group = self.groups[number]
        await group.until(lambda: group.ticket == ticket and group.events)
        events, group.events = group.events, []
        return (events if group.ticket == ticket else []) or [{"kind": "end", "broken": True, "lost": group.closed}]

    # Called by the driver

    async def readiness(self, number: int, size: int) -> dict[str, Any] | None:
        group = self.groups[number]
        await group.until(lambda: len(group.ready) == size)
        return None if group.closed else group.ready[0]

    async def assign(self, number: int, ticket: str, assignment: bytes) -> None:
        """Not through Tune's config, which Tune writes to disk: an assignment may hold secrets."""
        group = self.groups[number]
        group.assignment, group.ticket, group.events = assignment, ticket, []
        group.taken += 1
        group.wake()

    async def answer(self, number: int, answer: Any) -> None:
        self.groups[number].answer = answer
        self.groups[number].wake()

    async def notify(self, number: int, ticket: str, action: int) -> None:
        self.groups[number].notice = ticket, action
        self.groups[number].wake()

    async def close(self, number: int, reason: str) -> None:
        """fit() in a thread has no abort, so the group is ended through the handles that it registered.

        Aborting the controller also withdraws the request for nodes of a group that was never placed.
        """
        group = self.groups[number]
        if not group.closed:
            group.closed, group.assignment = reason, None
            group.wake()
            for worker in group.workers:
                with contextlib.suppress(ValueError, ray.exceptions.RayError):
                    ray.kill(worker)
            if group.controller:
                group.controller.abort.remote()
            group.workers, group.controller = [], None
