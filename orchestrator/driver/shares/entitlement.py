"""Works out each tenant's fair share as if groups could be cut to any size.

The method is weighted dominant resource fairness (Ghodsi et al., 2011). The size of a group is the largest fraction
that it takes of any one of the cluster's resources. All tenants grow together, each at the rate of its priority, until
they have all that they want or a resource that they need runs out.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.driver.capacity import Node

SMALLEST_SHARE = 1e-9  # of a tenant for which nothing is left, since shares are divided by


@dataclass(frozen=True, kw_only=True, eq=False)
class Appetite:
    """All that a tenant could use of the resources that are to be divided."""

    priority: float
    resources: Node
    size: float  # of all those together
    fixed_size: float = 0.0  # of what it holds beside, and cannot be asked to give back

    @property
    def growth_range(self) -> tuple[float, float]:
        """The level at which it begins to get anything, and that at which it has all that it wants."""
        return self.fixed_size / self.priority, (self.fixed_size + self.size) / self.priority

    def use_at(self, level: float, resource: str) -> float:
        """Return how much of a resource it takes when each tenant may have `level` times its priority."""
        if not self.size:
            return 0.0
        fraction = (level * self.priority - self.fixed_size) / self.size
        return min(max(fraction, 0), 1) * self.resources.get(resource, 0)


def entitlements(appetites: Sequence[Appetite], supply: Node) -> list[float]:
    """Return the size to which each tenant is entitled. That is more than it wants if it wants little."""
    top_level = max(appetite.growth_range[1] for appetite in appetites)
    final_levels: dict[Appetite, float] = {}
    left = dict(supply)
    growing = list(appetites)
    while growing:
        needed = sorted({resource for appetite in growing for resource in appetite.resources} & left.keys())
        limits = {resource: _level_that_uses_up(resource, left[resource], growing, top_level) for resource in needed}
        level = min(limits.values(), default=top_level)
        used_up = {resource for resource, limit in limits.items() if limit == level}
        stopped = [appetite for appetite in growing if level == top_level or used_up & appetite.resources.keys()]
        for appetite in stopped:
            final_levels[appetite] = level
            growing.remove(appetite)
            for resource in needed:
                left[resource] -= appetite.use_at(level, resource)
    return [max(final_levels[appetite] * appetite.priority, SMALLEST_SHARE) for appetite in appetites]


def _level_that_uses_up(resource: str, supply: float, appetites: Sequence[Appetite], top_level: float) -> float:
    """Return the level at which these tenants take the whole supply of a resource, or `top_level` if they never do."""

    def use_at(level: float) -> float:
        return sum(appetite.use_at(level, resource) for appetite in appetites)

    # The use is linear between the levels at which some tenant begins or ceases to grow.
    corners = sorted({0.0, *(level for appetite in appetites for level in appetite.growth_range)})
    first_too_high = bisect.bisect_right(corners, max(supply, 0), key=use_at)
    if first_too_high == len(corners):
        return top_level
    low = corners[first_too_high - 1]
    high = corners[first_too_high]
    use_at_low = use_at(low)
    return low + (high - low) * (max(supply, 0) - use_at_low) / (use_at(high) - use_at_low)
