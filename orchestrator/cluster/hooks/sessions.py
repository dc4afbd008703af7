"""In a worker: leads the calls of functions that were written for Ray Tune or Ray Train to the trial that runs."""

import base64
import importlib
import pickle
from typing import Any

import ray.train

from orchestrator.cluster import hooks
from orchestrator.core.errors import TrialError
from orchestrator.recipes.function import ray_reports


def _report(metrics: Any, checkpoint: Any = None, validation: Any = False, **_: Any) -> None:
    """Its other options say how Ray should upload a checkpoint, which here the store does."""
    if validation:
        raise TrialError("A sweep does not run ray.train.report's `validation`. Evaluate before you report.")
    ray_reports.running().report(metrics, checkpoint.to_directory if checkpoint else None)


def _checkpoint(kind: Any) -> Any:
    folder = ray_reports.running().checkpoint()
    return kind.from_directory(folder) if folder else None


class _TuneSession:
    """The attributes that ray.tune's functions read. Since it has a rank, Train's functions work beside them."""

    def __init__(self) -> None:
        context = ray.train.get_context()
        self.world_rank, self.world_size = context.get_world_rank(), context.get_world_size()
        self.local_rank, self.local_world_size = context.get_local_rank(), context.get_local_world_size()
        self.node_rank = context.get_node_rank()

    report = staticmethod(_report)
    trial_id = trial_name = property(lambda _: ray_reports.running().trial.id)
    trial_dir = property(lambda _: str(ray_reports.running().trial.folder))
    experiment_name = property(lambda _: ray_reports.running().trial.context.storage.sweep)

    @property
    def loaded_checkpoint(self) -> Any:
        from ray import tune

        return _checkpoint(tune.Checkpoint)

    @property
    def trial_resources(self) -> Any:
        from ray import tune

        return tune.PlacementGroupFactory([ray.get_runtime_context().get_assigned_resources()] * self.world_size)


def _on_first_use(name: str) -> Any:
    """Code for Ray, and Ray's Lightning strategy, count on the launcher's import of TorchTrainer."""
    if name != "torch":
        raise AttributeError(f"module 'ray.train' has no attribute {name!r}")
    return importlib.import_module("ray.train.torch")


def install() -> None:
    if not hooks.SESSIONS.on:
        return
    from ray.train._internal import session
    from ray.train.v2._internal.execution.train_fn_utils import DistributedTrainFnUtils, set_train_fn_utils

    class TrainCalls(DistributedTrainFnUtils):
        report = staticmethod(_report)

        def get_checkpoint(self) -> Any:
            return _checkpoint(ray.train.Checkpoint)

        def barrier(self) -> None:
            ray_reports.running().trial.context.ranks.share(None)

        def broadcast_from_rank_zero(self, data: Any) -> Any:
            ranks = ray_reports.running().trial.context.ranks
            own = base64.b64encode(pickle.dumps(data)).decode() if ranks.rank == 0 else None
            return pickle.loads(base64.b64decode(ranks.share(own)[0]))

        def get_preemption_info(self) -> None:
            """The sweep moves a trial whose node is lost."""

        def get_dataset_shard(self, *_: Any, **__: Any) -> None:
            raise TrialError("A sweep has no `datasets` for get_dataset_shard. Load the data inside the function.")

        def get_all_reported_checkpoints(self, *_: Any, **__: Any) -> None:
            raise TrialError("A sweep keeps only the checkpoints that it needs. Use get_checkpoint.")

    set_train_fn_utils(TrainCalls())
    session._session = _TuneSession()
    vars(ray.train).setdefault("__getattr__", _on_first_use)
