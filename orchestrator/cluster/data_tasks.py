"""Prepares data on the node with the most CPUs, in a Ray actor that reserves nothing and so starts no new node."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable

import ray
from ray.actor import ActorHandle

from orchestrator.cluster import link, nodes, train, train_worker
from orchestrator.cluster.hooks import queries
from orchestrator.core.assignment import Assignment
from orchestrator.core.data_task import DataOutcome
from orchestrator.driver.data_preparation import DataTask
from orchestrator.worker import data_task

POLL_EVERY = 0.25  # seconds
CLOSE_TIMEOUT = 5.0  # seconds
MAX_NODES_TRIED = 3  # for one task, if they are lost under it
NOT_RUN = DataOutcome(obstacle="The sweep or its nodes are ending.")


class _Preparer:
    """The actor. One of its threads prepares the data, and another answers for its progress."""

    def __init__(self, assignment: Assignment, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        train_worker.remove_own_folder_from_path()
        self._assignment = assignment
        self._link = data_task.DataLink(functools.partial(link.build_entry, assignment.storage))

    def run(self) -> DataOutcome:
        return data_task.run(self._assignment, self._link)

    def progress(self) -> str:
        return self._link.progress


class RayDataTasks:
    """Runs the data tasks of one sweep."""

    def __init__(self, cluster: train.RayCluster) -> None:
        self._cluster = cluster
        self._closed = threading.Event()
        self._running = threading.Lock()

    def run(self, task: DataTask, show_progress: Callable[[str], None]) -> DataOutcome:
        """Run a task to its end. If its process or its node is lost, it continues on the next largest node."""
        with self._running:
            outcome = NOT_RUN
            tried_nodes: set[str] = set()  # Ray lists a lost node as alive for a while
            while len(tried_nodes) < MAX_NODES_TRIED and not self._must_end():
                node_id = _largest_node(apart_from=tried_nodes)
                if node_id is None:
                    break
                tried_nodes.add(node_id)
                try:
                    return self._run_on(node_id, task, show_progress)
                except ray.exceptions.RayError as error:
                    outcome = DataOutcome(obstacle=_last_line(error))
            return outcome

    def close(self) -> None:
        """End the running task at once. What it has stored so far is kept for the next run."""
        self._closed.set()
        if self._running.acquire(timeout=CLOSE_TIMEOUT):
            self._running.release()

    def _must_end(self) -> bool:
        return self._closed.is_set() or self._cluster.health.lost

    def _run_on(self, node_id: str, task: DataTask, show_progress: Callable[[str], None]) -> DataOutcome:
        variables = train.hub_variables_for(task.shape, task.trial)
        runtime_env = self._cluster.runtime_env(task.shape, needs_fresh_imports=bool(variables))
        actor_class = ray.remote(_Preparer).options(
            num_cpus=0, max_concurrency=2, runtime_env=runtime_env, scheduling_strategy=nodes.pinned_to(node_id)
        )
        actor = actor_class.remote(task.assignment, variables)
        try:
            return self._follow(actor, task, show_progress)
        finally:
            if ray.is_initialized() and not self._cluster.health.lost:  # or the call would hang, or start a cluster
                with contextlib.suppress(ray.exceptions.RayError):
                    ray.kill(actor)

    def _follow(self, actor: ActorHandle, task: DataTask, show_progress: Callable[[str], None]) -> DataOutcome:
        """Have the actor prepare the data, and pass on each new line of its progress until it has ended."""
        name = f"{task.assignment.storage.sweep}/{task.assignment.id} (preparing data)"
        outcome = actor.run.options(name=name, enable_task_events=True).remote()
        progress = actor.progress.remote()
        last_line = ""
        last_line_at = time.monotonic()
        while not self._must_end():
            if ray.wait([outcome], timeout=POLL_EVERY)[0]:
                return ray.get(outcome)
            if ray.wait([progress], timeout=0)[0]:
                line = ray.get(progress)
                progress = actor.progress.remote()
                if line != last_line:
                    last_line = line
                    last_line_at = time.monotonic()
                    show_progress(line)
            if time.monotonic() - last_line_at > task.stall_limit:
                return DataOutcome(obstacle="It was silent for longer than limits.stall.")
        return NOT_RUN


def _largest_node(apart_from: set[str]) -> str | None:
    """Return the id of the node with the most CPUs that is not being drained. Among equals it is the driver's own."""
    own_id = nodes.this_node_id()
    draining = queries.draining_nodes()
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes.live_nodes()}
    usable_ids = [node_id for node_id in cpus if node_id not in draining and node_id not in apart_from]
    return max(usable_ids, key=lambda node_id: (cpus[node_id], node_id == own_id), default=None)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
