"""Starts one warm group: a Ray Train run whose workers take trial after trial."""

from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.controller.state import AbortedState
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestrator.engine import worker
from orchestrator.engine.shapes import Shape


class _Enlist(ControllerCallback):
    def __init__(self, mailbox: Any, number: int) -> None:
        self.mailbox, self.number = mailbox, number

    def after_controller_start(self, train_run_context: Any) -> None:
        self.mailbox.enlist_controller.remote(self.number, ray.get_runtime_context().current_actor)

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        if isinstance(current_state, AbortedState):  # all is released, but it would sleep until its next poll
            ray.kill(ray.get_runtime_context().current_actor)


class _NoBarrier(WorkerGroupCallback):
    """Ends the actor behind ray.train.report, which would keep a process on the head for each slot."""

    def after_worker_group_start(self, worker_group: Any) -> None:
        ray.kill(worker_group.get_worker_group_state().sync_actor)


class _NoStandingRequest(FixedScalingPolicy):
    """Train also asks the autoscaler to keep room for each running group, and the autoscaler may meet that
    by keeping an idle node. A placement group that waits is demand enough."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _WarmTrainer(DataParallelTrainer):
    """TorchTrainer's base class. The workers set up torch.distributed themselves, so that the driver and
    the controller need not import torch, and so that nothing listens on every interface."""

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        return super()._initialize_and_run_controller(
            **options | {"scaling_policy": _NoStandingRequest(self.scaling_config)}
        )

    def _create_default_callbacks(self) -> list[Any]:
        # Each would start an actor for the group. An abort releases our placement groups, and there is no Ray Data.
        unused = PlacementGroupCleanerCallback, DatasetsCallback
        return [x for x in super()._create_default_callbacks() if not isinstance(x, unused)]


def run_group(mailbox: Any, number: int, shape: Shape, preload: list[str], scratch: str, label: str) -> None:
    """Blocks for the group's whole life, and raises when a worker is lost."""
    bundle = dict(shape.bundle)
    threads = max(int(bundle["CPU"]), 1)
    # Variables and thread counts are read when libraries load, which for a fork has already happened.
    forkable = not shape.env and threads == 1
    variables = {
        "SWEEP_FORK_SERVER": "heavy" if forkable else "none",
        "OMP_NUM_THREADS": str(threads),
        **dict(shape.env),
    }
    _WarmTrainer(
        worker.serve,
        train_loop_config={"mailbox": mailbox, "number": number, "device": shape.device, "preload": preload},
        scaling_config=ScalingConfig(
            num_workers=shape.workers,
            use_gpu="GPU" in bundle,
            resources_per_worker=bundle,
            placement_strategy="SPREAD" if shape.spread else "PACK",
        ),
        run_config=RunConfig(
            name=f"{label}-{number}",
            storage_path=scratch,
            # Train restarts nothing, so that limits.retries is the only count.
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            worker_runtime_env={"env_vars": variables, **({"pip": list(shape.packages)} if shape.packages else {})},
            callbacks=[_Enlist(mailbox, number), _NoBarrier()],
        ),
    ).fit()
