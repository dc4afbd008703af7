"""Defines the actor between the driver and the worker groups. It also holds the results for Tune's trials.

A worker group is the set of ranks that run one trial at a time, and is known by its number. A Peer describes one rank
to the others: its node, its address and its devices. A notice is what the driver asks of an attempt between reports.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup

from orchestrator.cluster.hooks import queries
from orchestrator.core.assignment import Assignment
from orchestrator.core.messages import Answer, AttemptEnded, GroupClosed, GroupEvent, GroupReady, Notice, Posted

if TYPE_CHECKING:
    from orchestrator.cluster.tune_trainable import TuneResult
    from orchestrator.worker.process_group import Peer

PING_TIMEOUT = 5.0
Item = TypeVar("Item")


class _Queue(asyncio.Queue, Generic[Item]):
    async def get_all(self) -> list[Item]:
        """Wait for an item, and return it with all that are queued behind it."""
        items = [await self.get()]
        while not self.empty():
            items.append(self.get_nowait())
        return items


@dataclass
class _Channel:
    """What the mailbox knows of one worker group. Whoever changes a field that others wait for calls `wake_waiters`."""

    peers: dict[int, "Peer"] = field(default_factory=dict)  # by rank
    workers: list[ActorHandle] = field(default_factory=list)
    controller: "ActorHandle | None" = None  # of its Train run
    placement: PlacementGroup | None = None
    ready_ranks: int = 0
    assignment_count: int = 0
    assignment: Assignment | None = None  # the latest
    answer: Answer | None = None
    notice: Notice | None = None
    grace_ends: float = 0.0  # on the monotonic clock. Until then, the group is not closed while it is idle
    closed: bool = False
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake_waiters(self) -> None:
        """Let all callers of `wait_until` test their conditions again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait_until(self, condition: Callable[[], object]) -> bool:
        """Wait until the condition holds and return True, or until the group is closed and return False."""
        while not self.closed and not condition():
            await self._changed.wait()
        return not self.closed

    def end_run(self) -> None:
        """End the group's Train run, and free what it holds or waits for.

        A controller that is still starting its workers hears no abort, and would first take the room that it waits for.
        """
        if self.controller and self.placement and not self.ready_ranks:
            ray.util.remove_placement_group(self.placement)
            ray.kill(self.controller)
        elif self.controller:
            self.controller.abort.remote()
        self.controller = None
        self.placement = None

    async def are_all_workers_alive(self) -> bool:
        pings = [queries.ping(worker) for worker in self.workers]
        try:
            await asyncio.wait_for(asyncio.gather(*pings), PING_TIMEOUT)
        except (ray.exceptions.RayError, TimeoutError):
            return False
        return True


