"""Finds room on the nodes for a wanted group, if need be in place of groups of tenants that have more than their due.

The plan only decides which groups are given back, and whether a new one can be placed. Ray chooses its nodes.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.driver.capacity import ROUNDING_SLACK, Bundle, Node, bundles_that_fit
from orchestrator.driver.shares.accounts import Account, Scale
from orchestrator.driver.shares.tenants import Gang, HeldGroup, Occupancy, Release


@dataclass(kw_only=True, eq=False)
class Holding:
    """All of one tenant's groups of one size. They are alike in the division, apart from where they are."""

    account: Account
    size: float  # of each. It is 0 for spare groups, which do not count in the account
    groups: dict[int, HeldGroup] = field(default_factory=dict)  # those that have not been displaced, by number

    def fullness(self) -> float:
        """Return the fullness that a wanted group must be below to take the room of one of these."""
        if not self.size:
            return math.inf
        if self.account.granted:  # a tenant that is due more groups gives none back
            return -math.inf
        return self.account.fullness_of_last(self.size)


class Resident(NamedTuple):
    """A group that is on the nodes now."""

    holding: Holding
    group: HeldGroup

    def reluctance(self) -> tuple[float, Release, int]:
        """Return a sort key that puts first the groups that are best given back."""
        return -self.holding.fullness(), self.group.release, -self.group.number


class Request(NamedTuple):
    """One bundle of a tenant's wanted group, with that group's fullness."""

    bundle: Bundle
    account: Account
    fullness: float

    def outranks(self, holding: Holding) -> bool:
        """Tell whether it may displace one of these groups. Of its own tenant's, it may displace only spare ones."""
        if holding.account is self.account and holding.size:
            return False
        return holding.fullness() > self.fullness


class Placement(NamedTuple):
    """The room that has been found for a gang."""

    nodes: list[str]  # of each bundle
    displaced: list[Resident]


