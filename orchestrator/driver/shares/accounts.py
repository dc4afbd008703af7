"""Measures each tenant against its fair share, while a division gives it groups and takes groups away.

A group's fullness is how much of its share the tenant has used with that group: about 1 for the last group that is due
to it. Room goes to the group with the lowest fullness.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.driver.capacity import COUNTED, Node
from orchestrator.driver.shares.entitlement import Appetite, entitlements
from orchestrator.driver.shares.tenants import Gang, Occupancy, Tenant, sum_of, total_of

OTHER_WORK = ""  # the key of the tenant that stands for all Ray work of no sweep
DIVIDED_RESOURCES = (*COUNTED, "memory")
HOLDER_ADVANTAGE = 0.05  # in fullness. A group changes hands only for a larger gain, so it does not go back and forth
MAX_CATCH_UP = 0.25  # the most by which a lag moves the fullness of any group but a tenant's first
NOTHING = 1e-9  # a size below this is an error of rounding


class Scale:
    """Gives the size of some resources: the largest fraction that they are of any of the cluster's."""

    def __init__(self, totals: Node) -> None:
        self._totals = {name: totals[name] for name in DIVIDED_RESOURCES if totals.get(name)}
        self._gang_sizes: dict[Gang, float] = {}

    def size_of(self, resources: Node) -> float:
        """Return the size of these amounts."""
        return max((resources.get(name, 0) / total for name, total in self._totals.items()), default=0.0)

    def size_of_gang(self, gang: Gang) -> float:
        """Return the size of a gang's bundles together."""
        if gang not in self._gang_sizes:
            self._gang_sizes[gang] = self.size_of(total_of(gang))
        return self._gang_sizes[gang]


@dataclass(kw_only=True, eq=False)
class Account:
    """One tenant's standing in a division.

    Attributes:
        size: The fraction of the cluster that it has, by the division so far. Its spare groups do not count.
        entitlement: The size that is due to it.
        share: Its entitlement, or the size that it wants if that is less.
        granted: The gangs that the division has found room for, which are the first of its wants.
    """

    tenant: Tenant
    size: float
    entitlement: float
    share: float
    granted: list[Gang] = field(default_factory=list)
    has_lost_a_group: bool = False

    def fullness_of_next(self, group_size: float) -> float:
        """Return the fullness of the next wanted group. One that has been promised counts as if it were held."""
        fullness = self._fullness(self.size, group_size)
        if len(self.granted) < self.tenant.promised:
            return fullness - self._holder_advantage(self.size, group_size)
        return fullness

    def fullness_of_last(self, group_size: float) -> float:
        """Return the fullness of a group of this size that the tenant holds."""
        size_before = self.size - group_size
        return self._fullness(size_before, group_size) - self._holder_advantage(size_before, group_size)

    def _holder_advantage(self, size_before: float, group_size: float) -> float:
        """Return by how much others must beat a held group's fullness. A large group costs more to replace."""
        part_of_share = group_size / self.entitlement
        if size_before < NOTHING:
            return min(HOLDER_ADVANTAGE * max(part_of_share, 1), 1)
        return max(HOLDER_ADVANTAGE, part_of_share / 2)

    def _fullness(self, size_before: float, group_size: float) -> float:
        """Return a group's fullness. That of a tenant's first group depends only on the lag, and not on its size."""
        lag = self.tenant.lag
        if size_before < NOTHING:
            return -math.inf if self.tenant.is_new else -lag
        catch_up = min(max(lag, -MAX_CATCH_UP), MAX_CATCH_UP)
        return (size_before + group_size / 2) / self.entitlement - catch_up


def open_accounts(sweeps: Sequence[Tenant], occupancy: Occupancy, scale: Scale) -> dict[str, Account]:
    """Return an account for each sweep and one for all other work, by the tenant's key.

    Other work counts as one tenant with the priority 1, which never gives anything back.
    """
    held_by_other_work = sum_of(occupancy.held_by_other_work.values())
    other_work = Tenant(key=OTHER_WORK, sweep="", wants=occupancy.waiting_work, is_new=True)
    tenants = [*sweeps, other_work]
    appetites = [_appetite(sweep, scale, fixed_size=0) for sweep in sweeps]
    appetites.append(_appetite(other_work, scale, fixed_size=scale.size_of(held_by_other_work)))
    totals = sum_of(occupancy.nodes.values())
    supply = {name: max(totals.get(name, 0) - held_by_other_work.get(name, 0), 0) for name in DIVIDED_RESOURCES}

    accounts = {}
    for tenant, appetite, entitlement in zip(tenants, appetites, entitlements(appetites, supply), strict=True):
        size_in_use = sum(scale.size_of_gang(group.gang) for group in tenant.groups_in_use())
        accounts[tenant.key] = Account(
            tenant=tenant,
            size=appetite.fixed_size + size_in_use,
            entitlement=entitlement,
            share=min(entitlement, appetite.fixed_size + appetite.size),
        )
    return accounts


def _appetite(tenant: Tenant, scale: Scale, fixed_size: float) -> Appetite:
    """Return the sum of the groups that a tenant uses and wants."""
    counts = Counter(group.gang for group in tenant.groups_in_use())
    for want in tenant.wants:
        counts[want.gang] += want.count
    resources = sum_of(
        {name: amount * count for name, amount in total_of(gang).items()} for gang, count in counts.items()
    )
    size = sum(scale.size_of_gang(gang) * count for gang, count in counts.items())
    return Appetite(priority=tenant.priority, resources=resources, size=size, fixed_size=fixed_size)
