"""MLflow, the real W&B client, and a Hydra app's return value."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import listener
from .wrapping import metrics, number, numbers, watch


def mlflow_default(module: Any) -> None:
    module.MLFLOW_TRACKING_URI.default = os.environ.get("SWEEP_MLFLOW_DEFAULT")


def lightning_mlflow_default(module: Any) -> None:
    """Its logger has a default of its own, ./mlruns."""
    init = module.MLFlowLogger.__init__
    defaults = dict(zip(init.__code__.co_varnames[1:], init.__defaults__))  # noqa: B905
    defaults["tracking_uri"] = defaults["tracking_uri"] or os.environ.get("SWEEP_MLFLOW_DEFAULT")
    init.__defaults__ = tuple(defaults.values())


def mlflow_client(module: Any) -> None:
    """The fluent functions and autolog all end in this class."""
    nested: set[str] = set()
    models: dict[str, str] = {}

    def created(tags: Any, result: Any, **_: Any) -> Iterator[dict[str, Any]]:
        if (tags or {}).get("mlflow.parentRunId"):
            nested.add(result.info.run_id)
        yield from ()

    def named(result: Any, **_: Any) -> Iterator[dict[str, Any]]:
        models[result.model_id] = result.name
        yield from ()

    def metric(run_id: str, key: str, value: Any, step: Any, **_: Any) -> Iterator[dict[str, Any]]:
        yield metrics("mlflow", {key: value}, step or 0, other_run=run_id in nested)

    def param(run_id: str, key: str, value: Any, **_: Any) -> Iterator[dict[str, Any]]:
        yield from batch(run_id, [module.Param(key, str(value))])

    def batch(run_id: str, params: Any, **given: Any) -> Iterator[dict[str, Any]]:
        for step, together in itertools.groupby(given.get("metrics", ()), lambda x: x.step):
            yield metrics("mlflow", {x.key: x.value for x in together}, step, other_run=run_id in nested)
        if params and run_id not in nested:
            yield {"kind": "params", "source": "mlflow", "values": {x.key: str(x.value) for x in params}}

    def artifact(
        artifact_path: Any, local_path: Any = None, local_dir: Any = None, model_id: str = "", **_: Any
    ) -> Iterator[dict[str, Any]]:
        paths = [os.path.join(local_dir, name) for name in os.listdir(local_dir)] if local_dir else [local_path]
        within = f"{models.get(model_id, model_id)}/{artifact_path or ''}"
        yield {"kind": "artifact", "source": "mlflow", "paths": list(map(os.path.abspath, paths)), "within": within}

    observers = {"create_run": created, "log_metric": metric, "log_param": param, "log_batch": batch}
    observers.update(dict.fromkeys(("log_artifact", "log_artifacts"), artifact))
    if hasattr(module.MlflowClient, "log_model_artifacts"):  # since MLflow 3 a model's files are not its run's
        creates = (
            "_create_logged_model" if hasattr(module.MlflowClient, "_create_logged_model") else "create_logged_model"
        )
        observers.update({creates: named, "log_model_artifacts": artifact})
    for name, observe in observers.items():
        watch(module.MlflowClient, name, observe)  # type: ignore[arg-type]


def wandb_run(module: Any) -> None:
    watch(module.Run, "log", lambda data, step, **_: [metrics("wandb", numbers(data, "."), step)])


def hydra_job(module: Any) -> None:
    def ended(result: Any, **_: Any) -> Iterator[dict[str, Any]]:
        value, names = result._return_value, listener.objectives  # `return_value` would raise a job's error
        if number(value) is not None:
            yield metrics("hydra", {names[0]: value})
        elif isinstance(value, Mapping):
            yield metrics("hydra", value)
        elif isinstance(value, Sequence) and len(value) == len(names):
            yield metrics("hydra", {name: value[at] for at, name in enumerate(names)})

    watch(module, "run_job", ended)
