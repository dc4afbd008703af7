"""Implements the driver's `Cluster` on Ray. Each worker group is a Train run whose workers take trial after trial.

A group's shape is what it asks of the cluster: its workers, their resources and their environment. The protocol
`driver.pool.Cluster` describes the public methods that have no docstring here.
"""

import contextlib
import os
import queue
import re
import threading
import time
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.util.placement_group import PlacementGroup

from orchestrator.cluster import nodes, train_worker
from orchestrator.cluster.health import HealthMonitor
from orchestrator.cluster.hooks import patches
from orchestrator.cluster.mailbox import Mailbox
from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import ClusterLost
from orchestrator.core.messages import Action, Answer, CoreLoan, GroupClosed, Notice, Stacks
from orchestrator.driver.capacity import Capacity, Shape
from orchestrator.driver.stalls import STACKS_PATIENCE
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.training.devices import DEVICES
from orchestrator.worker import stacks

MAX_MAILBOX_CALLS = 100_000  # at once. Every worker always has calls that wait
MAX_ERROR_CHARACTERS = 3000
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


class RayCluster:
    """The worker groups on a Ray cluster, and the mailbox through which the driver talks to them.

    Args:
        events: The driver's queue, which gets all that the groups do.
        embedded: Whether the cluster is one that this process has started.
        scratch: A folder for Train's own files.
        name: The mailbox's name, which is unique on the cluster.
    """

    def __init__(self, events: queue.SimpleQueue[Any], embedded: bool, scratch: str, name: str) -> None:
        self.scratch = scratch
        self.name = name
        self._events = events
        self._embedded = embedded
        mailbox_class = ray.remote(Mailbox).options(
            name=name,
            num_cpus=0,
            max_concurrency=MAX_MAILBOX_CALLS,
            scheduling_strategy=nodes.pinned_to(nodes.this_node_id()),
            enable_task_events=False,
        )
        self.mailbox = mailbox_class.remote()
        self.health = HealthMonitor(embedded, self._events.put)
        self._closing = False
        self._group_threads: list[threading.Thread] = []
        self._receiver = threading.Thread(target=self._forward_events, name="mailbox", daemon=True)
        self._receiver.start()

    def serve(self, spec: Spec) -> None:
        """Make this the sweep for which new groups are started.

        Its first trial determines which modules their workers preload, and whether trials launch another program.
        """
        self._example_trial = spec.cells[0].first

    def poll(self) -> Capacity:
        self.health.gcs_call_started = time.monotonic()
        capacity = nodes.capacity(fixed=self._embedded)
        self.health.gcs_call_started = None
        return capacity

    def start_group(self, group: int, shape: Shape, keep_off: frozenset[str]) -> None:
        arguments = (group, shape, keep_off, self._example_trial)
        thread = threading.Thread(target=self._run_group, args=arguments, name=f"group-{group}", daemon=True)
        still_running = [other for other in self._group_threads if other.is_alive()]
        self._group_threads = [*still_running, thread]
        thread.start()

    def close_group(self, group: int, cause: str) -> None:
        self.mailbox.close.remote(GroupClosed(group=group, cause=cause))

    def assign(self, group: int, assignment: Assignment) -> None:
        self.mailbox.assign.remote(group, assignment)

    def answer(self, group: int, answer: Answer) -> None:
        self.mailbox.answer.remote(group, answer)

    def notify(self, group: int, attempt_id: str, action: Action) -> None:
        self.mailbox.notify.remote(group, Notice(attempt_id=attempt_id, action=action))

    def ask_for_forks(self, group: int, attempt_id: str, steps: frozenset[int]) -> None:
        self.mailbox.notify.remote(group, Notice(attempt_id=attempt_id, forks=steps))

    def lend_cores(self, group: int, attempt_id: str, loan: CoreLoan) -> None:
        self.mailbox.notify.remote(group, Notice(attempt_id=attempt_id, loan=loan))

    def ask_for_stacks(self, group: int, attempt_id: str) -> None:
        def read_and_post() -> None:
            self._events.put(Stacks(attempt_id=attempt_id, text=self._read_stacks(group)))

        threading.Thread(target=read_and_post, name="stacks", daemon=True).start()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the groups to end, and then kill the mailbox.

        The caller must have closed the groups. If Ray has died, this returns at once.
        """
        self._closing = True
        deadline = time.monotonic() + timeout
        self.health.close()
        if self.health.lost:  # a call to Ray would hang, or end this process
            patches.forbid_auto_start()
            return
        for thread in self._group_threads:
            thread.join(max(deadline - time.monotonic(), 0))
        ray.kill(self.mailbox)
        self._receiver.join(timeout)

    def _forward_events(self) -> None:
        """Move events from the mailbox to the driver's queue, until the mailbox is gone."""
        try:
            while True:
                for event in ray.get(self.mailbox.receive.remote()):
                    self._events.put(event)
        except Exception as error:
            if self._closing or self.health.check_lost():  # the monitor reports a dead cluster in its own words
                return
            text = f"The link to the workers broke. The same command continues. Ray says: {error}"
            self._events.put(ClusterLost(text))

    def _read_stacks(self, group: int) -> str:
        """Return the stack traces of a group's ranks, each read by a task on its node."""
        read_stack = ray.remote(num_cpus=0, max_retries=0)(stacks.read)
        text = ""
        with contextlib.suppress(ray.exceptions.RayError):
            peers = ray.get(self.mailbox.peers.remote(group))
            requests = {}
            for rank, peer in sorted(peers.items()):
                task = read_stack.options(scheduling_strategy=nodes.pinned_to(peer.node))
                requests[rank] = task.remote(peer.pid, peer.stack_file)
            answered, _ = ray.wait(list(requests.values()), num_returns=len(requests), timeout=STACKS_PATIENCE)
            for rank, request in requests.items():
                text += f"\nRank {rank}:\n"
                text += ray.get(request) if request in answered else "  Its node does not answer."
        return text

    def _run_group(self, group: int, shape: Shape, keep_off: frozenset[str], example_trial: TrialSpec) -> None:
        """Run a group for its whole life, and then tell the mailbox why it ended.

        If the driver has closed the group itself, the mailbox ignores this second cause.
        """
        error_text = "its workers ended"
        try:
            self._fit(group, shape, keep_off, example_trial)
        except Exception as error:
            error_text = _COLOUR_CODE.sub("", str(error))
        if not ray.is_initialized():  # a call after the shutdown would start a new cluster
            return
        closed = GroupClosed(group=group, cause=_cause_of_loss(error_text), details=error_text[-MAX_ERROR_CHARACTERS:])
        with contextlib.suppress(ray.exceptions.RayError):
            self.mailbox.close.remote(closed)

    def _fit(self, group: int, shape: Shape, keep_off: frozenset[str], example_trial: TrialSpec) -> None:
        """Start a group's Train run, and block until it ends. Raises when a worker is lost."""
        # The two functions below are pickled for other processes, so they must not refer to `self`.
        mailbox = self.mailbox
        device = shape.device
        preload = example_trial.config.preload()
        launches_process = example_trial.recipe.launches_process
        variables = DEVICES[device].hiding_gpus(set_by_user=dict(shape.env))
        hub_variables = hub_variables_for(shape, example_trial)
        # The fork server of a cluster that another process has started may have read another address of the hub.
        needs_fresh_imports = bool(hub_variables) and not self._embedded

        def register_run(controller: ActorHandle, placement: PlacementGroup | None) -> None:
            mailbox.register_run.remote(group, controller, placement)

        def serve_trials() -> None:
            train_worker.serve(mailbox, group, device, preload, launches_process, variables | hub_variables)

        bundle = dict(shape.bundle)
        scaling_config = ScalingConfig(
            num_workers=shape.workers,
            use_gpu="GPU" in bundle,
            resources_per_worker=bundle,
            placement_strategy="SPREAD" if shape.spread else "PACK",
            label_selector=nodes.selector_without(keep_off),
        )
        run_config = RunConfig(
            name=f"{self.name}-{group}",
            storage_path=self.scratch,
            # Train restarts nothing, so that limits.retries is the only count.
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            worker_runtime_env=self.runtime_env(shape, needs_fresh_imports),
        )
        # This is not TorchTrainer. The workers set up torch.distributed themselves, so no other process imports torch,
        # and nothing listens on every interface.
        trainer_class = patches.trainer_class(register_run)
        trainer_class(serve_trials, scaling_config=scaling_config, run_config=run_config).fit()

    def runtime_env(self, shape: Shape, needs_fresh_imports: bool) -> dict[str, object]:
        """Return Ray's runtime environment for the workers of a shape."""
        threads = max(int(dict(shape.bundle)["CPU"]), 1)
        # A worker may start as a fork of the "heavy" server, which has imported the recipe's libraries already. Those
        # read variables and thread counts when they load, so a worker that needs other settings starts afresh.
        may_fork = not shape.env and threads == 1 and not needs_fresh_imports
        variables = {"SWEEP_FORK_SERVER": "heavy" if may_fork else "none", "OMP_NUM_THREADS": str(threads)}
        if self._embedded or "SWEEP_HOME" in os.environ:  # a head of ours has another HOME, which workers would inherit
            variables["HOME"] = os.path.expanduser("~")
        variables.update(shape.env)
        runtime_env: dict[str, object] = {"env_vars": variables}
        if shape.packages:
            runtime_env["pip"] = list(shape.packages)
        return runtime_env


def hub_variables_for(shape: Shape, example_trial: TrialSpec) -> dict[str, str]:
    """Return the driver's HF_ENDPOINT for workers that may read repositories, since their commits are pinned there."""
    may_read_hub = example_trial.recipe.shares_workers or any(example_trial.config.hub_names())
    if not may_read_hub or "HF_ENDPOINT" not in os.environ or "HF_ENDPOINT" in dict(shape.env):
        return {}
    return {"HF_ENDPOINT": os.environ["HF_ENDPOINT"]}


def _cause_of_loss(error_text: str) -> str:
    """Return in a few words why a group ended, judged by the text of Train's error."""
    if "running low on memory" in error_text or "OutOfMemoryError" in error_text:
        return "Ray ended a worker because its node ran out of memory"
    if "node has died" in error_text or "node was terminated" in error_text:
        return "its node was lost"
    return "a worker process died: it crashed, or was killed, perhaps for lack of memory"
