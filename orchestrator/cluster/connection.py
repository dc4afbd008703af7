"""Connects to a Ray cluster, asks what it has, and shows the sweep among its metrics."""

import contextlib
import functools
import logging
import os
import socket
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster import hooks
from orchestrator.cluster.hooks import patches
from orchestrator.core.errors import SpecError
from orchestrator.core.records import Record, StateChange
from orchestrator.core.scoring.objective import Losses
from orchestrator.core.scoring.standing import score_trial
from orchestrator.core.trial_record import STATES
from orchestrator.driver.capacity import COUNTED, UNKNOWN_MEMORY, Capacity, Node
from orchestrator.driver.signals import restoring_handlers
from orchestrator.search.planner import Planner
from orchestrator.store.sweeps import SweepStore, unshared_store

log = logging.getLogger(__name__)
MOST_NODES = 2000  # stands in for a node type without a maximum


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """None uses the connection that this process already has."""
    loggers = {logging.getLogger(name): logging.getLogger(name).level for name in ("ray.tune", "ray.train", "ray.air")}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(sys.stderr), patches.remarks_to(log.debug):
            if address is not None:
                _connect(address)
            yield
    finally:
        if address is not None:
            ray.shutdown()
        for logger, level in loggers.items():
            logger.setLevel(level)


def _connect(address: str) -> None:
    if "://" in address:
        raise SpecError(
            f"{address} is not the head's own address, HOST:6379. From outside the cluster, use "
            "`ray job submit --working-dir . -- python -m orchestrator run SPEC`."
        )
    try:
        host, _, port = address.rpartition(":")
        if host:  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        with restoring_handlers():  # under Ray's own, SIGTERM exits without a pause
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise SpecError(f"Cannot use the Ray cluster at {address}: {error}") from None


def _node_types() -> list[tuple[Node, int]]:
    """What an autoscaler may start, with the most of each. Ray's own does not publish this, so its config is read."""
    if published := hooks.published_node_types():
        return [(dict(x.resources), MOST_NODES if x.max_count < 0 else x.max_count) for x in published]
    try:
        config = _launcher_config(Path.home() / "ray_bootstrap_config.yaml")  # where `ray up` puts it on the head
        kinds = config["available_node_types"]
    except (OSError, KeyError, TypeError, yaml.YAMLError):
        return []
    most = config.get("max_workers", MOST_NODES)
    workers = (kind for name, kind in kinds.items() if name != config.get("head_node_type"))
    return [(dict(kind.get("resources", {})), min(kind.get("max_workers", most), most)) for kind in workers]


@functools.cache
def _launcher_config(path: Path) -> Any:
    return yaml.safe_load(path.read_text())


def capacity(fixed: bool = False) -> Capacity:
    """`fixed` is for the embedded cluster, which never grows."""
    draining = hooks.draining_nodes()
    nodes: list[Node] = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]
    startable: list[Node] = []
    unmatched, kinds = list(nodes), [] if fixed else _node_types()
    for resources, most in kinds:
        counted = [name for name in COUNTED if name in resources]
        started = [node for node in unmatched if all(node.get(name, 0) == resources[name] for name in counted)][:most]
        for node in started:
            unmatched.remove(node)
        resources.setdefault("memory", UNKNOWN_MEMORY)
        startable += [resources] * (min(most, MOST_NODES) - len(started))
    # KubeRay keeps its node types in Kubernetes, so there anything may yet be started.
    open_ended = not (fixed or kinds) and "KUBERAY_GEN_RAY_START_CMD" in os.environ
    return Capacity(nodes, startable, open_ended, draining, ray.get_runtime_context().get_node_id() in draining)


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def own_node_resource() -> str:
    """A resource that this node has. The head's is preferred, since several nodes may share an address."""
    here, head = ray.get_runtime_context().get_node_id(), "node:__internal_head__"
    on_head = any(node["NodeID"] == here and head in node["Resources"] for node in ray.nodes())
    return head if on_head else f"node:{ray.util.get_node_ip_address()}"


def check_store_is_shared(store: SweepStore) -> None:
    """Refuse a folder that another node cannot see. Workers check again on nodes that join later."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here and node["Resources"].get("CPU")]
    if not others or not (path := store.files.local(name := f"{store.name}/.probe-{uuid.uuid4().hex}")):
        return
    store.files.write(name, b"")
    try:
        probe = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
        seen = ray.get([probe.options(scheduling_strategy=on_node(x["NodeID"])).remote(str(path)) for x in others])
    finally:
        store.files.delete(name)
    if blind := [node["NodeManagerAddress"] for node, found in zip(others, seen, strict=True) if not found]:
        raise SpecError(unshared_store(store.location, ", ".join(blind[:5])))


class Gauges:
    def __init__(self, planner: Planner) -> None:
        self.history, self.objective, self.tags = (
            planner.history,
            planner.objectives[0],
            {"sweep": planner.settings.name},
        )
        self.trials = Gauge("sweep_trials", "Trials by state.", ("sweep", "state"))
        self.busy = Gauge("sweep_busy_slots", "Worker groups that are running a trial.", ("sweep",))
        self.best = Gauge("sweep_best_score", "The best score of a trial that has left its slot.", ("sweep",))
        self._best: Losses = ()

    def follow(self, record: Record) -> None:
        if isinstance(record, StateChange) and record.state not in ("failed", "diverged"):
            if losses := score_trial(self.history.trials[record.id], [self.objective]).losses:
                self._best = min(self._best or losses, losses)

    def publish(self) -> None:
        for state in STATES:
            self.trials.set(self.history.counts[state], {**self.tags, "state": state})
        self.busy.set(self.history.counts["running"], self.tags)
        if self._best:
            self.best.set(self.objective.sign * self._best[0], self.tags)
