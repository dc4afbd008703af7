"""Finds room on the nodes for a wanted group, if need be in place of groups of tenants that have more than their due.

The plan only decides which groups are given back, and whether a new one can be placed. Ray chooses its nodes.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.driver.capacity import ROUNDING_SLACK, Bundle, Node
from orchestrator.driver.shares.accounts import NOTHING, Account, Scale
from orchestrator.driver.shares.free_room import FreeRoom
from orchestrator.driver.shares.tenants import Gang, HeldGroup, Occupancy, Release


@dataclass(kw_only=True, eq=False)
class Holding:
    """All of one tenant's groups of one shape. They are alike in the division, apart from where they are."""

    account: Account
    bundle: Node
    size: float  # of each. It is 0 for spare groups, which do not count in the account
    groups: dict[int, HeldGroup] = field(default_factory=dict)  # those that have not been displaced, by number

    def fullness(self) -> float:
        """Return the fullness that a wanted group must be below to take the room of one of these."""
        if not self.size:
            return math.inf
        if self.account.granted:  # a tenant that is due more groups gives none back
            return -math.inf
        return self.account.fullness_of_last(self.size)

    def candidates_for(self, bundle: Bundle) -> list[HeldGroup]:
        """Return the groups that might make room for a bundle. If any one would, that is only the first to be free."""
        groups = list(self.groups.values())
        if groups and all(self.bundle.get(name, 0) >= amount for name, amount in bundle):
            return [min(groups, key=lambda group: (group.release, -group.number))]
        return groups


class Resident(NamedTuple):
    """A group that is on the nodes now."""

    holding: Holding
    group: HeldGroup


class Request(NamedTuple):
    """One bundle of a tenant's wanted group.

    Attributes:
        fullness: That of the wanted group.
        is_in_a_hurry: It takes the room that is free soonest, and not that of the tenant which is furthest over its
            share. A sweep's first group does, and so does one whose room is pieced together and stands idle meanwhile.
    """

    bundle: Bundle
    account: Account
    fullness: float
    is_in_a_hurry: bool = False

    def outranks(self, holding: Holding) -> bool:
        """Tell whether it may displace one of these groups. Of its own tenant's, it may displace only spare ones."""
        if holding.account is self.account and holding.size:
            return False
        return holding.fullness() > self.fullness

    def reluctance(self, resident: Resident) -> tuple[int, float, Release, int]:
        """Return a sort key that puts first the groups that it had best displace."""
        release = resident.group.release
        return release if self.is_in_a_hurry else 0, -resident.holding.fullness(), release, -resident.group.number


class Placement(NamedTuple):
    """The room that has been found for a gang."""

    nodes: list[str]  # of each bundle
    displaced: list[Resident]
    awaits_trials: bool  # it is not free until some trials end that cannot pause


