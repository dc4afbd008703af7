"""Saves and loads what an optimizer of the user's own class keeps beside its parameters' tensors.

That may be counts, lists, or values that it has changed in its parameter groups. Each rank's file is a dictionary:
`parameters` maps a parameter's name to a pair of its state and the changes to its group, and `own` holds the entries
of the optimizer's state that belong to no parameter.
"""

from collections.abc import MutableMapping, MutableSequence
from pathlib import Path

import numpy
import torch

from orchestrator.training.optimizers import ParamGroupDict
from orchestrator.training.state import TrainingState

_ABSENT = object()


def save_extra_state(state: TrainingState, folder: Path) -> None:
    """Write this rank's file with all of the optimizer's state that is not one of a parameter's tensors."""
    optimizer = state.optimizer
    names_by_id = {id(parameter): name for name, parameter in state.parameters.items()}
    by_parameter: dict[str, tuple[dict[str, object], ParamGroupDict]] = {}
    for group, initial_group in zip(optimizer.param_groups, state.initial_param_groups, strict=True):
        group_changes = _group_changes(group, initial_group)
        for parameter in group["params"]:
            parameter_state = optimizer.state.get(parameter, {})
            non_tensors = {key: value for key, value in parameter_state.items() if not isinstance(value, torch.Tensor)}
            by_parameter[names_by_id[id(parameter)]] = (non_tensors, group_changes)
    global_state = {key: value for key, value in optimizer.state.items() if id(key) not in names_by_id}
    torch.save({"parameters": by_parameter, "own": global_state}, _file_of_rank(folder, state.trial.rank))


def _group_changes(group: ParamGroupDict, initial_group: ParamGroupDict) -> ParamGroupDict:
    """Return the entries of a parameter group that the optimizer may have changed since it was built.

    Those are the entries that now hold another object than in `initial_group`, and all mutable values, which may have
    been changed in place. The other entries are settings from the spec. They are not saved, so that population-based
    training (PBT) can resume the trial with other settings.
    """
    changes: ParamGroupDict = {}
    for key, value in group.items():
        if key in ("params", "lr"):
            continue
        was_replaced = value is not initial_group.get(key, _ABSENT)
        is_mutable = isinstance(value, torch.Tensor | numpy.ndarray | MutableSequence | MutableMapping)
        if was_replaced or is_mutable:
            changes[key] = value
    return changes


def load_extra_state(state: TrainingState, folder: Path) -> None:
    """Restore what `save_extra_state` wrote.

    All ranks' files are read, because another rank may have held this rank's parameters when the checkpoint was saved.
    """
    optimizer = state.optimizer
    file_of_this_rank = _file_of_rank(folder, state.trial.rank)
    by_parameter: dict[str, tuple[dict[str, object], ParamGroupDict]] = {}
    # This rank's file comes last, so that its values win.
    for file in sorted(folder.glob("optimizer-*.pt"), key=lambda path: path == file_of_this_rank):
        saved = torch.load(file, map_location=state.trial.device, weights_only=False)  # it may hold any object
        by_parameter.update(saved["parameters"])
        optimizer.state.update(saved["own"])

    groups_by_id = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    for name in by_parameter.keys() & state.parameters.keys():
        parameter = state.parameters[name]
        non_tensors, group_changes = by_parameter[name]
        optimizer.state[parameter].update(non_tensors)
        for key, value in group_changes.items():
            # A list such as `betas` was saved because it is mutable, but this trial's own setting must hold.
            is_setting = isinstance(value, list) and key in state.config.optimizer.args
            if not is_setting:
                groups_by_id[id(parameter)][key] = value


def _file_of_rank(folder: Path, rank: int) -> Path:
    return folder / f"optimizer-{rank}.pt"