class NodePlan:
    """What is free on each node, and who is on it, once the placements so far have been carried out."""

    def __init__(self, occupancy: Occupancy, accounts: Iterable[Account], scale: Scale) -> None:
        self._scale = scale
        self._free = {node_id: dict(resources) for node_id, resources in occupancy.nodes.items()}
        self._holdings: list[Holding] = []
        for node_id, held in occupancy.held_by_other_work.items():
            self._add(node_id, tuple(held.items()), times=-1)
        for account in accounts:
            self._settle(account)

    def _settle(self, account: Account) -> None:
        """Put a tenant's groups on their nodes."""
        holdings: dict[float, Holding] = {}
        for group in account.tenant.groups:
            size = 0.0 if group.release is Release.SPARE else self._scale.size_of_gang(group.gang)
            if size not in holdings:
                holdings[size] = Holding(account=account, size=size)
            holdings[size].groups[group.number] = group
            for node_id in group.nodes:
                self._add(node_id, group.bundle, times=-1)
        self._holdings += holdings.values()

    def place(self, gang: Gang, account: Account, fullness: float) -> Placement | None:
        """Take room for a tenant's gang, displacing only groups whose fullness is above the given one.

        If there is no such room, return None and leave the plan as it was.
        """
        placement = Placement(nodes=[], displaced=[])
        with contextlib.ExitStack() as undo:
            for bundle in gang:
                node_id = self._node_with_room(bundle)
                if node_id is None:
                    request = Request(bundle=bundle, account=account, fullness=fullness)
                    residents = self._outranked_by_node(request)
                    node_id = self._node_to_clear(request, residents)
                    if node_id is None:
                        return None
                    placement.displaced.extend(self._clear(node_id, request, residents[node_id], undo))
                placement.nodes.append(node_id)
                self._add(node_id, bundle, times=-1)
                undo.callback(self._add, node_id, bundle, times=1)
            undo.pop_all()
        return placement

    def _node_with_room(self, bundle: Bundle) -> str | None:
        """Return the fullest node that has room for a bundle, which leaves whole nodes for larger ones."""
        name, amount = max(bundle, key=lambda entry: self._scale.size_of(dict([entry])))
        candidates = sorted(
            (free[name], node_id)
            for node_id, free in self._free.items()
            if free.get(name, 0) + ROUNDING_SLACK >= amount
        )
        return next((node_id for _, node_id in candidates if self._has_room(node_id, bundle)), None)

    def _outranked_by_node(self, request: Request) -> dict[str, list[Resident]]:
        """Return the groups that a request may displace, by each node that they are on."""
        residents = defaultdict(list)
        for holding in filter(request.outranks, self._holdings):
            for group in holding.groups.values():
                for node_id in self._free.keys() & group.nodes:
                    residents[node_id].append(Resident(holding=holding, group=group))
        return residents

    def _node_to_clear(self, request: Request, residents: dict[str, list[Resident]]) -> str | None:
        """Return the best node on which displacing some of these groups makes room, or None if there is none.

        The node that lacks the least comes first, so that one which has been partly cleared is chosen again.
        """
        ranked = []
        for node_id, here in residents.items():
            lack = self._lack(node_id, request.bundle)
            if _holds_enough(here, node_id, lack):
                ranked.append((self._scale.size_of(lack), min(map(Resident.reluctance, here)), node_id))
        for *_, node_id in sorted(ranked):
            with contextlib.ExitStack() as undo:
                self._clear(node_id, request, residents[node_id], undo)
                if self._has_room(node_id, request.bundle):
                    return node_id
        return None

    def _clear(
        self, node_id: str, request: Request, residents: list[Resident], undo: contextlib.ExitStack
    ) -> list[Resident]:
        """Displace groups from a node until a bundle fits or no more may go, and return them. `undo` puts them back."""
        displaced: list[Resident] = []
        while lack := self._lack(node_id, request.bundle):
            candidates = [
                resident
                for resident in residents
                if resident not in displaced
                and request.outranks(resident.holding)
                and any(name in lack for name, _ in resident.group.bundle)
            ]
            if not candidates:
                break
            displaced.append(min(candidates, key=Resident.reluctance))
            self._displace(displaced[-1], undo)
        return displaced

    def _displace(self, resident: Resident, undo: contextlib.ExitStack) -> None:
        """Take a group off its nodes and out of its account. `undo` puts it back."""
        holding, group = resident
        del holding.groups[group.number]
        undo.callback(holding.groups.update, {group.number: group})
        undo.callback(setattr, holding.account, "size", holding.account.size)
        holding.account.size -= holding.size
        for node_id in group.nodes:
            self._add(node_id, group.bundle, times=1)
            undo.callback(self._add, node_id, group.bundle, times=-1)

    def _has_room(self, node_id: str, bundle: Bundle) -> bool:
        return bundles_that_fit(self._free[node_id], bundle) > 0

    def _lack(self, node_id: str, bundle: Bundle) -> Node:
        """Return how much more of each resource a node needs for a bundle, without those of which it has enough."""
        free = self._free[node_id]
        shortfalls = {name: amount - free.get(name, 0) for name, amount in bundle}
        return {name: shortfall for name, shortfall in shortfalls.items() if shortfall > ROUNDING_SLACK}

    def _add(self, node_id: str, bundle: Bundle, times: int) -> None:
        """Add a multiple of a bundle to what is free on a node, unless that node has gone."""
        free = self._free.get(node_id)
        if free is None:
            return
        for name, amount in bundle:
            free[name] = free.get(name, 0) + times * amount


def _holds_enough(residents: list[Resident], node_id: str, lack: Node) -> bool:
    """Tell whether these groups together hold at least what a node lacks."""
    held: Node = defaultdict(float)
    for _, group in residents:
        workers_here = group.nodes.count(node_id)
        for name, amount in group.bundle:
            held[name] += workers_here * amount
    return all(held[name] + ROUNDING_SLACK >= amount for name, amount in lack.items())
