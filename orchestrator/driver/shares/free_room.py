"""Counts what is free on each node of a cluster, while a division adds and removes groups."""

from collections import defaultdict

from orchestrator.driver.capacity import ROUNDING_SLACK, Bundle, Node
from orchestrator.driver.shares.accounts import Scale
from orchestrator.driver.shares.tenants import HeldGroup, Occupancy, sum_of


class FreeRoom:
    """The free resources of each node.

    A worker's GPU, or its fraction of one, cannot be pieced together from several. So the GPUs that hold fractions are
    also counted one by one.
    """

    def __init__(self, occupancy: Occupancy, scale: Scale) -> None:
        self._scale = scale
        self._free = {node_id: dict(resources) for node_id, resources in occupancy.nodes.items()}
        self._use_of_shared_gpus: dict[str, dict[str, float]] = defaultdict(dict)  # by node, and then by GPU
        self._awaited: dict[str, Node] = defaultdict(dict)  # what counts as free, but only once some trials end
        self._last_found: dict[Bundle, str] = {}
        for node_id, held in occupancy.held_by_other_work.items():
            self.add_bundle(node_id, tuple(held.items()), times=1)

    def has_node(self, node_id: str) -> bool:
        """Tell whether a node takes work. A group may still be on one that is being drained, or has gone."""
        return node_id in self._free

    def add_bundle(self, node_id: str, bundle: Bundle, times: int) -> None:
        """Put a bundle on a node, or with `times=-1` take it off."""
        free = self._free.get(node_id, {})
        for name, amount in bundle:
            free[name] = free.get(name, 0) - times * amount

    def add_group(self, group: HeldGroup, times: int) -> None:
        """Put a group on its nodes, or with `times=-1` take it off."""
        for node_id in group.nodes:
            self.add_bundle(node_id, group.bundle, times)
        for node_id, gpu in zip(group.nodes, group.shared_gpus, strict=False):
            use = self._use_of_shared_gpus[node_id]
            use[gpu] = use.get(gpu, 0) + times * dict(group.bundle)["GPU"]

    def await_group(self, group: HeldGroup) -> None:
        """Note that the room of a group which has been taken off will not be free until its trial ends."""
        for node_id in group.nodes:
            self._awaited[node_id] = sum_of([self._awaited[node_id], dict(group.bundle)])

    def is_awaited(self, node_id: str, bundle: Bundle) -> bool:
        """Tell whether a bundle that has been put on a node needs room which is not free until some trials end."""
        free = self._free[node_id]
        awaited = self._awaited[node_id]
        return any(awaited.get(name, 0) > free[name] + ROUNDING_SLACK for name, _ in bundle)

    def node_with_room(self, bundle: Bundle) -> str | None:
        """Return a node that has room for a bundle. The fullest is taken, which leaves whole nodes for larger ones."""
        last_found = self._last_found.get(bundle)
        if last_found and not self.lack(last_found, bundle):
            return last_found
        main, needed = max(bundle, key=lambda entry: self._scale.size_of(dict([entry])))
        enough = needed - ROUNDING_SLACK
        candidates = sorted((free[main], node_id) for node_id, free in self._free.items() if free.get(main, 0) > enough)
        for _, node_id in candidates:
            if not self.lack(node_id, bundle):
                self._last_found[bundle] = node_id
                return node_id
        return None

    def lack(self, node_id: str, bundle: Bundle) -> Node:
        """Return how much more of each resource a node needs for a bundle, without those of which it has enough."""
        free = self._free[node_id]
        lacking = {}
        for name, amount in bundle:
            shortfall = amount - free.get(name, 0)
            if name == "GPU" and node_id in self._use_of_shared_gpus:
                shortfall = self._gpu_shortfall(node_id, amount)
            if shortfall > ROUNDING_SLACK:
                lacking[name] = shortfall
        return lacking

    def _gpu_shortfall(self, node_id: str, needed: float) -> float:
        """Return how much GPU a node lacks. What is left of a shared GPU counts only if that alone is enough."""
        rests = [1 - use for use in self._use_of_shared_gpus[node_id].values() if use > ROUNDING_SLACK]
        too_small = [rest for rest in rests if rest + ROUNDING_SLACK < needed]
        shortfall = needed - (self._free[node_id].get("GPU", 0) - sum(too_small))
        if shortfall <= ROUNDING_SLACK:
            return shortfall
        # The cheapest way to make room is to clear more of the GPU that has the most left.
        still_to_clear = shortfall - max(too_small, default=0)
        return max(still_to_clear, 2 * ROUNDING_SLACK)  # it must still count as lacking

    def use_of_gpu_under(self, group: HeldGroup, node_id: str) -> float:
        """Return how full the GPU is that a group shares on a node, or 0 if it shares none."""
        gpus = [gpu for node, gpu in zip(group.nodes, group.shared_gpus, strict=False) if node == node_id]
        return min((self._use_of_shared_gpus[node_id][gpu] for gpu in gpus), default=0.0)
