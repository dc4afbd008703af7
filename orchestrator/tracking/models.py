"""Describes a trial's weights as a model, in types that belong to no tracker."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orchestrator.core.values import digest
from orchestrator.outcomes.weights import Weights
from orchestrator.recipes.serving import ServedModel


@dataclass(frozen=True, kw_only=True)
class ModelContent:
    """All that goes into a model."""

    key: str  # from `weights_key`
    served: ServedModel
    weights: Path  # a local folder, whose files never change
    step: int
    python_version: str
    requirements: list[str]
    params: Mapping[str, object]  # the trial's value for each axis
    trial: str


@dataclass(frozen=True, kw_only=True)
class TrackedModel:
    """A model in a tracker."""

    id: str
    name: str
    run_id: str
    key: str  # of its weights, or "" if its files have not all arrived
    artifacts: str  # their address


class Models(Protocol):
    """The models of one sweep in a tracker."""

    def find(self) -> list[TrackedModel] | None:
        """Return the sweep's models, the newest first, or None if this tracker is too old to hold any."""

    def add(self, name: str, run_id: str, content: ModelContent) -> TrackedModel:
        """Make a model that belongs to a run."""

    def remove_unless_registered(self, model: TrackedModel) -> None:
        """Delete a model with its files, unless a version in the model registry needs them."""


def weights_key(weights: Weights) -> str:
    """Return a text that changes whenever a trial's score comes to rest on another checkpoint."""
    record = weights.record
    checkpoint = record.checkpoints[weights.report.weights or ""]
    return digest([record.id, checkpoint.name, checkpoint.id, weights.report.time])


def model_content(weights: Weights, folder: Path, params: Mapping[str, object], trial: str) -> ModelContent | None:
    """Return the model of weights that lie in a local folder, or None if their recipe finds no model there.

    `params` and `trial` say where in the sweep the weights come from, which for a refit is not their own record.
    """
    served = weights.outcome.recipe.served_model(weights.record, folder)
    if served is None:
        return None
    runs = weights.outcome.history.runs
    training_run = next((run for run in reversed(runs) if run.time <= weights.report.time), runs[-1])
    versions = training_run.versions
    return ModelContent(
        key=weights_key(weights),
        served=served,
        weights=folder,
        step=weights.report.step,
        python_version=versions.get("python") or platform.python_version(),
        requirements=[_requirement(package, versions) for package in ("mlflow", *served.packages)],
        params=params,
        trial=trial,
    )


def _requirement(package: str, trained_with: Mapping[str, str]) -> str:
    """Return pip's line for a package, at the version of the training run, or else at the one that is installed."""
    version = trained_with.get(package)
    if not version:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(package)
    if not version:
        return package
    return f"{package}=={version.partition('+')[0]}"  # a build such as +cpu is not on PyPI
