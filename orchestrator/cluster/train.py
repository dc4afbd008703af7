"""The driver's Cluster on Ray. Each worker group is a Ray Train run whose workers take trial after trial."""

import contextlib
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig

from orchestrator.cluster import connection, link
from orchestrator.cluster.health import Health
from orchestrator.cluster.hooks import patches
from orchestrator.cluster.mailbox import Mailbox
from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import ClusterLost
from orchestrator.core.messages import Action, Answer, GroupClosed, Notice, Stacks
from orchestrator.driver.capacity import Capacity, Shape
from orchestrator.driver.silence import STACKS_PATIENCE
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.worker import stacks

log = logging.getLogger(__name__)


class RayCluster:
    def __init__(self, events: queue.SimpleQueue[Any], embedded: bool, scratch: str, name: str) -> None:
        self._events, self._embedded, self.scratch, self.name = events, embedded, scratch, name
        here = connection.on_node(ray.get_runtime_context().get_node_id())
        options = {"num_cpus": 0, "max_concurrency": 100_000, "scheduling_strategy": here, "enable_task_events": False}
        self.mailbox = ray.remote(Mailbox).options(name=name, **options).remote()
        self.health = Health(embedded, self._events.put)
        self._closing = False
        self._threads: list[threading.Thread] = []
        self._receiver = threading.Thread(target=self._receive, name="mailbox", daemon=True)
        self._receiver.start()

    def serve(self, spec: Spec, on_poll: Callable[[], None]) -> None:
        """From now on, groups are started for this sweep."""
        self._config, self._on_poll = spec.cells[0].first, on_poll

    def _receive(self) -> None:
        try:
            while True:
                for event in ray.get(self.mailbox.receive.remote()):
                    self._events.put(event)
        except Exception as error:
            if not self._closing and not self.health.check():
                text = f"The link to the workers broke. The same command continues. Ray says: {error}"
                self._events.put(ClusterLost(text))

    def poll(self) -> Capacity:
        self._on_poll()
        self.health.asked = time.monotonic()
        found, self.health.asked = connection.capacity(self._embedded), None
        return found

    def start_group(self, group: int, shape: Shape) -> None:
        thread = threading.Thread(
            target=self._live, args=(group, shape, self._config), name=f"group-{group}", daemon=True
        )
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        thread.start()

    def close_group(self, group: int, cause: str) -> None:
        self.mailbox.close.remote(GroupClosed(group, cause))

    def assign(self, group: int, assignment: Assignment) -> None:
        self.mailbox.assign.remote(group, assignment)

    def answer(self, group: int, answer: Answer) -> None:
        self.mailbox.answer.remote(group, answer)

    def notify(self, group: int, attempt_id: str, action: Action) -> None:
        self.mailbox.notify.remote(group, Notice(attempt_id, action))

    def ask_for_forks(self, group: int, attempt_id: str, steps: frozenset[int]) -> None:
        self.mailbox.notify.remote(group, Notice(attempt_id, forks=steps))

    def ask_for_stacks(self, group: int, attempt_id: str) -> None:
        def ask() -> None:
            read, text = ray.remote(num_cpus=0, max_retries=0)(stacks.read), ""
            with contextlib.suppress(ray.exceptions.RayError):
                asked = {
                    rank: read.options(scheduling_strategy=connection.on_node(x.node)).remote(x.pid, x.stack_file)
                    for rank, x in sorted(ray.get(self.mailbox.peers.remote(group)).items())
                }
                answered = ray.wait(list(asked.values()), num_returns=len(asked), timeout=STACKS_PATIENCE)[0]
                for rank, own in asked.items():
                    text += f"\nRank {rank}:\n"
                    text += ray.get(own) if own in answered else "  Its node does not answer."
            self._events.put(Stacks(attempt_id, text))

        threading.Thread(target=ask, name="stacks", daemon=True).start()

    def close(self, patience: float) -> None:
        self._closing, deadline = True, time.monotonic() + patience
        self.health.close()
        if self.health.lost:  # a call to Ray would hang, or end this process
            patches.forbid_auto_start()
            return
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        ray.kill(self.mailbox)
        self._receiver.join(patience)

    def _live(self, group: int, shape: Shape, config: TrialSpec) -> None:
        text = "its workers ended"
        try:
            self._fit(group, shape, config)
        except Exception as error:
            text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        if ray.is_initialized():  # a call after the shutdown would start a new cluster
            with contextlib.suppress(ray.exceptions.RayError):
                self.mailbox.close.remote(GroupClosed(group, _cause(text), text[-3000:]))

    def _fit(self, group: int, shape: Shape, config: TrialSpec) -> None:
        """Blocks for the group's whole life, and raises when a worker is lost."""
        bundle, mailbox, preload, launches = (
            dict(shape.bundle),
            self.mailbox,
            config.config.preload(),
            config.recipe.launches_process,
        )
        threads = max(int(bundle["CPU"]), 1)
        # Variables and thread counts are read when libraries load, which for a fork has already happened.
        variables = {
            "SWEEP_FORK_SERVER": "none" if shape.env or threads > 1 else "heavy",
            "OMP_NUM_THREADS": str(threads),
        }
        hidden = self._embedded or "SWEEP_HOME" in os.environ  # a head of ours has another HOME
        variables |= ({"HOME": os.path.expanduser("~")} if hidden else {}) | dict(shape.env)
        # The workers set up torch.distributed themselves, so no other process imports torch, and nothing listens on
        # every interface.
        patches.trainer_class(lambda controller: mailbox.enlist.remote(group, controller))(
            lambda: link.serve(mailbox, group, shape.device, preload, launches),
            scaling_config=ScalingConfig(
                num_workers=shape.workers,
                use_gpu="GPU" in bundle,
                resources_per_worker=bundle,
                placement_strategy="SPREAD" if shape.spread else "PACK",
            ),
            run_config=RunConfig(
                name=f"{self.name}-{group}",
                storage_path=self.scratch,
                # Train restarts nothing, so that limits.retries is the only count.
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
                worker_runtime_env={"env_vars": variables, **({"pip": list(shape.packages)} if shape.packages else {})},
            ),
        ).fit()


def _cause(text: str) -> str:
    if "running low on memory" in text or "OutOfMemoryError" in text:
        return "Ray ended a worker because its node ran out of memory"
    if "node has died" in text or "node was terminated" in text:
        return "its node was lost"
    return "a worker process died: it crashed, or was killed, perhaps for lack of memory"
