"""Routes calls such as `tune.report` and `ray.train.report` from the user's code to this worker's running trial."""

import base64
import importlib
import pickle
from types import ModuleType
from typing import TYPE_CHECKING, Any

import ray.train

from orchestrator.cluster import hooks
from orchestrator.core.errors import TrialError
from orchestrator.recipes.function import ray_reports

if TYPE_CHECKING:
    from ray import tune


def install() -> None:
    """Put our own objects behind the functions of `ray.train` and `ray.tune`, for the rest of this worker's life."""
    if not hooks.SESSIONS.on:
        return
    from ray.train._internal import session
    from ray.train.v2._internal.execution.train_fn_utils import DistributedTrainFnUtils, set_train_fn_utils

    class TrainCalls(DistributedTrainFnUtils):
        """The object to which the functions of `ray.train` delegate."""

        report = staticmethod(_report)

        def get_checkpoint(self) -> "ray.train.Checkpoint | None":
            return _resumed_checkpoint(ray.train.Checkpoint)

        def barrier(self) -> None:
            ray_reports.running().trial.context.ranks.share(None)  # an exchange of values waits for every rank

        def broadcast_from_rank_zero(self, data: object) -> object:
            ranks = ray_reports.running().trial.context.ranks
            encoded = base64.b64encode(pickle.dumps(data)).decode() if ranks.rank == 0 else None
            from_rank_zero = ranks.share(encoded)[0]
            return pickle.loads(base64.b64decode(from_rank_zero))

        def get_preemption_info(self) -> None:
            """Report no preemption, since the sweep itself moves a trial whose node is lost."""

        def get_dataset_shard(self, *_: object, **__: object) -> None:
            raise TrialError("A sweep has no `datasets` for get_dataset_shard. Load the data inside the function.")

        def get_all_reported_checkpoints(self, *_: object, **__: object) -> None:
            raise TrialError("A sweep keeps only the checkpoints that it needs. Use get_checkpoint.")

    set_train_fn_utils(TrainCalls())
    session._session = _TuneSession()
    vars(ray.train).setdefault("__getattr__", _import_torch_on_first_use)


def _report(
    metrics: dict[str, Any], checkpoint: "ray.train.Checkpoint | None" = None, validation: object = False, **_: object
) -> None:
    """Stand in for Ray's `report`: pass the metrics and any checkpoint to the running trial.

    `validation` is refused. Ray's other options are ignored, because they say how to upload the checkpoint, and the
    sweep's store does that itself.
    """
    if validation:
        raise TrialError("A sweep does not run ray.train.report's `validation`. Evaluate before you report.")
    save = checkpoint.to_directory if checkpoint else None
    ray_reports.running().report(metrics, save)


def _resumed_checkpoint(checkpoint_class: "type[ray.train.Checkpoint]") -> "ray.train.Checkpoint | None":
    """Return the checkpoint that the running trial continues from, in Train's class or Tune's, or None."""
    folder = ray_reports.running().checkpoint()
    return checkpoint_class.from_directory(folder) if folder else None


def _import_torch_on_first_use(name: str) -> ModuleType:
    """Import `ray.train.torch` when it is first used as an attribute of `ray.train`.

    Code for Ray, and Ray's Lightning strategy, count on a launcher that has imported TorchTrainer.
    """
    if name != "torch":
        raise AttributeError(f"module 'ray.train' has no attribute {name!r}")
    return importlib.import_module("ray.train.torch")


class _TuneSession:
    """The attributes that the functions of `ray.tune` read. Since it has a rank, Train's functions work beside them."""

    report = staticmethod(_report)

    def __init__(self) -> None:
        context = ray.train.get_context()
        self.world_rank = context.get_world_rank()
        self.world_size = context.get_world_size()
        self.local_rank = context.get_local_rank()
        self.local_world_size = context.get_local_world_size()
        self.node_rank = context.get_node_rank()

    @property
    def trial_id(self) -> str:
        return ray_reports.running().trial.id

    @property
    def trial_name(self) -> str:
        return self.trial_id

    @property
    def trial_dir(self) -> str:
        return str(ray_reports.running().trial.folder)

    @property
    def experiment_name(self) -> str:
        return ray_reports.running().trial.context.storage.sweep

    @property
    def loaded_checkpoint(self) -> "tune.Checkpoint | None":
        from ray import tune

        return _resumed_checkpoint(tune.Checkpoint)

    @property
    def trial_resources(self) -> "tune.PlacementGroupFactory":
        from ray import tune

        bundle = ray.get_runtime_context().get_assigned_resources()
        return tune.PlacementGroupFactory([bundle] * self.world_size)
