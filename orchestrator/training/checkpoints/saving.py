"""Writes a checkpoint to resume from."""

import json
from dataclasses import asdict
from pathlib import Path

import torch

from orchestrator.training.checkpoints import custom_optimizer, files
from orchestrator.training.checkpoints.random_state import capture_random_state
from orchestrator.training.starting_point import MANIFEST
from orchestrator.training.state import TrainingState


def save_checkpoint(state: TrainingState, folder: Path) -> None:
    """Write this rank's part of a checkpoint. Every rank must call this, each with a folder of its own."""
    tensors = {files.MODEL_PREFIX + name: tensor for name, tensor in state.strategy.tensors().items()}
    tensors |= _optimizer_tensors(state)
    rank_state = {
        "random": capture_random_state(state.trial.device),
        "callbacks": {name: callback.state_dict() for name, callback in state.callbacks.items()},
        "scaler": state.scaler.state_dict(),
    }
    torch.save(rank_state, files.rank_file(folder, state.trial.rank))
    if state.config.optimizer.target:
        custom_optimizer.save_extra_state(state, folder)
    files.write_tensors(tensors, folder, state.peers)
    if state.trial.rank == 0:
        _write_manifest(state, folder)


def _optimizer_tensors(state: TrainingState) -> dict[str, torch.Tensor]:
    """Return the optimizer's state for each parameter, by its key in the checkpoint.

    A built-in optimizer's numbers become tensors. Those of a user's class are left to `custom_optimizer`.
    """
    is_built_in = not state.config.optimizer.target
    tensors: dict[str, torch.Tensor] = {}
    for parameter_name, parameter in state.parameters.items():
        for state_name, value in state.optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor) or (is_built_in and value is not None):
                tensors[files.optimizer_key(parameter_name, state_name)] = torch.as_tensor(value)
    return tensors


def _write_manifest(state: TrainingState, folder: Path) -> None:
    manifest = {
        "position": asdict(state.position),
        "epoch": state.epoch,
        "data": state.task.fingerprint,
        "optimizer": state.config.optimizer.algorithm,
        "strategy": state.strategy.describe(),
        "task": state.task.describe(),
        "config": state.trial.context.task.shown_config,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
