"""Holds the hooks that replace or override parts of Ray. A private name is imported only where its hook is on.

That is why the classes are defined inside functions. Ray pickles such classes by value for its other processes.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
from ray.actor import ActorHandle

from orchestrator.cluster import hooks
from orchestrator.cluster.agent_ports import reserve_agent_ports
from orchestrator.cluster.hooks import task_events

if TYPE_CHECKING:
    from ray._private.node import Node
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2._internal.execution.worker_group import WorkerGroup
    from ray.tune.execution.tune_controller import TuneController
    from ray.util.placement_group import PlacementGroup

Register = Callable[[ActorHandle, "PlacementGroup | None"], object]
UNUSED_TRAIN_CALLBACKS = ("PlacementGroupCleanerCallback", "DatasetsCallback")  # each would start an actor
MAX_TUNE_TRIALS = 200  # when Tune holds more trials than this, the finished ones are dropped
NODE_CHECK_EVERY = 0.05  # seconds


def trainer_class(register: Register) -> type:
    """Return a subclass of DataParallelTrainer, TorchTrainer's base class, that applies the hooks that are on.

    `register` is called with the run's controller actor, whose `abort` method ends the run. It is called again with
    the run's placement group too, once that has been asked for.
    """
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        """A Train run that can be aborted, asks nothing of the autoscaler, and has fewer helper actors."""

        def __init__(self, *arguments: object, run_config: "RunConfig", **options: object) -> None:
            run_config.callbacks = []
            if hooks.ABORT.on:
                run_config.callbacks.append(_abort_callback(register))
            if hooks.FEWER_ACTORS.on:
                run_config.callbacks.append(_no_barrier_callback())
            if hooks.ONLY_TRIALS_LISTED.on:
                run_config.callbacks.append(_unlisted_workers_callback())
            super().__init__(*arguments, run_config=run_config, **options)

        def _initialize_and_run_controller(self, **options: object) -> object:
            if hooks.NO_STANDING_REQUEST.on:
                options["scaling_policy"] = _policy_without_standing_request(self.scaling_config)
            return super()._initialize_and_run_controller(**options)

        def _create_default_callbacks(self) -> list[object]:
            unused = UNUSED_TRAIN_CALLBACKS if hooks.FEWER_ACTORS.on else ()
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if type(callback).__name__ not in unused]

    return Trainer


def _abort_callback(register: Register) -> object:
    """Return a Train callback that hands out the controller, since fit() in a thread has no other way to be stopped.

    It hands out the placement group too, since the controller hears no abort while it starts its workers.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.controller.state import AbortedState

    class Abort(ControllerCallback):
        def after_controller_start(self, train_run_context: object) -> None:
            from ray.train.v2._internal.execution.worker_group import worker_group

            controller = ray.get_runtime_context().current_actor
            register(controller, None)

            def create_and_register(*arguments: Any, **options: Any) -> "PlacementGroup":
                placement = ray.util.placement_group(*arguments, **options)
                register(controller, placement)
                return placement

            worker_group.placement_group = create_and_register  # this process runs no other group

        def after_controller_state_update(self, previous_state: object, current_state: object) -> None:
            # An aborted controller has released everything, but would sleep until its next poll before it exits.
            if isinstance(current_state, AbortedState):
                ray.kill(ray.get_runtime_context().current_actor)

    return Abort()


def _policy_without_standing_request(scaling_config: "ScalingConfig") -> object:
    """Return a scaling policy that does not ask the autoscaler to keep room for the group for as long as it runs.

    The autoscaler still adds nodes for a new group, since it sees that group's pending placement group.
    """
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    class NoStandingRequest(FixedScalingPolicy):
        def after_controller_start(self, *_: object, **__: object) -> None:
            pass

        def _maybe_send_resource_request(self, *_: object, **__: object) -> None:
            pass

    return NoStandingRequest(scaling_config)


def _no_barrier_callback() -> object:
    """Return a Train callback that ends the actor behind ray.train.report, which nothing calls."""
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    class NoBarrier(WorkerGroupCallback):
        def after_worker_group_start(self, worker_group: "WorkerGroup") -> None:
            ray.kill(worker_group.get_worker_group_state().sync_actor)

    return NoBarrier()


def _unlisted_workers_callback() -> object:
    """Return a Train callback that keeps the controller's calls to its workers out of Ray's list of tasks."""
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class UnlistedWorkers(ControllerCallback):
        def after_controller_start(self, train_run_context: object) -> None:
            task_events.unlist_new_actors()

    return UnlistedWorkers()


