"""Every use of Ray's private parts, each with what it buys. A sweep can run without any of them.

Each process asks a hook whether it is `on`, and the driver tells the user about those that are not.
"""

import functools
import importlib.metadata
import logging
import pkgutil
import sys
import time
from dataclasses import dataclass
from typing import Any

log = logging.getLogger(__name__)
TESTED = "2.61"


def version() -> str:
    """Without importing Ray, which a rerun has no need of."""
    return str(sys.modules["ray"].__version__ if "ray" in sys.modules else importlib.metadata.version("ray"))


def is_tested() -> bool:
    return version().startswith(f"{TESTED}.")


@dataclass(frozen=True)
class Hook:
    buys: str
    needs: tuple[str, ...]  # MODULE:NAME of all that it calls, replaces or overrides
    comfort: bool = True  # it buys only speed or quiet, so it is not risked on an untested version

    @functools.cached_property
    def misfit(self) -> str | None:
        for name in self.needs:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                return name
        return None

    @property
    def on(self) -> bool:
        return (is_tested() or not self.comfort) and not self.misfit


_TRAIN, _TRAINER = "ray.train.v2._internal", "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer"
_CALLBACK, _POLICY = f"{_TRAIN}.execution.callback", f"{_TRAIN}.execution.scaling_policy:FixedScalingPolicy"
ABORT = Hook(
    "ending a worker group at once, also one that still waits for nodes",
    (
        f"{_CALLBACK}:ControllerCallback.after_controller_start",
        f"{_CALLBACK}:ControllerCallback.after_controller_state_update",
        f"{_TRAIN}.execution.controller.controller:TrainController.abort",
        f"{_TRAIN}.execution.controller.state:AbortedState",
    ),
    comfort=False,
)
NO_STANDING_REQUEST = Hook(
    "an autoscaler that takes idle nodes back while other trials run",
    (
        f"{_POLICY}.after_controller_start",
        f"{_POLICY}._maybe_send_resource_request",
        f"{_TRAINER}._initialize_and_run_controller",
    ),
    comfort=False,
)
NODE_TYPES = Hook(
    "knowing the nodes that an autoscaler could add, where there is no `ray up` config to read",
    ("ray._private.state:state.get_cluster_config",),
    comfort=False,
)
DRAINS = Hook(
    "trials that save and move when their node is being drained",
    ("ray._private.state:state.get_draining_nodes",),
    comfort=False,
)
NO_AUTO_START = Hook(
    "a clean end after Ray has died",
    ("ray._private.auto_init_hook:enable_auto_connect",),
    comfort=False,
)
SESSIONS = Hook(
    "functions that call tune.report or ray.train.report",
    (
        f"{_TRAIN}.execution.train_fn_utils:DistributedTrainFnUtils",
        f"{_TRAIN}.execution.train_fn_utils:set_train_fn_utils",
        "ray.train._internal.session:_session",
    ),
    comfort=False,
)
FEWER_ACTORS = Hook(
    "three fewer processes on the head for each slot, and a quicker end",
    (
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
    "less of Tune's work for each trial",
    tuple(f"ray.tune.experiment:Trial.{name}" for name in ("get_json_state", "get_trainable_cls", "set_ray_actor")),
)
QUIET = Hook("output without Ray's remarks on each worker that ends", ("ray._private.worker:print_to_stdstream",))
FORK = Hook(
    "workers that start as forks, with their imports done",
    ("ray._private.ray_constants:SETUP_WORKER_FILENAME", "ray._private.workers.setup_worker"),
)
FEWER_SERVICES = Hook(
    "a head without an autoscaler, a log monitor and an API server",
    tuple(f"ray._private.node:Node.start_{name}" for name in ("monitor", "api_server", "log_monitor")),
)
HOOKS = tuple(value for value in list(globals().values()) if isinstance(value, Hook))


def warn_of_version() -> None:
    if not is_tested():
        log.warning(
            f"This is Ray {version()}, and only {TESTED} has been tested. The sweep goes on, more slowly and "
            f"with more of Ray's output. If it fails, use: pip install 'ray~={TESTED}.0'"
        )


def warn_of_misfits() -> None:
    for hook in HOOKS:
        if (is_tested() or not hook.comfort) and hook.misfit:
            log.warning(f"Ray {version()} has no {hook.misfit}, so this run goes without {hook.buys}.")


def published_node_types() -> list[Any]:
    """Each has `resources` and a `max_count`."""
    config = NODE_TYPES.on and pkgutil.resolve_name(NODE_TYPES.needs[0])()
    return list(config.node_group_configs) if config else []


def draining_nodes() -> dict[str, float | None]:
    """Each with the seconds until it goes, if Ray knows. Train's watcher asks the same, once for each slot."""
    deadlines = pkgutil.resolve_name(DRAINS.needs[0])() if DRAINS.on else {}
    return {node: max(at / 1000 - time.time(), 1) if at else None for node, at in deadlines.items()}


def ping(actor: Any) -> Any:
    """Every actor has this method, which Ray's own libraries call for the same purpose."""
    return actor.__ray_ready__.remote()
