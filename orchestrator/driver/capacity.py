"""What a worker group asks of the cluster, and whether that fits."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from orchestrator.spec.trials import TrialSpec
from orchestrator.training.devices import DEVICES

Node = dict[str, float]
COUNTED = ("CPU", *(device.resource for device in DEVICES.values() if device.resource))
UNKNOWN_MEMORY = 2.0**50  # of a node that has not started


@dataclass(frozen=True)
class Shape:
    """Trials of one shape can follow each other on one group."""

    workers: int
    device: str
    bundle: tuple[tuple[str, float], ...]  # for each worker
    spread: bool = False
    env: tuple[tuple[str, str], ...] = ()
    packages: tuple[str, ...] = ()
    reuse: bool = True
    code: tuple[str, ...] = ()  # the user's files that its workers import
    recipe: str = ""  # for the user's own code. The built-in recipes can follow each other

    def __str__(self) -> str:
        bundle = describe(dict(self.bundle))
        return f"{self.workers} workers with {bundle} each" if self.workers > 1 else f"1 worker with {bundle}"


def describe(resources: Node) -> str:
    parts = []
    for name, amount in sorted(resources.items()):
        if name == "memory" and amount != UNKNOWN_MEMORY:
            parts.append(f"{amount / 1e9:.3g} GB of memory")
        elif name.startswith("accelerator_type:"):
            parts.append(f"type {name.partition(':')[2]}")
        elif name in COUNTED and amount:
            parts.append(f"{amount:g} {name}")
    return ", ".join(parts) or "nothing"


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Node]
    startable: Sequence[Node] = ()  # those that an autoscaler could add
    open_ended: bool = False  # an autoscaler may add nodes of kinds that are not known
    draining: dict[str, float | None] = field(default_factory=dict)  # nodes that are about to go, with the seconds left
    driver_draining: bool = False

    @functools.cached_property
    def accelerator(self) -> str:
        """What `auto` means here."""
        present = {name for node in (*self.nodes, *self.startable) for name, amount in node.items() if amount}
        return next((device.name for device in DEVICES.values() if device.resource in present), "cpu")

    @property
    def one_node(self) -> bool:
        return len(self.nodes) + len(self.startable) == 1 and not self.open_ended

    def shape(self, trial: TrialSpec) -> Shape:
        asked = trial.resources
        device = DEVICES[self.accelerator if asked.accelerator == "auto" else asked.accelerator]
        bundle = {"CPU": asked.cpus}
        if device.resource:
            bundle[device.resource] = asked.devices
        if asked.memory:
            bundle["memory"] = asked.memory
        if asked.accelerator_type:
            bundle[f"accelerator_type:{asked.accelerator_type}"] = 0.001
        # Ray writes a runtime environment to its logs, so secrets travel with the trial instead.
        env = {name: value for name, value in asked.env.items() if f"resources.env.{name}" not in trial.hidden}
        setup = tuple(sorted(env.items())), tuple(asked.packages), asked.reuse, trial.imported_files
        recipe = "" if trial.recipe.shares_workers else trial.recipe.name
        return Shape(asked.workers, device.name, tuple(bundle.items()), asked.placement == "spread", *setup, recipe)

    def room(self, shape: Shape, beside: Iterable[Shape] = ()) -> int:
        """How many more groups of this shape would fit, on the nodes that there are and could be."""
        if self.open_ended:
            return 10**6
        free = [dict(node) for node in (*self.nodes, *self.startable)]
        for other, groups in Counter(beside).items():
            workers = groups * other.workers
            for node in free:
                placed = min(workers, _workers_on(node, other))
                workers -= placed
                for name, amount in other.bundle if placed else ():
                    node[name] -= placed * amount
        return sum(_workers_on(node, shape) for node in free) // shape.workers

    def __str__(self) -> str:
        def listing(nodes: Sequence[Node]) -> str:
            return "; ".join(
                f"{count} node{'s' * (count > 1)} with {x}" for x, count in Counter(map(describe, nodes)).items()
            )

        return f"has {listing(self.nodes)}" + (f", and could start {listing(self.startable)}" if self.startable else "")


def _workers_on(node: Node, shape: Shape) -> int:
    def fit(name: str, amount: float) -> int:
        free = node.get(name, 0) + 1e-9
        if amount >= 1 or name != "GPU":
            return int(free / amount)
        return int(free) * int((1 + 1e-9) / amount) + int(free % 1 / amount)  # a fraction cannot straddle two GPUs

    return max(min(fit(name, amount) for name, amount in shape.bundle), 0)
