"""Asks the connected cluster which nodes it has, and which an autoscaler could add."""

import functools
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.hooks import queries
from orchestrator.core.errors import SpecError
from orchestrator.driver.capacity import COUNTED, UNKNOWN_MEMORY, Capacity, Node
from orchestrator.store.sweeps import SweepStore, unshared_store

MAX_NODES = 2000  # the limit that is assumed for a node type without one
MAX_NODES_IN_MESSAGE = 5
HEAD_RESOURCE = "node:__internal_head__"


class NodeType(NamedTuple):
    """A kind of node that an autoscaler may start."""

    resources: Node
    max_count: int


def this_node_id() -> str:
    """Return the id of the node on which this process runs."""
    return ray.get_runtime_context().get_node_id()


def live_nodes() -> list[dict[str, Any]]:
    """Return Ray's description of each node that is alive."""
    return [node for node in ray.nodes() if node["Alive"]]


def addresses() -> dict[str, str]:
    """Return the address of every node that the cluster has had, by its id."""
    return {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}


def pinned_to(node_id: str) -> NodeAffinitySchedulingStrategy:
    """Return the scheduling strategy that runs a task or an actor on one node, and nowhere else."""
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def selector_without(node_ids: frozenset[str]) -> dict[str, str] | None:
    """Return the label selector that admits all nodes but these, or None if it would admit all."""
    if not node_ids:
        return None
    return {"ray.io/node-id": f"!in({','.join(sorted(node_ids))})"}


def this_node_resource() -> str:
    """Return a resource that marks this node. The head's own is preferred, since several nodes may share an address."""
    node_id = this_node_id()
    is_head = any(node["NodeID"] == node_id and HEAD_RESOURCE in node["Resources"] for node in ray.nodes())
    return HEAD_RESOURCE if is_head else f"node:{ray.util.get_node_ip_address()}"


def capacity(fixed: bool = False) -> Capacity:
    """Return the nodes that the cluster has, without those being drained, and the nodes that an autoscaler could add.

    `fixed` says that the cluster never grows, as is true of an embedded one.
    """
    draining = queries.draining_nodes()
    usable_nodes = [node["Resources"] for node in live_nodes() if node["NodeID"] not in draining]
    node_types = [] if fixed else _node_types()
    # KubeRay keeps its node types in Kubernetes, so there anything may yet be started.
    has_unknown_types = not fixed and not node_types and "KUBERAY_GEN_RAY_START_CMD" in os.environ
    return Capacity(
        nodes=usable_nodes,
        startable=_startable_nodes(node_types, usable_nodes),
        open_ended=has_unknown_types,
        draining=draining,
        driver_draining=this_node_id() in draining,
    )


def _startable_nodes(node_types: list[NodeType], running: list[Node]) -> list[Node]:
    """Return the nodes that an autoscaler could still add. A running node counts towards the first type that fits."""
    startable: list[Node] = []
    unmatched = list(running)
    for node_type in node_types:
        started = [node for node in unmatched if _is_of_type(node, node_type)][: node_type.max_count]
        for node in started:
            unmatched.remove(node)
        resources = dict(node_type.resources)
        resources.setdefault("memory", UNKNOWN_MEMORY)
        startable += [resources] * (min(node_type.max_count, MAX_NODES) - len(started))
    return startable


def _is_of_type(node: Node, node_type: NodeType) -> bool:
    """Tell whether a node has just the CPUs and the accelerators that a type declares."""
    declared = node_type.resources
    return all(node.get(name, 0) == declared[name] for name in COUNTED if name in declared)


def _node_types() -> list[NodeType]:
    """Return the node types that an autoscaler may start.

    The autoscaler of `ray up` does not publish its types to Ray, so if none are published, its config file is read.
    """
    node_types = []
    for published in queries.published_node_types():
        max_count = MAX_NODES if published.max_count < 0 else published.max_count
        node_types.append(NodeType(resources=dict(published.resources), max_count=max_count))
    return node_types if node_types else _node_types_from_launcher_config()


def _node_types_from_launcher_config() -> list[NodeType]:
    """Return the types of worker nodes in the config that `ray up` puts on the head, or none if there is no config."""
    try:
        config = _read_yaml(Path.home() / "ray_bootstrap_config.yaml")
        sections = config["available_node_types"]
    except (OSError, KeyError, TypeError, yaml.YAMLError):
        return []
    cluster_limit = config.get("max_workers", MAX_NODES)
    node_types = []
    for name, section in sections.items():
        if name != config.get("head_node_type"):
            max_count = min(section.get("max_workers", cluster_limit), cluster_limit)
            node_types.append(NodeType(resources=dict(section.get("resources", {})), max_count=max_count))
    return node_types


@functools.cache
def _read_yaml(path: Path) -> Any:
    return yaml.safe_load(path.read_text())


def check_store_is_shared(store: SweepStore) -> None:
    """Raise SpecError if the store is a local folder that another node with CPUs cannot see.

    This writes a probe file, and has each such node look for it. Nodes that join later are checked by their workers.
    """
    node_id = this_node_id()
    other_nodes = [node for node in live_nodes() if node["NodeID"] != node_id and node["Resources"].get("CPU")]
    probe_name = f"{store.name}/.probe-{uuid.uuid4().hex}"
    probe_path = store.files.local(probe_name)
    if not other_nodes or not probe_path:
        return
    store.files.write(probe_name, b"")
    try:
        # A lambda is sent whole, so that it also runs on a node that lacks this package.
        exists = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
        tasks = [exists.options(scheduling_strategy=pinned_to(node["NodeID"])) for node in other_nodes]
        answers = ray.get([task.remote(str(probe_path)) for task in tasks])
    finally:
        store.files.delete(probe_name)
    blind_nodes = [
        node["NodeManagerAddress"] for node, sees_it in zip(other_nodes, answers, strict=True) if not sees_it
    ]
    if blind_nodes:
        raise SpecError(unshared_store(store.location, ", ".join(blind_nodes[:MAX_NODES_IN_MESSAGE])))
