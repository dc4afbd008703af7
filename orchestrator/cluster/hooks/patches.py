"""The hooks' code. Private names are imported only where their hook is on."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray

from orchestrator.cluster import hooks


def trainer_class(enlist: Callable[[Any], object]) -> Any:
    """TorchTrainer's base class. `enlist` is given the run's controller, whose `abort` ends it."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def __init__(self, *arguments: Any, run_config: Any, **options: Any) -> None:
            run_config.callbacks = [_abort(enlist)] if hooks.ABORT.on else []
            run_config.callbacks += [_no_barrier()] if hooks.FEWER_ACTORS.on else []
            super().__init__(*arguments, run_config=run_config, **options)

        def _initialize_and_run_controller(self, **options: Any) -> Any:
            if hooks.NO_STANDING_REQUEST.on:
                options["scaling_policy"] = _no_standing_request(self.scaling_config)
            return super()._initialize_and_run_controller(**options)

        def _create_default_callbacks(self) -> list[Any]:
            unused = ("PlacementGroupCleanerCallback", "DatasetsCallback") if hooks.FEWER_ACTORS.on else ()
            return [x for x in super()._create_default_callbacks() if type(x).__name__ not in unused]

    return Trainer


def _abort(enlist: Callable[[Any], object]) -> Any:
    """fit() in a thread has no other way to be stopped."""
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.controller.state import AbortedState

    class Abort(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            enlist(ray.get_runtime_context().current_actor)

        def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
            if isinstance(current_state, AbortedState):  # all is released, but it would sleep until its next poll
                ray.kill(ray.get_runtime_context().current_actor)

    return Abort()


def _no_standing_request(scaling_config: Any) -> Any:
    """Train asks the autoscaler to keep room for each running group. A placement group that waits is demand enough."""
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    silent = dict.fromkeys(("after_controller_start", "_maybe_send_resource_request"), lambda *_, **__: None)
    return type("NoStandingRequest", (FixedScalingPolicy,), silent)(scaling_config)


def _no_barrier() -> Any:
    """Ends the actor behind ray.train.report."""
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    class NoBarrier(WorkerGroupCallback):
        def after_worker_group_start(self, worker_group: Any) -> None:
            ray.kill(worker_group.get_worker_group_state().sync_actor)

    return NoBarrier()


def lean_trial_class(trainable: type) -> Any:
    """Without Tune's five round trips, folder, snapshot and windows of metrics. Only callbacks would read those."""
    from ray.tune.experiment import Trial

    class LeanTrial(Trial):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, stub=True, **options)
            self.relative_logdir = self.storage.trial_dir_name = "trials"
            self.run_metadata.update_metric = lambda *_, **__: None

        def get_json_state(self) -> tuple[str, str]:
            return "{}", "{}"

        def get_trainable_cls(self) -> type:
            return trainable

        def set_ray_actor(self, ray_actor: Any) -> None:
            self.temporary_state.ray_actor = ray_actor

    return LeanTrial


def forget_finished(controller: Any) -> None:
    """Tune walks over all of its trials whenever none runs, which would make a sweep's cost quadratic."""
    if len(trials := controller.get_trials()) > 200:
        trials[:] = [trial for trial in trials if not trial.is_finished()] or trials[-1:]


@contextlib.contextmanager
def remarks_to(write: Callable[[str], None]) -> Iterator[None]:
    """Ray prints its nodes' remarks, such as each worker's death, whatever `log_to_driver` says."""
    with contextlib.ExitStack() as stack:
        if hooks.QUIET.on:
            stack.callback(setattr, ray._private.worker, "print_to_stdstream", ray._private.worker.print_to_stdstream)
            ray._private.worker.print_to_stdstream = lambda data, *_, **__: write("\n".join(data["lines"]))
        yield


def forbid_auto_start() -> None:
    """Threads that were stuck in a dead cluster wake at the shutdown, and their next call would start a new one."""
    if hooks.NO_AUTO_START.on:
        ray._private.auto_init_hook.enable_auto_connect = False


def trim_head(dashboard: bool) -> None:
    """Call before the embedded cluster starts."""
    if "SWEEP_FORK_SOCKETS" in os.environ and hooks.FORK.on:
        stock = Path(ray.__file__).parent / "_private" / "workers" / ray._private.ray_constants.SETUP_WORKER_FILENAME
        os.environ["SWEEP_RAY_LAUNCHER"] = str(stock)
        ray._private.ray_constants.SETUP_WORKER_FILENAME = str(Path(__file__).with_name("launcher.py"))
    for service in ("monitor", *(() if dashboard else ("api_server", "log_monitor"))):
        if hooks.FEWER_SERVICES.on:
            setattr(ray._private.node.Node, f"start_{service}", lambda *_, **__: None)
