"""Works out whether a plan's largest trial fits its device: from the spec alone, or by a dry run.

Here, trials have the same "shape" if they need the same memory on the same device.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from orchestrator.core.errors import SpecError
from orchestrator.core.values import digest
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.trials import TrialSpec
from orchestrator.training.devices import known_gpu
from orchestrator.training.footprint import Footprint

GIB = 2**30
LARGEST_GPU_BYTES = 141 * GIB
NEURON_CORE_BYTES = 24 * GIB
MAX_DRY_RUNS = 8


class TargetDevice(NamedTuple):
    """The device that a worker of a trial is expected to get."""

    accelerator: str
    memory_bytes: float
    description: str  # as a warning names it


class LargestTrial(NamedTuple):
    """The trial whose workers need the most memory, by the recipe's estimate."""

    parameters: int
    bytes_per_worker: int
    trial: TrialSpec


class DryRun(NamedTuple):
    """The result of the dry run that had the highest peak."""

    trial: TrialSpec
    footprint: Footprint
    skipped_shapes: int  # the number of other shapes that were not run


@cache
def _host_memory_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def target_device(trial: TrialSpec) -> TargetDevice:
    """Return the device that the trial asks for. Where the spec leaves that open, it is the largest GPU."""
    resources = trial.resources
    if resources.accelerator == "cpu":
        if resources.memory:
            return TargetDevice(accelerator="cpu", memory_bytes=resources.memory, description="resources.memory")
        return TargetDevice(accelerator="cpu", memory_bytes=_host_memory_bytes(), description="this machine")
    if resources.accelerator == "trainium":
        return TargetDevice(accelerator="trainium", memory_bytes=NEURON_CORE_BYTES, description="a Trn2's NeuronCore")
    gpu = known_gpu(resources.accelerator_type or "")
    if not gpu:
        return TargetDevice(accelerator="gpu", memory_bytes=LARGEST_GPU_BYTES, description="an H200")
    _, memory_gib = gpu
    memory_bytes = memory_gib * GIB * min(resources.devices, 1)  # a worker may get only a fraction of a GPU
    return TargetDevice(accelerator="gpu", memory_bytes=memory_bytes, description=f"its {resources.accelerator_type}")


def largest_trial(trials: Sequence[TrialSpec]) -> LargestTrial | None:
    """Return the trial that needs the most memory on each worker, or None if the recipe cannot tell for any."""
    estimated = []
    for trial in trials:
        device = target_device(trial)
        estimate = trial.recipe.memory_model.estimate(
            trial.config, trial.resources.workers, device.accelerator, device.memory_bytes
        )
        if estimate:
            parameters, bytes_per_worker = estimate
            estimated.append(LargestTrial(parameters=parameters, bytes_per_worker=bytes_per_worker, trial=trial))
    return max(estimated, key=lambda candidate: candidate.bytes_per_worker, default=None)


def require_dry_run(recipe: Recipe) -> None:
    """Raise SpecError unless the recipe can do a dry run."""
    if not recipe.has_dry_run:
        raise SpecError(f"A dry run needs a built-in recipe, not {recipe.name}.")


def dry_run_largest(trials: Sequence[TrialSpec]) -> DryRun:
    """Do a dry run for one trial of each shape, and return the result with the highest peak.

    The first trial of a shape stands for it. With more than MAX_DRY_RUNS shapes, those that occur last are run.
    """
    trial_by_shape = {_memory_shape(trial): trial for trial in reversed(trials)}
    chosen = list(trial_by_shape.values())[:MAX_DRY_RUNS]
    results = []
    for trial in chosen:
        device = target_device(trial)
        footprint = trial.recipe.dry_run(trial.config, trial.resources.workers, device.accelerator, device.memory_bytes)
        results.append(DryRun(trial=trial, footprint=footprint, skipped_shapes=len(trial_by_shape) - len(chosen)))
    return max(results, key=lambda result: result.footprint.peak)


def _memory_shape(trial: TrialSpec) -> str:
    """Return a digest that is the same for trials that need the same memory on the same device."""
    workers = trial.resources.workers
    memory_model = trial.recipe.memory_model
    micro_batch_size = memory_model.max_micro_batch_size(trial.config, workers)
    return digest([memory_model.shape_keys(trial.config), micro_batch_size, workers, list(target_device(trial))])


def out_of_memory_warnings(trial: TrialSpec, needed_bytes: int) -> list[str]:
    """Return a warning if a worker of the trial needs more bytes than its device has, and otherwise nothing."""
    device = target_device(trial)
    if needed_bytes <= device.memory_bytes:
        return []
    return [
        f"A worker needs about {needed_bytes / GIB:,.1f} GiB, which will not fit: "
        f"{device.description} has {device.memory_bytes / GIB:,.1f} GiB. "
        "Try more workers with zero3, a smaller train.micro_batch_size, or activation checkpointing."
    ]
