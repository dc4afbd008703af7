"""Asks Ray what its public API does not tell."""

import pkgutil
import time
from collections.abc import Mapping
from typing import Protocol

from ray import ObjectRef
from ray.actor import ActorHandle

from orchestrator.cluster import hooks


class PublishedNodeType(Protocol):
    """A kind of node that an autoscaler can add."""

    resources: Mapping[str, float]
    max_count: int  # negative if there is no limit


def published_node_types() -> list[PublishedNodeType]:
    """Return the kinds of nodes that the autoscaler has told Ray of, if it has."""
    if not hooks.NODE_TYPES.on:
        return []
    get_cluster_config = pkgutil.resolve_name(hooks.NODE_TYPES.needs[0])
    config = get_cluster_config()
    return list(config.node_group_configs) if config else []


def draining_nodes() -> dict[str, float | None]:
    """Return the seconds that each draining node has left, by the node's id. None means that it has no deadline.

    The driver asks this once for the whole cluster. That replaces Train's preemption watcher, which is turned off
    because it costs an actor for each worker group.
    """
    if not hooks.DRAINS.on:
        return {}
    get_draining_nodes = pkgutil.resolve_name(hooks.DRAINS.needs[0])
    seconds_left: dict[str, float | None] = {}
    for node_id, deadline_ms in get_draining_nodes().items():
        # An overdue node gets 1 second, since the driver would take 0 to mean that there is no deadline.
        seconds_left[node_id] = max(deadline_ms / 1000 - time.time(), 1) if deadline_ms else None
    return seconds_left


def ping(actor: ActorHandle) -> ObjectRef:
    """Call a method that every actor has, and that Ray's own libraries call to see whether it is alive."""
    return actor.__ray_ready__.remote()
