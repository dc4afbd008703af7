"""Checkpoints to resume from. Tensors go by the unsplit model's names, so any worker count and strategy loads them."""

import json
import random
import warnings
from collections.abc import MutableMapping, MutableSequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy
import torch
import torch.distributed.checkpoint as dcp

from orchestrator.core.errors import TrialError
from orchestrator.training.config import Load

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer

MARKER = "trainer.json"  # written last
MODEL, OPTIMIZER = "model/", "optimizer/"


@dataclass
class Position:
    """How far training has come. The data position follows from the step."""

    step: int = 0
    examples: int = 0
    tokens: int = 0
    loss: float | None = None  # of the latest step
    best: dict[str, float] | None = None  # the metrics of the evaluation with the lowest loss


def _random_state(device: torch.device) -> dict[str, Any]:
    name, keys, *rest = numpy.random.get_state()
    state = {"python": random.getstate(), "numpy": (name, keys.tolist(), *rest), "torch": torch.get_rng_state()}
    return state | ({} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state()})


def _restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type])
    torch.set_rng_state(state["torch"])  # last, since Neuron's seeds the CPU anew


def _through_dcp(action: Any, tensors: dict[str, torch.Tensor], folder: Path, trainer: "Trainer") -> None:
    with warnings.catch_warnings(action="ignore"):
        action(tensors, checkpoint_id=folder, process_group=trainer.peers.group, no_dist=trainer.peers.size == 1)


def save(trainer: "Trainer", folder: Path) -> None:
    """On every rank, each with a folder of its own."""
    tensors = {MODEL + name: tensor for name, tensor in trainer.strategy.tensors().items()}
    for name, parameter in trainer.parameters.items():
        for key, value in trainer.optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor) or (value is not None and not trainer.config.optimizer.target):
                tensors[f"{OPTIMIZER}{name}/{key}"] = torch.as_tensor(value)
    own = {
        "random": _random_state(trainer.trial.device),
        "callbacks": {name: callback.state_dict() for name, callback in trainer.callbacks.items()},
        "scaler": trainer.scaler.state_dict(),
    }
    torch.save(own, folder / f"rank-{trainer.trial.rank}.pt")
    if trainer.config.optimizer.target:
        torch.save(_further_state(trainer), folder / f"optimizer-{trainer.trial.rank}.pt")
    _through_dcp(dcp.save, tensors, folder, trainer)
    if trainer.trial.rank == 0:
        facts = {"position": asdict(trainer.position), "epoch": trainer.epoch, "data": trainer.task.fingerprint}
        facts |= {"optimizer": trainer.config.optimizer.algorithm, "strategy": trainer.strategy.notes()}
        (folder / MARKER).write_text(json.dumps({**facts, "config": trainer.trial.context.task.shown_config}, indent=1))


def _further_state(trainer: "Trainer") -> dict[str, Any]:
    """What a class keeps beside its parameters' tensors: counts, lists, and what it has changed in its groups."""
    optimizer, names, kept = trainer.optimizer, {id(x): name for name, x in trainer.parameters.items()}, {}
    for group, built in zip(optimizer.param_groups, trainer.groups_as_built, strict=True):
        changed = {
            key: x for key, x in group.items() if key not in ("params", "lr") and _may_differ(x, built.get(key, ...))
        }
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {}).items()
            kept[names[id(parameter)]] = {key: x for key, x in state if not isinstance(x, torch.Tensor)}, changed
    return {"parameters": kept, "own": {key: x for key, x in optimizer.state.items() if id(key) not in names}}


def _may_differ(value: Any, built: Any) -> bool:
    """One that can be changed in place may, though it is the same object. The rest are settings, which PBT changes."""
    return value is not built or isinstance(value, torch.Tensor | numpy.ndarray | MutableSequence | MutableMapping)


def _load_further_state(trainer: "Trainer", folder: Path) -> None:
    kept: dict[str, Any] = {}
    for file in sorted(folder.glob("optimizer-*.pt"), key=lambda x: x.stem == f"optimizer-{trainer.trial.rank}"):
        found = torch.load(file, map_location=trainer.trial.device, weights_only=False)  # its objects may be any
        kept |= found["parameters"]
        trainer.optimizer.state.update(found["own"])
    groups = {id(x): group for group in trainer.optimizer.param_groups for x in group["params"]}
    for name in kept.keys() & trainer.parameters.keys():
        (state, changed), parameter = kept[name], trainer.parameters[name]
        group = groups[id(parameter)]
        trainer.optimizer.state[parameter].update(state)
        group.update({key: x for key, x in changed.items() if not _is_argument(trainer, key, x)})


def _is_argument(trainer: "Trainer", key: str, value: Any) -> bool:
    """A list such as `betas` is this trial's own setting."""
    return isinstance(value, list) and key in trainer.config.optimizer.args


def newest(path: Path) -> Path | None:
    """The checkpoint itself, or the furthest complete one in a folder of them. Exported weights come last."""
    found = [x.parent for pattern in ("", "*/", "checkpoints/*/") for x in path.glob(pattern + MARKER)]
    found = [folder for folder in found if folder == path or not folder.name.startswith(".")]
    if found:
        return max(found, key=lambda folder: json.loads((folder / MARKER).read_text())["position"]["step"])
    return path if any(path.glob("*.safetensors")) else None


