"""Works out what a worker group asks of the cluster, and whether that fits."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from orchestrator.spec.trials import TrialSpec
from orchestrator.training.devices import DEVICES

Node = dict[str, float]  # the amount of each resource, under Ray's names
Bundle = tuple[tuple[str, float], ...]  # the resources of one worker, which must lie on one node
COUNTED = ("CPU", *(device.resource for device in DEVICES.values() if device.resource))  # the resources of workers
UNKNOWN_MEMORY = 2.0**50  # stands for the memory of a node that has not started
UNLIMITED_ROOM = 10**6
TYPE_MARKER_AMOUNT = 0.001  # of an `accelerator_type:` resource, which only selects nodes
ROUNDING_SLACK = 1e-9


@dataclass(frozen=True)
class Shape:
    """What a worker group is started with. Trials of one shape can follow each other on one group."""

    workers: int
    device: str
    bundle: Bundle
    spread: bool = False  # `resources.placement` is "spread"
    env: tuple[tuple[str, str], ...] = ()
    packages: tuple[str, ...] = ()
    reuse: bool = True  # whether the group takes another trial after its first
    code: tuple[str, ...] = ()  # the user's files that its workers import
    recipe: str = ""  # is empty for the recipes that share workers with each other

    def __str__(self) -> str:
        return describe_workers(self.workers, self.bundle)


def describe_workers(workers: int, bundle: Bundle) -> str:
    """Return a text such as "2 workers with 1 CPU each"."""
    resources = describe(dict(bundle))
    if workers > 1:
        return f"{workers} workers with {resources} each"
    return f"1 worker with {resources}"


def describe(resources: Node) -> str:
    """Return a text such as "8 CPU, 1 GPU", without Ray's internal resources."""
    parts = []
    for name, amount in sorted(resources.items()):
        if name == "memory" and amount != UNKNOWN_MEMORY:
            parts.append(f"{amount / 1e9:.3g} GB of memory")
        elif name.startswith("accelerator_type:"):
            parts.append(f"type {name.removeprefix('accelerator_type:')}")
        elif name in COUNTED and amount:
            parts.append(f"{amount:g} {name}")
    return ", ".join(parts) or "nothing"


@dataclass(frozen=True)
class Capacity:
    """The cluster's nodes at one moment. Its text completes the words "the cluster"."""

    nodes: Sequence[Node]
    startable: Sequence[Node] = ()  # those that an autoscaler could add
    open_ended: bool = False  # an autoscaler may add nodes of kinds that are not known
    draining: dict[str, float | None] = field(default_factory=dict)  # nodes that are about to go, with the seconds left
    driver_draining: bool = False

    @functools.cached_property
    def accelerator(self) -> str:
        """The device that `accelerator: auto` means on this cluster."""
        present = {name for node in (*self.nodes, *self.startable) for name, amount in node.items() if amount}
        return next((device.name for device in DEVICES.values() if device.resource in present), "cpu")

    @property
    def one_node(self) -> bool:
        """Whether the cluster has a single node, and cannot get another."""
        return len(self.nodes) + len(self.startable) == 1 and not self.open_ended

    def shape(self, trial: TrialSpec) -> Shape:
        """Return the shape of the group that a trial needs on this cluster."""
        resources = trial.resources
        device = DEVICES[self.accelerator if resources.accelerator == "auto" else resources.accelerator]
        bundle = {"CPU": resources.cpus}
        if device.resource:
            bundle[device.resource] = resources.devices
        if resources.memory:
            bundle["memory"] = resources.memory
        if resources.accelerator_type:
            bundle[f"accelerator_type:{resources.accelerator_type}"] = TYPE_MARKER_AMOUNT
        # Ray writes a runtime environment to its logs, so secrets travel with the trial instead.
        public_env = {
            name: value for name, value in resources.env.items() if f"resources.env.{name}" not in trial.hidden
        }
        return Shape(
            workers=resources.workers,
            device=device.name,
            bundle=tuple(bundle.items()),
            spread=resources.placement == "spread",
            env=tuple(sorted(public_env.items())),
            packages=tuple(resources.packages),
            reuse=resources.reuse,
            code=trial.imported_files,
            recipe="" if trial.recipe.shares_workers else trial.recipe.name,
        )

    def room(self, shape: Shape, beside: Iterable[Shape] = ()) -> int:
        """Return how many groups of a shape fit beside the given groups, on the nodes that there are and could be."""
        if self.open_ended:
            return UNLIMITED_ROOM
        free_nodes = [dict(node) for node in (*self.nodes, *self.startable)]
        for other_shape, group_count in Counter(beside).items():
            _place_workers(free_nodes, other_shape, group_count * other_shape.workers)
        return sum(bundles_that_fit(node, shape.bundle) for node in free_nodes) // shape.workers

    def __str__(self) -> str:
        if self.startable:
            return f"has {_describe_nodes(self.nodes)}, and could start {_describe_nodes(self.startable)}"
        return f"has {_describe_nodes(self.nodes)}"


def _describe_nodes(nodes: Sequence[Node]) -> str:
    parts = []
    for resources, count in Counter(describe(node) for node in nodes).items():
        noun = "nodes" if count > 1 else "node"
        parts.append(f"{count} {noun} with {resources}")
    return "; ".join(parts)


def _place_workers(free_nodes: list[Node], shape: Shape, workers: int) -> None:
    """Subtract the resources of so many workers from the nodes, filling each node before the next."""
    for node in free_nodes:
        placed = min(workers, bundles_that_fit(node, shape.bundle))
        if placed:
            workers -= placed
            for name, amount in shape.bundle:
                node[name] -= placed * amount


def bundles_that_fit(node: Node, bundle: Bundle) -> int:
    """Return how many such bundles a node can hold, which its scarcest resource decides."""
    counts = (_shares_that_fit(name, amount, node.get(name, 0)) for name, amount in bundle)
    return min(counts)


def _shares_that_fit(resource: str, share: float, free: float) -> int:
    """Return how many workers that each need the amount `share` of a resource fit into its `free` amount."""
    free = max(free, 0) + ROUNDING_SLACK
    if share >= 1 or resource != "GPU":
        return int(free / share)
    # A fraction of a GPU cannot straddle two of them.
    workers_per_gpu = int((1 + ROUNDING_SLACK) / share)
    workers_on_partly_used_gpu = int(free % 1 / share)
    return int(free) * workers_per_gpu + workers_on_partly_used_gpu