def lean_trial_class(trainable: type) -> type:
    """Return Tune's Trial class without the work that only callbacks need.

    That work is five round trips, a folder, a snapshot and windows of metrics, for each trial.
    """
    from ray.tune.experiment import Trial

    class LeanTrial(Trial):
        """A Tune trial that shares one folder with all others, and keeps no state."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, stub=True, **options)
            self.relative_logdir = "trials"
            self.storage.trial_dir_name = "trials"
            self.run_metadata.update_metric = lambda *_, **__: None

        def get_json_state(self) -> tuple[str, str]:
            return "{}", "{}"

        def get_trainable_cls(self) -> type:
            return trainable

        def set_ray_actor(self, ray_actor: ActorHandle) -> None:
            self.temporary_state.ray_actor = ray_actor

    return LeanTrial


def forget_finished(controller: "TuneController") -> None:
    """Drop the finished trials from Tune's list, which is never left empty.

    Tune walks over all of its trials whenever none runs, which would make a sweep's cost quadratic.
    """
    trials = controller.get_trials()
    if len(trials) > MAX_TUNE_TRIALS:
        unfinished = [trial for trial in trials if not trial.is_finished()]
        trials[:] = unfinished if unfinished else trials[-1:]


@contextlib.contextmanager
def redirect_node_messages(write: Callable[[str], None]) -> Iterator[None]:
    """Send Ray's messages about its nodes, such as each worker's death, to `write` during the block.

    Ray would print these even with `log_to_driver` off.
    """
    if not hooks.QUIET.on:
        yield
        return
    original = ray._private.worker.print_to_stdstream
    ray._private.worker.print_to_stdstream = lambda data, *_, **__: write("\n".join(data["lines"]))
    try:
        yield
    finally:
        ray._private.worker.print_to_stdstream = original


def forbid_auto_start() -> None:
    """Keep Ray from starting a new cluster when threads that were stuck in a dead one wake up and call it again."""
    if hooks.NO_AUTO_START.on:
        ray._private.auto_init_hook.enable_auto_connect = False


def start_workers_as_forks() -> None:
    """Make Ray start its processes through `launcher.py`, if the fork servers run. Call this before `ray.init`."""
    if "SWEEP_FORK_SOCKETS" not in os.environ or not hooks.FORK.on:
        return
    constants = ray._private.ray_constants
    ray_launcher = Path(ray.__file__).parent / "_private" / "workers" / constants.SETUP_WORKER_FILENAME
    os.environ["SWEEP_RAY_LAUNCHER"] = str(ray_launcher)
    constants.SETUP_WORKER_FILENAME = str(Path(__file__).with_name("launcher.py"))


def wait_for_slow_node() -> None:
    """Make Ray wait for the node that this process starts, for as long as its raylet lives.

    Ray gives the node 30 s and its agents 15 s, and has no setting for either.
    """
    if not hooks.SLOW_START.on:
        return
    start_processes = ray._private.node.Node.start_ray_processes

    def start_and_wait(node: "Node") -> None:
        ports = reserve_agent_ports(node.node_ip_address)
        node._ray_params.update(**ports._asdict())
        # Ray does not pass this one on to the raylet, which looks for it in a file.
        port_name = ray._raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME
        ray._raylet.persist_port(
            node.get_session_dir_path(), node.node_id, port_name, ports.dashboard_agent_listen_port
        )
        start_processes(node)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        while not _has_registered(node):
            if raylet.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError("The raylet has ended.")
            time.sleep(NODE_CHECK_EVERY)

    ray._private.node.Node.start_ray_processes = start_and_wait


def _has_registered(node: "Node") -> bool:
    try:
        ray._private.services.get_node(node.gcs_address, node.node_id)
    except RuntimeError:
        return False
    return True


def skip_unused_services(dashboard: bool) -> None:
    """Keep the embedded head from starting services that nothing uses. Call this before `ray.init`.

    Those are the autoscaler, which Ray calls `monitor`, and without a dashboard also the API server and log monitor.
    """
    if not hooks.FEWER_SERVICES.on:
        return
    unused = ["monitor"] if dashboard else ["monitor", "api_server", "log_monitor"]
    for service in unused:
        setattr(ray._private.node.Node, f"start_{service}", lambda *_, **__: None)
