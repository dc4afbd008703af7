"""The actor between the driver and the worker groups. It also holds the results that Tune's trials have yet to take."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import ray

from orchestrator.cluster import hooks
from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import Answer, AttemptEnded, GroupClosed, GroupEvent, GroupReady, Notice, Posted

PING_TIMEOUT = 5.0
Item = TypeVar("Item")


class _Queue(asyncio.Queue, Generic[Item]):
    async def get_all(self) -> list[Item]:
        return [await self.get(), *(self.get_nowait() for _ in range(self.qsize()))]


@dataclass
class _Channel:
    """To one worker group."""

    peers: dict[int, Any] = field(default_factory=dict)
    workers: list[Any] = field(default_factory=list)
    controller: Any = None
    ready: int = 0
    assigned: int = 0
    assignment: Assignment | None = None
    answer: Answer | None = None
    notice: Notice | None = None
    closed: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def update(self, **fields: Any) -> None:
        vars(self).update(fields)
        self.changed.set()
        self.changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> bool:
        """False if the group was closed."""
        while not (self.closed or condition()):
            await self.changed.wait()
        return not self.closed


class Mailbox:
    def __init__(self) -> None:
        self._channels: dict[int, _Channel] = defaultdict(_Channel)
        self._events: _Queue[GroupEvent] = _Queue()
        self._results: dict[str, _Queue[Any]] = defaultdict(_Queue)

    # Called by a group's processes. Each gives None once the group is closed.

    async def enlist(self, group: int, controller: Any) -> None:
        self._channels[group].controller = controller
        if self._channels[group].closed:
            controller.abort.remote()

    async def join(self, group: int, rank: int, size: int, worker: Any, peer: Item) -> list[Item] | None:
        """Every rank's `peer`, once all have come."""
        channel = self._channels[group]
        channel.update(peers=channel.peers | {rank: peer}, workers=[*channel.workers, worker])
        together = await channel.until(lambda: len(channel.peers) == size)
        return [channel.peers[index] for index in range(size)] if together else None

    async def take(self, group: int, count: int, news: GroupReady | Posted | None = None) -> Assignment | None:
        """The assignment after the first `count`. A rank says here that it is ready, or how its last attempt ended."""
        channel = self._channels[group]
        if isinstance(news, Posted):
            await self.post(group, news)
        elif news:
            channel.ready += 1
            if channel.ready == len(channel.peers) and not channel.closed:
                self._events.put_nowait(news)
        return channel.assignment if await channel.until(lambda: channel.assigned > count) else None

    async def post(self, group: int, posted: Posted) -> Answer | None:
        """When the last message waits for an answer, so does this."""
        channel, last = self._channels[group], posted.messages[-1]
        if isinstance(last, AttemptEnded) and last.group_broken and not await self._all_alive(channel):
            last.lost = "a worker process died"
        if not channel.closed:
            self._events.put_nowait(posted)
        if not posted.waits:
            return None
        channel.answer = None
        return channel.answer if await channel.until(lambda: channel.answer) else None

    async def listen(self, group: int, known: Notice | None) -> Notice | None:
        channel = self._channels[group]
        return channel.notice if await channel.until(lambda: channel.notice != known) else None

    async def _all_alive(self, channel: _Channel) -> bool:
        try:
            await asyncio.wait_for(asyncio.gather(*(hooks.ping(x) for x in channel.workers)), PING_TIMEOUT)
        except (ray.exceptions.RayError, TimeoutError):
            return False
        return True

    # Called by the driver

    async def receive(self) -> list[GroupEvent]:
        return await self._events.get_all()

    async def assign(self, group: int, assignment: Assignment) -> None:
        self._channels[group].update(assignment=assignment, assigned=self._channels[group].assigned + 1)

    async def answer(self, group: int, answer: Answer) -> None:
        self._channels[group].update(answer=answer)

    async def notify(self, group: int, notice: Notice) -> None:
        """One that overtakes another for the same attempt must not undo it."""
        if (known := self._channels[group].notice) and known.attempt_id == notice.attempt_id:
            notice = Notice(known.attempt_id, notice.action or known.action, notice.forks | known.forks)
        self._channels[group].update(notice=notice)

    async def peers(self, group: int) -> dict[int, Any]:
        return self._channels[group].peers

    async def close(self, event: GroupClosed) -> None:
        """Aborting the controller also withdraws the request for nodes of a group that was never placed."""
        channel = self._channels[event.group]
        if not channel.closed:
            self._events.put_nowait(event)
            for worker in channel.workers:
                with contextlib.suppress(ValueError, ray.exceptions.RayError):
                    ray.kill(worker)
            if channel.controller:
                channel.controller.abort.remote()
            channel.update(closed=True, assignment=None, workers=[], controller=None)

    # Called by Tune

    async def publish(self, results: list[tuple[str, list[Any]]]) -> None:
        for attempt, items in results:
            for item in items:
                self._results[attempt].put_nowait(item)

    async def collect(self, attempt: str) -> list[Any]:
        results = await self._results[attempt].get_all()
        del self._results[attempt]
        return results
