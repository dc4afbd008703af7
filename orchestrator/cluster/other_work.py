"""Reads what Ray work of no sweep holds and waits for, from the state that Ray keeps for its autoscaler."""

import re
from collections import Counter
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

from orchestrator.driver.capacity import Bundle, Node, bundles_that_fit
from orchestrator.driver.shares.tenants import Gang, Occupancy, Want, total_of

if TYPE_CHECKING:
    from ray.core.generated.autoscaler_pb2 import ClusterResourceState, NodeState

# Ray gives a node one such resource for each resource that a placement group holds there, and one more for each bundle.
# The id of a placement group ends with that of its job.
_GROUP_RESOURCE = re.compile(r"(?P<name>.+)_group_(?P<bundle>\d+_)?[0-9a-f]{28}(?P<job>[0-9a-f]{8})")
_UNHELD_RESOURCES = ("object_store_memory",)  # its use rises and falls with objects, and keeps no work from starting
_SMALLEST_AMOUNT = 0.00005  # Ray counts in steps of 0.0001
MAX_WAITING_COUNTED = 10_000  # of each kind


class OtherWork:
    """Looks at the cluster again and again, and reports only the other work that was there both times.

    A single look can catch a sweep's own group while Ray places or removes it, or a task that is about to start.
    """

    def __init__(self) -> None:
        self._held_before: Mapping[str, Node] = {}
        self._waiting_before: Counter[Gang] = Counter()

    def look(self, state: "ClusterResourceState", sweep_jobs: Container[str]) -> Occupancy:
        """Return the nodes and the other work. The placement groups of `sweep_jobs` are taken to be sweeps' groups."""
        usable = {node.node_id.hex(): node for node in state.node_states if _takes_work(node)}
        nodes = {node_id: _plain_resources(node.total_resources) for node_id, node in usable.items()}
        held = {node_id: _held_by_other_work(node, sweep_jobs) for node_id, node in usable.items()}
        waiting = _waiting_work(state, sweep_jobs)

        still_held = {node_id: _least(held[node_id], self._held_before.get(node_id, {})) for node_id in held}
        still_waiting = waiting & self._waiting_before
        self._held_before = held
        self._waiting_before = waiting
        return Occupancy(
            nodes=nodes,
            held_by_other_work={node_id: resources for node_id, resources in still_held.items() if resources},
            waiting_work=tuple(
                Want(gang=gang, count=min(count, MAX_WAITING_COUNTED))
                for gang, count in sorted(still_waiting.items())
                if _could_ever_fit(gang, nodes)
            ),
        )


def _takes_work(node: "NodeState") -> bool:
    """Tell whether a node is alive and not being drained."""
    status = node.DESCRIPTOR.fields_by_name["status"].enum_type.values_by_number[node.status].name
    return status in ("RUNNING", "IDLE")


def _plain_resources(resources: Mapping[str, float]) -> Node:
    """Return the resources that work can ask for, without those that stand for placement groups."""
    return {
        name: amount
        for name, amount in resources.items()
        if name not in _UNHELD_RESOURCES and not _GROUP_RESOURCE.fullmatch(name)
    }


def _held_by_other_work(node: "NodeState", sweep_jobs: Container[str]) -> Node:
    """Return what is in use on a node, less the placement groups of sweeps."""
    totals = _plain_resources(node.total_resources)
    held = {name: total - node.available_resources.get(name, 0) for name, total in totals.items()}
    for resource, amount in node.total_resources.items():
        match = _GROUP_RESOURCE.fullmatch(resource)
        if match and not match["bundle"] and match["job"] in sweep_jobs and match["name"] in held:
            held[match["name"]] -= amount
    return {name: round(amount, 4) for name, amount in held.items() if amount > _SMALLEST_AMOUNT}


def _waiting_work(state: "ClusterResourceState", sweep_jobs: Container[str]) -> Counter[Gang]:
    """Count the tasks, actors and placement groups that wait for resources, apart from sweeps' groups."""
    waiting: Counter[Gang] = Counter()
    for pending in state.pending_resource_requests:
        bundle = _bundle(pending.request.resources_bundle)
        waits_inside_a_group = any(_GROUP_RESOURCE.fullmatch(name) for name, _ in bundle)
        if bundle and not waits_inside_a_group:
            waiting[(bundle,)] += pending.count
    for pending_group in state.pending_gang_resource_requests:
        group_id, _, strategy_and_state = pending_group.details.partition(":")
        gang = tuple(
            _bundle(request.resources_bundle) for request in pending_group.requests if request.resources_bundle
        )
        if strategy_and_state.startswith("STRICT_PACK") and gang:
            gang = (_bundle(total_of(gang)),)
        if gang and group_id[-8:] not in sweep_jobs:
            waiting[gang] += 1
    return waiting


def _bundle(resources: Mapping[str, float]) -> Bundle:
    return tuple(sorted((name, amount) for name, amount in resources.items() if amount))


def _least(first: Node, second: Node) -> Node:
    """Return the smaller amount of each resource that both have."""
    return {name: min(amount, second[name]) for name, amount in first.items() if name in second}


def _could_ever_fit(gang: Gang, nodes: Mapping[str, Node]) -> bool:
    """Tell whether the nodes, if empty, would have room for each kind of bundle in a gang."""
    return all(
        sum(bundles_that_fit(node, bundle) for node in nodes.values()) >= count
        for bundle, count in Counter(gang).items()
    )
