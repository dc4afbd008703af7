"""Defines the files in a checkpoint's folder.

torch's distributed checkpoint holds the tensors of the model and the optimizer. `trainer.json` holds what all ranks
have in common, and each rank adds `rank-N.pt`. An optimizer of the user's own class also has `optimizer-N.pt`.
"""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from orchestrator.training.peers import Peers

MODEL_PREFIX = "model/"
OPTIMIZER_PREFIX = "optimizer/"


def rank_file(folder: Path, rank: int) -> Path:
    """Return the file with a rank's random state, callbacks and loss scaler."""
    return folder / f"rank-{rank}.pt"


def optimizer_key(parameter_name: str, state_name: str) -> str:
    """Return the key in a checkpoint of one of the optimizer's tensors for a parameter, such as its `exp_avg`."""
    return f"{OPTIMIZER_PREFIX}{parameter_name}/{state_name}"


def split_optimizer_key(key: str) -> tuple[str, str]:
    """Return the name of the parameter and the name of the state that `optimizer_key` has joined."""
    parameter_name, _, state_name = key.removeprefix(OPTIMIZER_PREFIX).rpartition("/")
    return parameter_name, state_name


def write_tensors(tensors: dict[str, torch.Tensor], folder: Path, peers: Peers) -> None:
    """Write this rank's part of the tensors. Every rank must call this."""
    _call_quietly(dcp.save, tensors, folder, peers)


def read_into_tensors(tensors: dict[str, torch.Tensor], folder: Path, peers: Peers) -> None:
    """Fill this rank's tensors in place with the stored ones of the same keys. Every rank must call this."""
    _call_quietly(dcp.load, tensors, folder, peers)


def _call_quietly(
    save_or_load: Callable[..., object], tensors: dict[str, torch.Tensor], folder: Path, peers: Peers
) -> None:
    """Call `dcp.save` or `dcp.load` together with the other workers, with Python's warnings turned off."""
    with warnings.catch_warnings(action="ignore"):
        save_or_load(tensors, checkpoint_id=folder, process_group=peers.group, no_dist=peers.size == 1)