class NodePlan:
    """What is free on each node, and who is on it, once the placements so far have been carried out."""

    def __init__(self, occupancy: Occupancy, accounts: Iterable[Account], scale: Scale) -> None:
        self._scale = scale
        self._room = FreeRoom(occupancy, scale)
        self._holdings: list[Holding] = []
        for account in accounts:
            self._settle(account)

    def _settle(self, account: Account) -> None:
        """Put a tenant's groups on their nodes."""
        holdings: dict[tuple[Bundle, float], Holding] = {}
        for group in account.tenant.groups:
            size = 0.0 if group.release is Release.SPARE else self._scale.size_of_gang(group.gang)
            if (group.bundle, size) not in holdings:
                holdings[group.bundle, size] = Holding(account=account, bundle=dict(group.bundle), size=size)
            holdings[group.bundle, size].groups[group.number] = group
            self._room.add_group(group, times=1)
        self._holdings += holdings.values()

    def place(self, gang: Gang, account: Account, fullness: float) -> Placement | None:
        """Take room for a tenant's gang, displacing only groups whose fullness is above the given one.

        If there is no such room, return None and leave the plan as it was.
        """
        nodes: list[str] = []
        displaced: list[Resident] = []
        with contextlib.ExitStack() as undo:
            for bundle in gang:
                node_id = self._room.node_with_room(bundle)
                if node_id is None:
                    request = self._request(gang, bundle, account, fullness)
                    residents = self._outranked_by_node(request)
                    node_id = self._node_to_clear(request, residents)
                    if node_id is None:
                        return None
                    displaced += self._clear(node_id, request, residents[node_id], undo)
                nodes.append(node_id)
                self._room.add_bundle(node_id, bundle, times=1)
                undo.callback(self._room.add_bundle, node_id, bundle, times=-1)
            undo.pop_all()
        for _, group in displaced:
            if group.release is Release.AT_TRIAL_END:
                self._room.await_group(group)
        awaits_trials = any(map(self._room.is_awaited, nodes, gang))
        return Placement(nodes=nodes, displaced=displaced, awaits_trials=awaits_trials)

    def _request(self, gang: Gang, bundle: Bundle, account: Account, fullness: float) -> Request:
        request = Request(bundle=bundle, account=account, fullness=fullness)
        size = self._scale.size_of_gang(gang)
        is_pieced_together = any(0 < holding.size < size and request.outranks(holding) for holding in self._holdings)
        return request._replace(is_in_a_hurry=is_pieced_together or account.size < NOTHING)

    def _outranked_by_node(self, request: Request) -> dict[str, list[Resident]]:
        """Return the groups that a request may displace, by each node that they are on."""
        residents = defaultdict(list)
        for holding in filter(request.outranks, self._holdings):
            for group in holding.candidates_for(request.bundle):
                for node_id in filter(self._room.has_node, set(group.nodes)):
                    residents[node_id].append(Resident(holding=holding, group=group))
        return residents

    def _node_to_clear(self, request: Request, residents: dict[str, list[Resident]]) -> str | None:
        """Return the best node on which displacing some of these groups makes room, or None if there is none.

        In a hurry, the nodes that are free soonest come first. Among those it is the one that lacks the least, so that
        a node which has been partly cleared is chosen again.
        """
        ranked = []
        for node_id, here in residents.items():
            lack = self._room.lack(node_id, request.bundle)
            release = _release_that_frees(lack, here, node_id)
            if release is not None:
                wait = release if request.is_in_a_hurry else 0
                ranked.append((wait, self._scale.size_of(lack), min(map(request.reluctance, here)), node_id))
        for *_, node_id in sorted(ranked):
            with contextlib.ExitStack() as undo:
                self._clear(node_id, request, residents[node_id], undo)
                if not self._room.lack(node_id, request.bundle):
                    return node_id
        return None

    def _clear(
        self, node_id: str, request: Request, residents: list[Resident], undo: contextlib.ExitStack
    ) -> list[Resident]:
        """Displace groups from a node until a bundle fits or no more may go, and return them. `undo` puts them back."""
        displaced: list[Resident] = []
        while lack := self._room.lack(node_id, request.bundle):
            candidates = [
                resident
                for resident in residents
                if resident not in displaced
                and request.outranks(resident.holding)
                and any(name in lack for name, _ in resident.group.bundle)
            ]
            if not candidates:
                break
            candidates.sort(key=request.reluctance)
            displaced.append(min(candidates, key=lambda resident: self._room.use_of_gpu_under(resident.group, node_id)))
            self._displace(displaced[-1], undo)
        return displaced

    def _displace(self, resident: Resident, undo: contextlib.ExitStack) -> None:
        """Take a group off its nodes and out of its account. `undo` puts it back."""
        holding, group = resident
        del holding.groups[group.number]
        undo.callback(holding.groups.update, {group.number: group})
        undo.callback(setattr, holding.account, "size", holding.account.size)
        holding.account.size -= holding.size
        self._room.add_group(group, times=-1)
        undo.callback(self._room.add_group, group, times=1)


def _release_that_frees(lack: Node, residents: list[Resident], node_id: str) -> Release | None:
    """Return how soon some of these groups could free what a node lacks, or None if all of them hold too little."""
    missing = dict(lack)
    for _, group in sorted(residents, key=lambda resident: resident.group.release):
        workers_here = group.nodes.count(node_id)
        for name, amount in group.bundle:
            if name in missing:
                missing[name] -= workers_here * amount
        if max(missing.values(), default=0) <= ROUNDING_SLACK:
            return group.release
    return None
