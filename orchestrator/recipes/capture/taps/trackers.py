"""Taps MLflow, the real W&B client, and the value that a Hydra app returns."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import listener
from .wrapping import flat_numbers, metrics_event, to_number, watch

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn

    from .events import Event


def set_mlflow_default(module: ModuleType) -> None:
    """Make the trial's scratch folder the tracking URI that MLflow falls back on."""
    module.MLFLOW_TRACKING_URI.default = os.environ.get("SWEEP_MLFLOW_DEFAULT")


def set_lightning_mlflow_default(module: ModuleType) -> None:
    """Make the trial's scratch folder the default of Lightning's MLFlowLogger, which would use ./mlruns."""
    init = module.MLFlowLogger.__init__
    parameter_names = init.__code__.co_varnames[1:]
    defaults = dict(zip(parameter_names, init.__defaults__))  # noqa: B905
    defaults["tracking_uri"] = defaults["tracking_uri"] or os.environ.get("SWEEP_MLFLOW_DEFAULT")
    init.__defaults__ = tuple(defaults.values())


class _MlflowObserver:
    """Turns the calls to MlflowClient into events. Each method takes the call's arguments by MLflow's names."""

    def __init__(self, param_class: type) -> None:
        self._param_class = param_class
        self._nested_runs: set[str] = set()
        self._model_names: dict[str, str] = {}  # by the model's id

    def on_run(self, /, tags: Mapping[str, str] | None, result: Any, **_: object) -> None:
        if tags and tags.get("mlflow.parentRunId"):
            self._nested_runs.add(result.info.run_id)

    def on_model(self, /, result: Any, **_: object) -> None:
        self._model_names[result.model_id] = result.name

    def on_metric(self, /, run_id: str, key: str, value: object, step: object, **_: object) -> Iterator[Event]:
        yield metrics_event("mlflow", {key: value}, step or 0, run=run_id, other_run=run_id in self._nested_runs)

    def on_param(self, /, run_id: str, key: str, value: object, **_: object) -> Iterator[Event]:
        yield from self.on_batch(run_id, params=[self._param_class(key, str(value))])

    def on_batch(
        self, /, run_id: str, params: Sequence[Any], metrics: Sequence[Any] = (), **_: object
    ) -> Iterator[Event]:
        is_nested = run_id in self._nested_runs
        for step, metrics_of_step in itertools.groupby(metrics, lambda metric: metric.step):
            values = {metric.key: metric.value for metric in metrics_of_step}
            yield metrics_event("mlflow", values, step, run=run_id, other_run=is_nested)
        if params and not is_nested:
            yield {"kind": "params", "source": "mlflow", "values": {param.key: str(param.value) for param in params}}

    def on_artifacts(
        self, /, artifact_path: str | None, local_path: str = "", local_dir: str = "", model_id: str = "", **_: object
    ) -> Iterator[Event]:
        paths = [os.path.join(local_dir, name) for name in os.listdir(local_dir)] if local_dir else [local_path]
        model_name = self._model_names.get(model_id, model_id)
        yield {
            "kind": "artifact",
            "source": "mlflow",
            "paths": [os.path.abspath(path) for path in paths],
            "within": f"{model_name}/{artifact_path or ''}",
        }


def tap_mlflow_client(module: ModuleType) -> None:
    """Tap MlflowClient, in which MLflow's fluent functions and autolog all end."""
    client = module.MlflowClient
    observer = _MlflowObserver(module.Param)
    watch(client, "create_run", observer.on_run)
    watch(client, "log_metric", observer.on_metric)
    watch(client, "log_param", observer.on_param)
    watch(client, "log_batch", observer.on_batch)
    watch(client, "log_artifact", observer.on_artifacts)
    watch(client, "log_artifacts", observer.on_artifacts)
    if hasattr(client, "log_model_artifacts"):  # since MLflow 3 a model's files are not its run's
        create_model = "_create_logged_model" if hasattr(client, "_create_logged_model") else "create_logged_model"
        watch(client, create_model, observer.on_model)
        watch(client, "log_model_artifacts", observer.on_artifacts)


def tap_wandb_run(module: ModuleType) -> None:
    """Tap `Run.log` of the real W&B client."""

    def on_log(self: Any, data: Mapping[str, object], step: object, **_: object) -> Iterator[Event]:
        yield metrics_event("wandb", flat_numbers(data, "."), step, run=self.id)

    watch(module.Run, "log", on_log)


def tap_hydra_job(module: ModuleType) -> None:
    """Tap what a Hydra app returns: a number, a mapping of metrics, or one number for each objective."""

    def on_job_end(result: JobReturn, **_: object) -> Iterator[Event]:
        returned = result._return_value  # `return_value` would raise a job's error
        objectives = listener.objectives
        if objectives and to_number(returned) is not None:
            yield metrics_event("hydra", {objectives[0]: returned})
        elif isinstance(returned, Mapping):
            yield metrics_event("hydra", returned)
        elif isinstance(returned, Sequence) and len(returned) == len(objectives):
            yield metrics_event("hydra", {name: returned[index] for index, name in enumerate(objectives)})

    watch(module, "run_job", on_job_end)
