"""Loads the checkpoint or the exported weights that a trial starts from."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from orchestrator.core.errors import TrialError
from orchestrator.training import optimizers, starting_point
from orchestrator.training.checkpoints import custom_optimizer, files
from orchestrator.training.checkpoints.random_state import restore_random_state
from orchestrator.training.sections.train import Load
from orchestrator.training.state import Position, TrainingState

MAX_MISMATCHES_SHOWN = 20
NUMBER = re.compile(r"\d+")


def load_starting_checkpoint(state: TrainingState) -> Path | None:
    """Load the checkpoint that the driver has told this trial to resume from, or else what `train.load.path` holds.

    Return the folder that was loaded, or None if training starts fresh. Raise TrialError if the folder does not fit
    this trial, or if there is nothing to load although there must be.
    """
    resume_folder = state.trial.checkpoint
    if resume_folder:
        _load_checkpoint(state, resume_folder, Load(optimizer=True, trainer=True))
        return resume_folder

    options = state.config.train.load
    folder = options.folder()
    if folder is None:
        if options.path and options.strategy == "if_available":
            state.trial.warn(f"{options.path} holds no complete checkpoint, so training starts fresh.")
    elif starting_point.is_checkpoint(folder):
        _load_checkpoint(state, folder, options)
    elif options.optimizer or options.trainer:
        raise TrialError(
            f"{folder} holds only weights, but train.load asks for the optimizer's or the trainer's state."
        )
    else:
        _copy_weights(state, state.task.read_export(folder), folder)
    return folder


def load_own_weights(state: TrainingState, folder: Path) -> None:
    """Give the model the weights that it was evaluated with, from a checkpoint or an export of this very trial."""
    if not starting_point.is_checkpoint(folder):
        _copy_weights(state, state.task.read_own_export(folder), folder)
        return
    has_evaluation_weights = hasattr(state.optimizer, "eval")  # as a schedule-free one, which needs its state for them
    _load_checkpoint(state, folder, Load(optimizer=has_evaluation_weights, trainer=False))
    optimizers.set_mode(state.optimizer, training=False)


def _copy_weights(state: TrainingState, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """Copy the weights that a task has exported to a folder into this worker's part of the model."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    model_tensors = _tensors_to_load(state, {name: weight.shape for name, weight in weights.items()}, folder)
    for name, tensor in model_tensors.items():
        weight = weights[name]
        if isinstance(tensor, DTensor):
            weight = distribute_tensor(weight, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(weight)


def _load_checkpoint(state: TrainingState, folder: Path, options: Load) -> None:
    """Load a checkpoint's weights, and the optimizer's and the trainer's state unless `options` turn those off.

    Raise TrialError if a part that is to be loaded comes from another model, other data or another kind of optimizer.
    """
    loads_optimizer = options.optimizer is not False
    loads_trainer = options.trainer is not False
    manifest = starting_point.read_manifest(folder)
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    stored_shapes = {
        key.removeprefix(files.MODEL_PREFIX): metadata.size
        for key, metadata in stored.items()
        if key.startswith(files.MODEL_PREFIX)
    }
    model_tensors = _tensors_to_load(state, stored_shapes, folder)
    if loads_trainer and manifest["data"] != state.task.fingerprint:
        raise TrialError(
            f"{folder} was trained on other data. Set train.load.trainer to false to start from its weights."
        )
    if loads_optimizer and manifest["optimizer"] != state.config.optimizer.algorithm:
        raise TrialError(
            f"{folder} holds the state of {manifest['optimizer'].lstrip(':')}. "
            "Set train.load.optimizer to false to ignore it."
        )

    tensors = {files.MODEL_PREFIX + name: tensor for name, tensor in model_tensors.items()}
    optimizer_tensors = _empty_optimizer_tensors(state, stored) if loads_optimizer else {}
    files.read_into_tensors(tensors | optimizer_tensors, folder, state.peers)
    _set_optimizer_state(state, optimizer_tensors)
    if loads_optimizer and state.config.optimizer.target:
        custom_optimizer.load_extra_state(state, folder)
    if loads_trainer:
        _load_trainer_state(state, folder, manifest)


def _tensors_to_load(
    state: TrainingState, stored_shapes: dict[str, torch.Size], folder: Path
) -> dict[str, torch.Tensor]:
    """Return this worker's tensors that are to be filled from a folder. Raise TrialError unless that fits the model."""
    model_tensors = {
        name: tensor
        for name, tensor in state.strategy.tensors().items()
        if name in stored_shapes or not state.task.may_start_without(name)
    }
    mismatches: list[str] = []
    for name, tensor in model_tensors.items():
        if name not in stored_shapes:
            mismatches.append(f"{name} is missing")
        elif stored_shapes[name] != tensor.shape:
            mismatches.append(f"{name} is {list(stored_shapes[name])}, not {list(tensor.shape)}")
    mismatches += [f"{name} would be left out" for name in _of_further_blocks(stored_shapes, state.tensor_names)]
    if not mismatches:
        return model_tensors
    shown = mismatches[:MAX_MISMATCHES_SHOWN]
    if len(mismatches) > len(shown):
        shown.append(f"and {len(mismatches) - len(shown)} more")
    raise TrialError(f"{folder} does not fit this model: {'; '.join(shown)}.")


def _of_further_blocks(stored_names: Iterable[str], model_names: set[str]) -> list[str]:
    """Return the stored names that the model has only with other numbers in them, as those of a deeper model are.

    Other stored tensors without a place, such as a pooler that is never used, do not change the model's outputs.
    """
    patterns = {NUMBER.sub("#", name) for name in model_names}
    return [name for name in stored_names if name not in model_names and NUMBER.sub("#", name) in patterns]


def _empty_optimizer_tensors(state: TrainingState, stored: dict[str, TensorStorageMetadata]) -> dict[str, torch.Tensor]:
    """Allocate a tensor to load into for each piece of stored optimizer state that belongs to this worker.

    `stored` describes all tensors in the checkpoint. Both it and the result go by the checkpoint's keys.
    """
    tensors: dict[str, torch.Tensor] = {}
    for key, metadata in stored.items():
        if not key.startswith(files.OPTIMIZER_PREFIX):
            continue
        parameter_name, state_name = files.split_optimizer_key(key)
        parameter = state.parameters.get(parameter_name)
        if parameter is None:  # this worker does not train it
            continue
        is_sharded_like_parameter = metadata.size == parameter.shape and state_name != "step"
        if is_sharded_like_parameter:
            empty = torch.empty_like(parameter.detach())
        else:
            empty = torch.empty(metadata.size, device=parameter.device)
        tensors[key] = empty.to(metadata.properties.dtype)
    return tensors


def _set_optimizer_state(state: TrainingState, tensors: dict[str, torch.Tensor]) -> None:
    """Put loaded tensors, given by their keys in the checkpoint, into the optimizer's state.

    The learning rates and weight decays are not restored, because population-based training resumes with new ones.
    """
    is_fused = state.optimizer.defaults.get("fused")
    for key, value in tensors.items():
        parameter_name, state_name = files.split_optimizer_key(key)
        if state_name == "step" and not is_fused:  # only a fused optimizer counts its steps on the device
            # Saving turns a built-in optimizer's integer count into a tensor, and that is undone here.
            was_tensor = value.is_floating_point() or state.config.optimizer.target
            value = value.cpu() if was_tensor else int(value)
        state.optimizer.state[state.parameters[parameter_name]][state_name] = value


def _load_trainer_state(state: TrainingState, folder: Path, manifest: dict[str, Any]) -> None:
    """Restore the position, the callbacks, the loss scaler and, on the same number of workers, the random state."""
    trial = state.trial
    state.position = Position(**manifest["position"])
    has_same_workers = manifest["strategy"]["workers"] == trial.world_size
    saved_rank = trial.rank if has_same_workers else 0
    rank_state = torch.load(files.rank_file(folder, saved_rank), map_location="cpu")
    for name, callback in state.callbacks.items():
        if name in rank_state["callbacks"]:
            callback.load_state_dict(rank_state["callbacks"][name])
    if rank_state["scaler"] and state.scaler.is_enabled():
        state.scaler.load_state_dict(rank_state["scaler"])
    if has_same_workers:
        restore_random_state(rank_state["random"], trial.device)
    else:
        trial.warn("A checkpoint is continued on another number of workers, so its random state was not restored.")