def start(trainer: "Trainer") -> Path | None:
    """Load the trial's own checkpoint, or else `train.load.path`. Gives the folder that was loaded."""
    options = trainer.config.train.load
    if own := trainer.trial.checkpoint:
        return _load(trainer, own, Load(optimizer=True, trainer=True))
    if options.strategy == "never" or not options.path:
        return None
    if found := newest(Path(options.path)):
        return _load(trainer, found, options) if (found / MARKER).exists() else _load_export(trainer, found, options)
    if options.strategy == "always":
        raise TrialError(f"train.load.strategy is always, but {options.path} holds no complete checkpoint.")
    trainer.trial.warn(f"{options.path} holds no complete checkpoint, so training starts fresh.")
    return None


def _check_tensors(wanted: dict[str, torch.Tensor], shapes: dict[str, Any], folder: Path) -> None:
    faults = [
        f"{name} is missing" if name not in shapes else f"{name} is {list(shapes[name])}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if shapes.get(name) != tensor.shape
    ]
    if faults:
        more = f"; and {len(faults) - 20} more" if len(faults) > 20 else ""
        raise TrialError(f"{folder} does not fit this model: {'; '.join(faults[:20])}{more}.")


def _load_export(trainer: "Trainer", folder: Path, options: Load) -> Path:
    from torch.distributed.tensor import DTensor, distribute_tensor

    if options.optimizer or options.trainer:
        raise TrialError(
            f"{folder} holds only weights, but train.load asks for the optimizer's or the trainer's state."
        )
    weights, tensors = trainer.task.read_export(folder), trainer.strategy.tensors()
    _check_tensors(tensors, {name: weight.shape for name, weight in weights.items()}, folder)
    for name, tensor in tensors.items():
        weight = weights[name]
        if isinstance(tensor, DTensor):
            weight = distribute_tensor(weight, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(weight)
    trainer.strategy.loaded()
    return folder


def _load(trainer: "Trainer", folder: Path, options: Load) -> Path:
    facts = json.loads((folder / MARKER).read_text())
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    weights = trainer.strategy.tensors()
    _check_tensors(weights, {key.removeprefix(MODEL): item.size for key, item in stored.items()}, folder)
    if options.trainer is not False and facts["data"] != trainer.task.fingerprint:
        raise TrialError(
            f"{folder} was trained on other data. Set train.load.trainer to false to start from its weights."
        )
    if options.optimizer is not False and facts["optimizer"] != trainer.config.optimizer.algorithm:
        raise TrialError(
            f"{folder} holds the state of {facts['optimizer'].lstrip(':')}. "
            "Set train.load.optimizer to false to ignore it."
        )
    moments = {} if options.optimizer is False else _optimizer_tensors(trainer, stored)
    _through_dcp(dcp.load, {MODEL + name: tensor for name, tensor in weights.items()} | moments, folder, trainer)
    trainer.strategy.loaded()
    fused = trainer.optimizer.defaults.get("fused")
    for key, value in moments.items():  # only the state: the rates and decays are this trial's, which PBT changes
        name, _, part = key.removeprefix(OPTIMIZER).rpartition("/")
        if part == "step" and not fused:
            value = value.cpu() if value.is_floating_point() or trainer.config.optimizer.target else int(value)
        trainer.optimizer.state[trainer.parameters[name]][part] = value
    if trainer.config.optimizer.target and options.optimizer is not False:
        _load_further_state(trainer, folder)
    if options.trainer is not False:
        _load_trainer(trainer, folder, facts)
    return folder


def _optimizer_tensors(trainer: "Trainer", stored: dict[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {}
    for key, item in stored.items():
        name, _, part = key.removeprefix(OPTIMIZER).rpartition("/")
        if key.startswith(OPTIMIZER) and (parameter := trainer.parameters.get(name)) is not None:
            like = item.size == parameter.shape and part != "step"  # then it is sharded as its parameter is
            empty = torch.empty_like(parameter.detach()) if like else torch.empty(item.size, device=parameter.device)
            tensors[key] = empty.to(item.properties.dtype)
    return tensors


def _load_trainer(trainer: "Trainer", folder: Path, facts: dict[str, Any]) -> None:
    trial = trainer.trial
    trainer.position = Position(**facts["position"])
    same_workers = facts["strategy"]["workers"] == trial.world_size
    own = torch.load(folder / f"rank-{trial.rank if same_workers else 0}.pt", map_location="cpu")
    for name, callback in trainer.callbacks.items():
        if name in own["callbacks"]:
            callback.load_state_dict(own["callbacks"][name])
    if own["scaler"] and trainer.scaler.is_enabled():
        trainer.scaler.load_state_dict(own["scaler"])
    if same_workers:
        _restore_random_state(own["random"], trial.device)
    else:
        trial.warn("A checkpoint is continued on another number of workers, so its random state was not restored.")
