"""Keeps one driver's place among the sweeps on a cluster, and holds its pool to what the division allows."""

import dataclasses
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from orchestrator.driver.capacity import Capacity, Shape
from orchestrator.driver.pool import MAX_STARTING, Allowance, Pool, WorkerGroup
from orchestrator.driver.shares.accounts import OTHER_WORK
from orchestrator.driver.shares.division import Allotment, divide
from orchestrator.driver.shares.lag import lag_after
from orchestrator.driver.shares.tenants import Gang, HeldGroup, Occupancy, Release, Tenant, Want

Demand = Sequence[tuple[Shape, int]]  # the shapes and numbers of the trials that could start, in order

# All are in seconds.
RETAKE_AFTER = 3.0  # after other work has ceased to wait, since Ray is slow to show that it holds its room
LONGEST_FIRST_STRETCH = 120.0  # see `may_pause`
SPARE_AFTER = 5.0  # for which a group that no trial needs still counts as used, since a need often returns
UNCLAIMED_AFTER = 15.0  # for which free room is kept for other work that does not take it
OFFER_AGAIN_AFTER = 600.0  # since such work may have been held up only for a while


class Membership:
    """One driver's part in dividing the cluster. Like the pool, it passes from one sweep of a chain to the next.

    Attributes:
        tenant: The latest description of this sweep, which another thread takes to the board.
        occupancy: The latest view of the others.
        allotments: The latest division, by the tenants' keys. It is empty while nobody else is on the cluster.
    """

    def __init__(self, pool: Pool, tenant: Tenant) -> None:
        self.tenant = tenant
        self.occupancy = Occupancy(nodes={})
        self.allotments: dict[str, Allotment] = {}
        self._pool = pool
        self._last_view: Occupancy | None = None
        self._has_news = False
        self._observed_at = time.monotonic()
        self._other_work_waited_at = -math.inf
        self._unclaimed_since: dict[Gang, float] = {}  # of other work that waits although it seems to have room

    @property
    def allotment(self) -> Allotment | None:
        """This sweep's part of the latest division, or None while it is alone."""
        return self.allotments.get(self.tenant.key)

    @property
    def groups_to_give_back(self) -> list[WorkerGroup]:
        """The groups whose room others are waiting for."""
        numbers = self.allotment.give_back if self.allotment else {}
        return [self._pool.groups[number] for number in numbers if number in self._pool.groups]

    def may_pause(self, group: WorkerGroup) -> bool:
        """Tell whether a group's trial may be paused for others.

        A sweep's only group first works for twice as long as it took to start. Otherwise sweeps that arrive one after
        another would spend the cluster on starting groups.
        """
        first_stretch = min(2 * group.start_seconds, LONGEST_FIRST_STRETCH)
        return group.seconds_ready() >= first_stretch or len(self._pool.having("idle", "busy")) > 1

    def introduce(self, sweep: str, priority: float) -> None:
        """Give the name and the priority of the running sweep. A chain changes both, and an update the priority."""
        if (sweep, priority) != (self.tenant.sweep, self.tenant.priority):
            self.tenant = dataclasses.replace(self.tenant, sweep=sweep, priority=priority)
            self._has_news = True

    def observe(self, occupancy: Occupancy) -> None:
        """Take in a new view of the cluster, and add the time since the last to this sweep's lag."""
        if occupancy is self._last_view:  # the board has not been read again
            return
        self._last_view = occupancy
        now = time.monotonic()
        allotment = self.allotment
        lag = 0.0
        if allotment and (occupancy.sweeps or occupancy.waiting_work):
            fraction_held = allotment.held / allotment.share if allotment.share else 1.0
            lag = lag_after(self.tenant.lag, now - self._observed_at, fraction_held)
        self.tenant = dataclasses.replace(self.tenant, lag=lag)
        self.occupancy = self._without_unclaimed_work(occupancy, now)
        if self.occupancy.waiting_work:
            self._other_work_waited_at = now
        self._observed_at = now
        self._has_news = True

    def _without_unclaimed_work(self, occupancy: Occupancy, now: float) -> Occupancy:
        """Leave out other work that has not taken the room which it has long had.

        Such work has a need that the division does not know, such as a label, so the room would stand idle for ever.
        """
        other_work = self.allotments.get(OTHER_WORK)
        has_room = set(other_work.in_free_room if other_work else ())
        unclaimed_since = {}
        waiting = []
        for want in occupancy.waiting_work:
            since = self._unclaimed_since.get(want.gang, now)
            if now - since > OFFER_AGAIN_AFTER:
                since = now
            is_unclaimed = now - since > UNCLAIMED_AFTER
            if is_unclaimed or want.gang in has_room:
                unclaimed_since[want.gang] = since
            if not is_unclaimed:
                waiting.append(want)
        self._unclaimed_since = unclaimed_since
        return dataclasses.replace(occupancy, waiting_work=tuple(waiting))

    def review(self, demand: Demand, capacity: Capacity, can_pause: Callable[[WorkerGroup], bool]) -> None:
        """Describe the pool anew, divide the cluster if anything has changed, and close the idle groups that must go.

        `can_pause` tells whether a busy group's trial can stop soon without losing work. Pausing is up to the caller.
        """
        tenant = self._describe(demand, capacity, can_pause)
        if self._has_news or tenant != self.tenant:
            self.tenant = tenant
            self._has_news = False
            is_shared = self.occupancy.is_shared
            self.allotments = divide([tenant, *self.occupancy.sweeps], self.occupancy) if is_shared else {}
            self._pool.allowance = self._allowance(capacity, demand)
        for group in self.groups_to_give_back:
            if group.state == "idle":
                self._pool.close(group, "other work needed its resources")

    def _describe(self, demand: Demand, capacity: Capacity, can_pause: Callable[[WorkerGroup], bool]) -> Tenant:
        """Return the tenant with the pool's present groups, and with the demand that its idle groups do not meet."""
        idle = self._pool.having("idle")
        unmatched = Counter(group.shape for group in idle)
        wants = []
        for shape, entries in itertools.groupby(demand, key=lambda entry: entry[0]):
            trials = min(sum(count for _, count in entries), max(self._pool.room(shape, capacity), 1))
            matched = min(trials, unmatched[shape])
            unmatched[shape] -= matched
            if trials > matched:
                wants.append(Want(gang=(shape.bundle,) * shape.workers, count=trials - matched))

        groups = []
        for group in self._pool.having("busy"):
            pauses = can_pause(group) and self.may_pause(group)
            groups.append(_held(group, Release.AT_NEXT_SAVE if pauses else Release.AT_TRIAL_END))
        for group in sorted(idle, key=lambda group: group.since):
            is_spare = unmatched[group.shape] > 0 and time.monotonic() - group.since > SPARE_AFTER
            unmatched[group.shape] -= 1
            groups.append(_held(group, Release.SPARE if is_spare else Release.IDLE))
        return dataclasses.replace(
            self.tenant,
            groups=tuple(groups),
            wants=tuple(wants),
            promised=self._still_promised(groups),
            is_new=self.tenant.is_new and not self._pool.has_been_used,
        )

    def _allowance(self, capacity: Capacity, demand: Demand) -> Allowance | None:
        """Return what the pool may start, or None if it has the cluster to itself.

        A group whose room must wait for the end of some trials does not start yet, since Ray would give it any room
        that is made for others meanwhile. It does if it is the sweep's first, or may make an autoscaler add a node.
        """
        has_other_work_just_begun = (
            not self.occupancy.waiting_work and time.monotonic() - self._other_work_waited_at < RETAKE_AFTER
        )
        if has_other_work_just_begun:
            return Allowance(to_start=0, to_keep_starting=MAX_STARTING)
        allotment = self.allotment
        if allotment is None:
            return None
        on_new_nodes = dataclasses.replace(capacity, nodes=()).room(demand[0][0]) if demand else 0
        queued = self._groups_to_queue(on_new_nodes)
        started_early = max(on_new_nodes, 1) if self.tenant.is_new else on_new_nodes
        put_off = max(allotment.awaiting_trials - started_early, 0)
        return Allowance(
            to_start=allotment.new_groups + queued - put_off,
            to_keep_starting=allotment.new_groups + queued,
            nodes=frozenset(allotment.nodes),
            keep_off=frozenset(allotment.keep_off),
        )

    def _groups_to_queue(self, on_new_nodes: int) -> int:
        """Return how many groups may wait in Ray's queue although the division has no room for them.

        They make an autoscaler add the nodes for `on_new_nodes` groups, or get what other work frees while that is
        over its share. None may wait while room is being made for another tenant, since Ray could give it that room.
        """
        others = [allotment for key, allotment in self.allotments.items() if key != self.tenant.key]
        if any(allotment.new_groups for allotment in others):
            return 0
        other_work = self.allotments[OTHER_WORK]
        is_other_work_over_its_share = other_work.held > other_work.share
        return max(on_new_nodes, 1) if is_other_work_over_its_share else on_new_nodes

    def _still_promised(self, groups: Sequence[HeldGroup]) -> int:
        """Return how many groups the last division has allowed, less those of these that have become ready since."""
        if self.allotment is None:
            return len(self._pool.having("starting"))
        newly_ready = {group.number for group in groups} - {group.number for group in self.tenant.groups}
        return max(self.allotment.new_groups - len(newly_ready), 0)


def _held(group: WorkerGroup, release: Release) -> HeldGroup:
    assert group.hardware
    shares_gpus = dict(group.shape.bundle).get("GPU", 1) < 1
    return HeldGroup(
        number=group.number,
        bundle=group.shape.bundle,
        nodes=group.hardware.nodes,
        release=release,
        shared_gpus=group.hardware.device_ids if shares_gpus else (),
    )