class Mailbox:
    """An async actor in which each side leaves messages, and waits for those of the other side."""

    def __init__(self) -> None:
        self._channels: dict[int, _Channel] = defaultdict(_Channel)  # by group
        self._events: _Queue[GroupEvent] = _Queue()  # for the driver
        self._tune_results: dict[str, _Queue[TuneResult]] = defaultdict(_Queue)  # by the attempt's name

    # Called by a group's processes. Each of these methods returns None once the group is closed.

    async def register_run(self, group: int, controller: ActorHandle, placement: PlacementGroup | None) -> None:
        """Note the controller of a group's Train run, and its placement group if it has one by now.

        If the group has been closed already, that run is ended.
        """
        channel = self._channels[group]
        channel.controller = controller
        channel.placement = placement or channel.placement  # the two calls may overtake each other
        if channel.closed:
            channel.end_run()

    async def join(self, group: int, rank: int, size: int, worker: ActorHandle, peer: "Peer") -> "list[Peer] | None":
        """Wait until all `size` ranks have joined, and return their peers in the order of the ranks."""
        channel = self._channels[group]
        channel.peers[rank] = peer
        channel.workers.append(worker)
        channel.wake_waiters()
        if not await channel.wait_until(lambda: len(channel.peers) == size):
            return None
        return [channel.peers[index] for index in range(size)]

    async def take(
        self, group: int, taken: int, news: GroupReady | Posted | None = None, grace: float = 0.0
    ) -> Assignment | None:
        """Wait for a rank's next assignment and return it, or return None once the group is closed.

        Args:
            group: The number of the rank's group.
            taken: How many assignments the rank has had so far.
            news: What the rank tells the driver in the same call: that it is ready, or how its last attempt ended.
                The driver gets one GroupReady, when all ranks have sent theirs.
            grace: The seconds that the rank needs before it is killed, unless it gets another assignment.
        """
        channel = self._channels[group]
        if grace:
            channel.grace_ends = time.monotonic() + grace
        if isinstance(news, Posted):
            await self.post(group, news)
        elif news:  # a GroupReady
            channel.ready_ranks += 1
            if channel.ready_ranks == len(channel.peers) and not channel.closed:
                self._events.put_nowait(news)
        if not await channel.wait_until(lambda: channel.assignment_count > taken):
            return None
        return channel.assignment

    async def post(self, group: int, posted: Posted) -> Answer | None:
        """Pass messages on to the driver, and return its answer if the last message waits for one.

        If an attempt ends with its group broken, the workers are pinged first, so that the driver learns whether one
        of them has died.
        """
        channel = self._channels[group]
        last = posted.messages[-1]
        if isinstance(last, AttemptEnded) and last.group_broken and not await channel.are_all_workers_alive():
            last.lost = "a worker process died"
        if not channel.closed:
            self._events.put_nowait(posted)
        if not posted.waits:
            return None
        channel.answer = None
        if not await channel.wait_until(lambda: channel.answer):
            return None
        return channel.answer

    async def listen(self, group: int, known: Notice | None) -> Notice | None:
        """Wait until the group's notice differs from `known`, the last that the caller has seen, and return it."""
        channel = self._channels[group]
        if not await channel.wait_until(lambda: channel.notice != known):
            return None
        return channel.notice

    # Called by the driver

    async def receive(self) -> list[GroupEvent]:
        """Wait for an event from any group, and return all that have come."""
        return await self._events.get_all()

    async def assign(self, group: int, assignment: Assignment) -> None:
        """Give a group its next assignment."""
        channel = self._channels[group]
        channel.assignment = assignment
        channel.assignment_count += 1
        channel.grace_ends = 0.0
        channel.wake_waiters()

    async def answer(self, group: int, answer: Answer) -> None:
        """Answer the message on which a group waits."""
        channel = self._channels[group]
        channel.answer = answer
        channel.wake_waiters()

    async def notify(self, group: int, notice: Notice) -> None:
        """Give a group a notice.

        It is merged with an earlier notice for the same attempt, since calls may overtake each other. `forks` are the
        steps at which the attempt is to save for other trials, and those add up.
        """
        channel = self._channels[group]
        known = channel.notice
        if known and known.attempt_id == notice.attempt_id:
            notice = Notice(
                attempt_id=known.attempt_id,
                action=notice.action or known.action,  # CONTINUE is false, so it never undoes a stop or a pause
                forks=notice.forks | known.forks,
                loan=max(notice.loan, known.loan),
            )
        channel.notice = notice
        channel.wake_waiters()

    async def peers(self, group: int) -> "dict[int, Peer]":
        """Return the peers that have joined a group, by rank."""
        return self._channels[group].peers

    async def close(self, event: GroupClosed) -> None:
        """End a group's processes, and send `event` to the driver as its last event. A second call does nothing."""
        channel = self._channels[event.group]
        grace_left = channel.grace_ends - time.monotonic()
        if grace_left > 0:
            await asyncio.sleep(grace_left)
        if channel.closed:
            return
        self._events.put_nowait(event)
        for worker in channel.workers:
            with contextlib.suppress(ValueError, ray.exceptions.RayError):
                ray.kill(worker)
        channel.end_run()
        channel.closed = True
        channel.assignment = None
        channel.workers = []
        channel.wake_waiters()

    # Called by Tune

    async def publish(self, results: "list[tuple[str, list[TuneResult]]]") -> None:
        """Leave results for the actors of Tune's trials. Each list comes with the name of its attempt."""
        for attempt_name, attempt_results in results:
            for result in attempt_results:
                self._tune_results[attempt_name].put_nowait(result)

    async def collect(self, attempt_name: str) -> "list[TuneResult]":
        """Wait until an attempt has a result, and then remove and return all its results."""
        results = await self._tune_results[attempt_name].get_all()
        del self._tune_results[attempt_name]
        return results
