"""Decides which groups each sweep gives back, and how many it may start.

The division begins with the groups where they are. The tenant that is furthest below its share gets its next group
first, from free room or else from a tenant that would still have more of its own share. That goes on until no tenant
can get another, so a cluster that is divided fairly stays as it is.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.driver.capacity import Bundle
from orchestrator.driver.pool import MAX_STARTING
from orchestrator.driver.shares.accounts import Account, Scale, open_accounts
from orchestrator.driver.shares.node_plan import NodePlan, Placement
from orchestrator.driver.shares.tenants import Gang, Occupancy, Release, Tenant, sum_of

MAX_GROUPS_AHEAD = 2 * MAX_STARTING  # nobody gives groups back for more than a sweep can start soon
NEVER_DISPLACES = float("inf")  # as a fullness


@dataclass(kw_only=True)
class Allotment:
    """What a division means for one tenant.

    Attributes:
        share: The fraction of the cluster that is due to it, and that it wants.
        held: The fraction that it holds and uses now.
        give_back: The numbers of the groups that it must close, each with the key of the tenant that needs its room.
        granted: Those of its wants for which there is room, now or once others have given groups back.
        awaiting_trials: How many of those have no room until some trials end.
        in_free_room: Those of them that need nothing to be given back.
        nodes: The nodes on which its new groups have room.
        keep_off: The nodes that its new groups must leave alone, since they are kept for others' larger bundles.
    """

    share: float
    held: float
    give_back: dict[int, str] = field(default_factory=dict)
    granted: list[Gang] = field(default_factory=list)
    awaiting_trials: int = 0
    in_free_room: list[Gang] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)
    keep_off: set[str] = field(default_factory=set)

    @property
    def new_groups(self) -> int:
        """The number of the granted groups."""
        return len(self.granted)


def divide(sweeps: Sequence[Tenant], occupancy: Occupancy) -> dict[str, Allotment]:
    """Return the allotment of each of these sweeps and of the other work, by the tenant's key."""
    return _Division(sweeps, occupancy).run()


class _Division:
    """The state of one call of `divide`."""

    def __init__(self, sweeps: Sequence[Tenant], occupancy: Occupancy) -> None:
        self._scale = Scale(sum_of(occupancy.nodes.values()))
        self._accounts = open_accounts(sorted(sweeps, key=lambda sweep: sweep.key), occupancy, self._scale)
        self._plan = NodePlan(occupancy, self._accounts.values(), self._scale)
        self._wanted = {key: account.tenant.wanted_gangs() for key, account in self._accounts.items()}
        self._queue: list[tuple[float, str, Gang]] = []
        self._planned_nodes: dict[Bundle, set[str]] = defaultdict(set)
        self._allotments = {
            key: Allotment(share=account.share, held=account.size) for key, account in self._accounts.items()
        }

    def run(self) -> dict[str, Allotment]:
        """Serve the tenants in turn. One whose next group finds no room gets no later group either."""
        for account in self._accounts.values():
            self._queue_next_group(account)
        while self._queue:
            _, key, gang = heapq.heappop(self._queue)
            account = self._accounts[key]
            placement = self._find_room(account, gang)
            if placement:
                self._grant(account, gang, placement)
                self._queue_next_group(account)
        for key, account in self._accounts.items():
            self._allotments[key].granted = account.granted
            self._allotments[key].keep_off = self._nodes_kept_for_others(account)
        return self._allotments

    def _queue_next_group(self, account: Account) -> None:
        key = account.tenant.key
        gang = next(self._wanted[key], None)
        if gang is not None:
            heapq.heappush(self._queue, (account.fullness_of_next(self._scale.size_of_gang(gang)), key, gang))

    def _find_room(self, account: Account, gang: Gang) -> Placement | None:
        may_displace = not account.has_lost_a_group and len(account.granted) < MAX_GROUPS_AHEAD
        fullness = account.fullness_of_next(self._scale.size_of_gang(gang)) if may_displace else NEVER_DISPLACES
        return self._plan.place(gang, account, fullness)

    def _grant(self, account: Account, gang: Gang, placement: Placement) -> None:
        """Give a tenant the room that has been found, and tell the tenants that it displaces.

        Trials that can pause go on for as long as the room must wait for others that cannot.
        """
        key = account.tenant.key
        account.size += self._scale.size_of_gang(gang)
        account.granted.append(gang)
        allotment = self._allotments[key]
        allotment.nodes.update(placement.nodes)
        for bundle, node_id in zip(gang, placement.nodes, strict=True):
            self._planned_nodes[bundle].add(node_id)
        for holding, group in placement.displaced:
            if holding.size:
                holding.account.has_lost_a_group = True
            owner = holding.account.tenant
            can_leave_last = group.release is not Release.AT_TRIAL_END and owner.has_trials_that_pause
            may_go_on_for_now = placement.awaits_trials and can_leave_last
            if not may_go_on_for_now:
                self._allotments[owner.key].give_back[group.number] = key
        if placement.awaits_trials:
            allotment.awaiting_trials += 1
        elif not placement.displaced:
            allotment.in_free_room.append(gang)

    def _nodes_kept_for_others(self, account: Account) -> set[str]:
        """Return the nodes with room for a bundle that a group of this tenant's would break up."""
        if not account.granted:
            return set()
        own_bundle = dict(account.granted[0][0])
        kept: set[str] = set()
        for bundle, nodes in self._planned_nodes.items():
            is_larger = any(amount > own_bundle.get(name, 0) for name, amount in bundle)
            if is_larger:
                kept |= nodes
        return kept - self._allotments[account.tenant.key].nodes
