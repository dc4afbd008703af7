"""Lists every use of Ray's private parts, each with its benefit. A sweep can run without any of them.

Each such use is called a hook. Each process asks a hook whether it is `on` before using it, and the driver tells the
user about the hooks that are off.
"""

import functools
import importlib.metadata
import logging
import pkgutil
import sys
from dataclasses import dataclass

log = logging.getLogger(__name__)

TESTED = "2.61"  # the minor version of Ray


def version() -> str:
    """Return Ray's version without importing Ray, which the rerun of a finished sweep does not need."""
    if "ray" in sys.modules:
        return str(sys.modules["ray"].__version__)
    return importlib.metadata.version("ray")


def is_tested() -> bool:
    """Tell whether the installed Ray is the minor version that the hooks were tested with."""
    return version().startswith(f"{TESTED}.")


@dataclass(frozen=True, kw_only=True)
class Hook:
    """One use of Ray's private parts."""

    benefit: str  # it ends the sentence "this run goes without ..."
    needs: tuple[str, ...]  # MODULE:NAME of all that it calls, replaces or overrides
    # This is True for a hook that gives a feature. One that only saves time or output is off on an untested version.
    tried_on_any_version: bool = False

    @functools.cached_property
    def missing_name(self) -> str | None:
        """The first name that the hook needs and the installed Ray lacks, or None."""
        for name in self.needs:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                return name
        return None

    @property
    def is_allowed(self) -> bool:
        """Whether the hook may be tried on the installed version."""
        return is_tested() or self.tried_on_any_version

    @property
    def on(self) -> bool:
        """Whether the hook is to be used."""
        return self.is_allowed and not self.missing_name


_TRAIN = "ray.train.v2._internal"
_TRAINER = "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer"
_CALLBACK = f"{_TRAIN}.execution.callback"
_POLICY = f"{_TRAIN}.execution.scaling_policy:FixedScalingPolicy"

ABORT = Hook(
    benefit="ending a worker group at once, also one that still waits for nodes",
    needs=(
        f"{_CALLBACK}:ControllerCallback.after_controller_start",
        f"{_CALLBACK}:ControllerCallback.after_controller_state_update",
        f"{_TRAIN}.execution.controller.controller:TrainController.abort",
        f"{_TRAIN}.execution.controller.state:AbortedState",
        f"{_TRAIN}.execution.worker_group.worker_group:placement_group",
    ),
    tried_on_any_version=True,
)
NO_STANDING_REQUEST = Hook(
    benefit="an autoscaler that takes idle nodes back while other trials run",
    needs=(
        f"{_POLICY}.after_controller_start",
        f"{_POLICY}._maybe_send_resource_request",
        f"{_TRAINER}._initialize_and_run_controller",
    ),
    tried_on_any_version=True,
)
NODE_TYPES = Hook(
    benefit="knowing the nodes that an autoscaler could add, where there is no `ray up` config to read",
    needs=("ray._private.state:state.get_cluster_config",),
    tried_on_any_version=True,
)
DRAINS = Hook(
    benefit="trials that save and move when their node is being drained",
    needs=("ray._private.state:state.get_draining_nodes",),
    tried_on_any_version=True,
)
SHARES = Hook(
    benefit="sharing the cluster fairly with other sweeps and other Ray work",
    needs=(
        "ray.experimental.internal_kv:internal_kv_get_gcs_client",
        "ray._raylet:InnerGcsClient.internal_kv_put",
        "ray._raylet:InnerGcsClient.internal_kv_keys",
        "ray._raylet:InnerGcsClient.internal_kv_multi_get",
        "ray._raylet:InnerGcsClient.internal_kv_del",
        "ray._raylet:InnerGcsClient.get_cluster_resource_state",
        "ray.core.generated.autoscaler_pb2:GetClusterResourceStateReply",
    ),
    tried_on_any_version=True,
)
NO_AUTO_START = Hook(
    benefit="a clean end after Ray has died",
    needs=("ray._private.auto_init_hook:enable_auto_connect",),
    tried_on_any_version=True,
)
SESSIONS = Hook(
    benefit="functions that call tune.report or ray.train.report",
    needs=(
        f"{_TRAIN}.execution.train_fn_utils:DistributedTrainFnUtils",
        f"{_TRAIN}.execution.train_fn_utils:set_train_fn_utils",
        "ray.train._internal.session:_session",
    ),
    tried_on_any_version=True,
)
SLOW_START = Hook(
    benefit="a cluster of its own that starts on a busy machine too",
    needs=(
        "ray._private.node:Node.start_ray_processes",
        "ray._private.services:get_node",
        "ray._raylet:persist_port",
        "ray._raylet:DASHBOARD_AGENT_LISTEN_PORT_NAME",
    ),
)
FEWER_ACTORS = Hook(
    benefit="three fewer processes on the head for each slot, and a quicker end",
    needs=(
        f"{_TRAINER}._create_default_callbacks",
        f"{_TRAIN}.callbacks.datasets:DatasetsCallback",
        f"{_TRAIN}.callbacks.placement_group_callback:PlacementGroupCleanerCallback",
        f"{_CALLBACK}:WorkerGroupCallback.after_worker_group_start",
        f"{_TRAIN}.execution.worker_group:WorkerGroup.get_worker_group_state",
        *SESSIONS.needs,  # nothing then calls the actor behind ray.train.report
        *ABORT.needs,  # an abort then releases the placement group
    ),
)
LEAN_TRIAL = Hook(
    benefit="less of Tune's work for each trial",
    needs=(
        "ray.tune.experiment:Trial.get_json_state",
        "ray.tune.experiment:Trial.get_trainable_cls",
        "ray.tune.experiment:Trial.set_ray_actor",
    ),
)
QUIET = Hook(
    benefit="output without Ray's remarks on each worker that ends",
    needs=("ray._private.worker:print_to_stdstream",),
)
FORK = Hook(
    benefit="workers that start as forks, with their imports done",
    needs=("ray._private.ray_constants:SETUP_WORKER_FILENAME", "ray._private.workers.setup_worker"),
)
FEWER_SERVICES = Hook(
    benefit="a head without an autoscaler, a log monitor and an API server",
    needs=(
        "ray._private.node:Node.start_monitor",
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_log_monitor",
    ),
)
# Unlike other features it is off on an untested version, since a concurrency group that Ray lacks kills the worker.
TRIAL_TASKS = Hook(
    benefit="a task for each trial in the dashboard, with that trial's log",
    needs=(
        "ray._private.worker:global_worker._enable_record_actor_task_log",
        "ray._private.worker:global_worker.get_out_file_path",
        "ray._private.worker:global_worker.set_err_file",
    ),
)
ONLY_TRIALS_LISTED = Hook(
    benefit="a list of tasks without Train's and Tune's own calls",
    needs=(
        "ray._common.ray_option_utils:actor_options",
        f"{_CALLBACK}:ControllerCallback.after_controller_start",
    ),
)
HOOKS = tuple(value for value in list(globals().values()) if isinstance(value, Hook))


def warn_if_untested() -> None:
    """Warn if the installed Ray is not the tested version."""
    if not is_tested():
        log.warning(
            f"This is Ray {version()}, and only {TESTED} has been tested. The sweep goes on, more slowly and "
            f"with more of Ray's output. If it fails, use: pip install 'ray~={TESTED}.0'"
        )


def warn_of_missing_names() -> None:
    """Warn of each hook that is off because Ray lacks a name that it needs."""
    for hook in HOOKS:
        if hook.is_allowed and hook.missing_name:
            log.warning(f"Ray {version()} has no {hook.missing_name}, so this run goes without {hook.benefit}.")
