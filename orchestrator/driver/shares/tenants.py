"""Defines what the sweeps on a cluster tell each other, and what they see of other Ray work."""

import enum
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.driver.capacity import Bundle, Node

Gang = tuple[Bundle, ...]  # bundles that are of use only together: the workers of a group, or one task


class Release(enum.IntEnum):
    """How soon a group can be given back without losing work. Lower is sooner."""

    SPARE = 0  # no trial needs it
    IDLE = 1
    AT_NEXT_SAVE = 2
    AT_TRIAL_END = 3


@dataclass(frozen=True, kw_only=True)
class HeldGroup:
    """A worker group that is ready."""

    number: int
    bundle: Bundle
    nodes: tuple[str, ...]  # the id of each worker's node
    release: Release
    shared_gpus: tuple[str, ...] = ()  # the id of each worker's GPU on its node, if it has only a fraction of that

    @property
    def gang(self) -> Gang:
        """The bundles of all its workers."""
        return (self.bundle,) * len(self.nodes)


@dataclass(frozen=True, kw_only=True)
class Want:
    """A number of alike groups, or of other people's tasks, that have no place yet."""

    gang: Gang
    count: int


@dataclass(frozen=True, kw_only=True)
class Tenant:
    """One sweep on the cluster, as its driver describes it to the others.

    Attributes:
        key: A name that no other driver has.
        sweep: The sweep's name.
        job: The id by which users know its Ray job.
        wants: The further groups that it could use now, in the order in which it needs them.
        promised: How many of those its last division has allowed.
        is_new: It has not started any trial yet, so its first group goes before all else.
        lag: How far it has fallen behind its share. See `lag.py`.
    """

    key: str
    sweep: str
    job: str = ""
    priority: float = 1.0
    groups: tuple[HeldGroup, ...] = ()
    wants: tuple[Want, ...] = ()
    promised: int = 0
    is_new: bool = False
    lag: float = 0.0

    @property
    def has_trials_that_pause(self) -> bool:
        """Whether some of its running trials can pause, as its next ones then probably can."""
        return any(group.release is Release.AT_NEXT_SAVE for group in self.groups)

    def groups_in_use(self) -> list[HeldGroup]:
        """Return the groups that a trial needs."""
        return [group for group in self.groups if group.release is not Release.SPARE]

    def wanted_gangs(self) -> Iterator[Gang]:
        """Yield each wanted group, in order."""
        for want in self.wants:
            for _ in range(want.count):
                yield want.gang


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    """Who is on the cluster at one moment, beside the sweep that looks.

    Attributes:
        nodes: The resources of each node that takes work, by its id.
        sweeps: The other sweeps.
        held_by_other_work: What tasks, actors and placement groups of no sweep hold, by node.
        waiting_work: Those that wait for resources.
    """

    nodes: Mapping[str, Node]
    sweeps: Sequence[Tenant] = ()
    held_by_other_work: Mapping[str, Node] = field(default_factory=dict)
    waiting_work: tuple[Want, ...] = ()

    @property
    def is_shared(self) -> bool:
        """Whether anybody else holds or wants anything."""
        return bool(self.sweeps or self.held_by_other_work or self.waiting_work)


class Board(Protocol):
    """The place on a cluster where drivers leave their descriptions for each other."""

    key: str  # this driver's
    ray_job: str  # Ray's id of its job

    def exchange(self, tenant: Tenant) -> Occupancy:
        """Leave this driver's description, and return who else is on the cluster. This may block."""


def total_of(gang: Gang) -> Node:
    """Return the sum of some bundles."""
    total: Node = {}
    for bundle, count in Counter(gang).items():
        for name, amount in bundle:
            total[name] = total.get(name, 0) + amount * count
    return total


def sum_of(nodes: Iterable[Node]) -> Node:
    """Return the sum of each resource over some nodes."""
    total: Node = {}
    for node in nodes:
        for name, amount in node.items():
            total[name] = total.get(name, 0) + amount
    return total
