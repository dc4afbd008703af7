"""Builds a trial's optimizer, with its parameter groups."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from orchestrator.core import usercode
from orchestrator.core.errors import TrialError
from orchestrator.core.values import is_number
from orchestrator.training.muon import muon_class
from orchestrator.training.sections.optimizer import Optimizer

MUON_MOMENTUM = 0.95
ParamGroupDict = dict[str, Any]  # torch's form of a parameter group, to which an optimizer may add anything


class Multipliers(NamedTuple):
    """The factors by which the optimizer's settings are multiplied for one parameter."""

    lr: float = 1.0
    weight_decay: float = 1.0
    eps: float = 1.0


class _GroupSettings(NamedTuple):
    """What the parameters in one of the optimizer's groups have in common."""

    lr: float
    weight_decay: float
    eps_multiplier: float = 1.0
    uses_muon: bool = False


def check_groups(model: nn.Module, options: Optimizer) -> None:
    """Raise TrialError if nothing is left to train, or if an entry of `optimizer.groups` gets no parameter.

    This needs the whole model, before a strategy divides it.
    """
    trainable_names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if not trainable_names:
        raise TrialError("The model has no parameter left to train.")
    used_indices = {_matching_group_index(name, options) for name in trainable_names}
    for index, group in enumerate(options.groups):
        if index not in used_indices:
            raise TrialError(
                f"optimizer.groups: no trainable parameter is left for the group that matches {group.match}."
            )


def _matching_group_index(name: str, options: Optimizer) -> int | None:
    """Return the index of the first entry of `optimizer.groups` that matches a parameter's name, if any does."""
    for index, group in enumerate(options.groups):
        if any(substring in name for substring in group.match):
            return index
    return None


def block_matrices(model: nn.Module, blocks: Iterable[nn.Module]) -> set[str]:
    """Return the names, in the whole model, of the blocks' two-dimensional parameters. Muon updates only these."""
    matrix_ids = {id(parameter) for block in blocks for parameter in block.parameters() if parameter.ndim == 2}
    return {name for name, parameter in model.named_parameters() if id(parameter) in matrix_ids}


def build_optimizer(
    parameters: dict[str, nn.Parameter],
    options: Optimizer,
    matrices: Collection[str] = (),
    multipliers: Callable[[str], Multipliers] = lambda name: Multipliers(),
) -> torch.optim.Optimizer:
    """Return the optimizer that the spec asks for. Each of its groups keeps its peak learning rate as `peak_lr`.

    Args:
        parameters: The parameters to update, by name.
        matrices: The names of the parameters that Muon takes, if that is the algorithm.
        multipliers: A function that returns the multipliers for a parameter's name.
    """
    members: dict[_GroupSettings, list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        uses_muon = options.algorithm == "muon" and name in matrices
        settings = _settings_for(name, parameter, options, multipliers(name), uses_muon)
        members.setdefault(settings, []).append(parameter)
    if not members:  # as on a pipeline's idle worker. torch accepts an empty group, but not an empty list of groups
        members[_GroupSettings(lr=options.lr, weight_decay=0.0)] = []
    groups = [_param_group(settings, group_parameters) for settings, group_parameters in members.items()]

    if options.target:
        optimizer = _build_user_class(options.target, groups, options)
    else:
        can_fuse = all(parameter.device.type in ("cpu", "cuda") for parameter in parameters.values())
        optimizer = _build_by_name(groups, options, fused=can_fuse)
    # Only the built optimizer has filled in each group's `eps`, so its multiplier is applied last.
    for group in optimizer.param_groups:
        if is_number(group.get("eps")):
            group["eps"] *= group["eps_factor"]
    return optimizer


def _settings_for(
    name: str, parameter: nn.Parameter, options: Optimizer, multipliers: Multipliers, uses_muon: bool
) -> _GroupSettings:
    """Return a parameter's settings, multiplied by its `multipliers`.

    They come from the first matching entry of `optimizer.groups`, or else from the optimizer's own keys. A parameter
    with fewer than two dimensions, such as a bias, never has weight decay.
    """
    group_index = _matching_group_index(name, options)
    overrides = {} if group_index is None else options.groups[group_index].model_dump(exclude_none=True)
    weight_decay = overrides.get("weight_decay", options.weight_decay) * multipliers.weight_decay
    return _GroupSettings(
        lr=overrides.get("lr", options.lr) * multipliers.lr,
        weight_decay=weight_decay if parameter.ndim >= 2 else 0.0,
        eps_multiplier=1.0 if uses_muon else multipliers.eps,
        uses_muon=uses_muon,
    )


def _param_group(settings: _GroupSettings, parameters: list[nn.Parameter]) -> ParamGroupDict:
    return {
        "params": parameters,
        "lr": settings.lr,
        "peak_lr": settings.lr,
        "weight_decay": settings.weight_decay,
        "eps_factor": settings.eps_multiplier,
        "muon": settings.uses_muon,
    }


def _build_by_name(groups: list[ParamGroupDict], options: Optimizer, fused: bool) -> torch.optim.Optimizer:
    """Return the optimizer of `optimizer.name`."""
    match options.name:
        case "adamw":
            return torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=fused)
        case "adam":
            return torch.optim.Adam(groups, betas=options.betas, eps=options.eps, fused=fused)
        case "adamw8bit":
            import bitsandbytes

            return bitsandbytes.optim.AdamW8bit(groups, betas=options.betas, eps=options.eps)
        case "muon":
            return _build_muon(groups, options, fused)
        case "sgd":
            return torch.optim.SGD(groups, momentum=options.momentum, nesterov=options.nesterov)
        case "rmsprop":
            return torch.optim.RMSprop(groups, alpha=options.alpha, eps=options.eps, momentum=options.momentum)
        case "adadelta":
            return torch.optim.Adadelta(groups, eps=options.eps)


def _build_muon(groups: list[ParamGroupDict], options: Optimizer, fused: bool) -> torch.optim.Optimizer:
    """Return Muon for the groups that are marked for it, combined with AdamW for the rest."""
    muon_groups = [group for group in groups if group["muon"]]
    adamw_groups = [group for group in groups if not group["muon"]]
    parts: list[torch.optim.Optimizer] = []
    if muon_groups:
        arguments = {
            "momentum": options.momentum or MUON_MOMENTUM,
            # Its updates then have the size of AdamW's, so one rate and one weight decay serve both.
            "adjust_lr_fn": "match_rms_adamw",
            **options.args,
        }
        first_matrix = muon_groups[0]["params"][0]
        parts.append(_construct(muon_class(first_matrix), muon_groups, arguments))
    if adamw_groups:
        parts.append(torch.optim.AdamW(adamw_groups, betas=options.betas, eps=options.eps, fused=fused))
    return CombinedOptimizer(parts, fused)


def _build_user_class(target: str, groups: list[ParamGroupDict], options: Optimizer) -> torch.optim.Optimizer:
    """Return an instance of the class that `optimizer.class` names."""
    optimizer_class = usercode.load(target) if ".py:" in target else pkgutil.resolve_name(target)
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)):
        raise TrialError(f"optimizer.class: {target} is not a subclass of torch.optim.Optimizer.")
    accepted_arguments = inspect.signature(optimizer_class).parameters
    arguments = {"lr": options.lr} if "lr" in accepted_arguments else {}
    optimizer = _construct(optimizer_class, groups, arguments | options.args)
    has_weight_decay = "weight_decay" in accepted_arguments or "weight_decay" in optimizer.defaults
    if not has_weight_decay and any(group["weight_decay"] for group in groups):
        raise TrialError(
            f"optimizer.class: {optimizer_class.__name__} has no weight decay. Set optimizer.weight_decay to 0."
        )
    return optimizer


def _construct(
    optimizer_class: type[torch.optim.Optimizer], groups: list[ParamGroupDict], arguments: dict[str, Any]
) -> torch.optim.Optimizer:
    """Build an optimizer with arguments from the spec, and raise TrialError if it refuses them."""
    try:
        return optimizer_class(groups, **arguments)
    except (TypeError, ValueError) as error:
        raise TrialError(f"optimizer: {optimizer_class.__name__} cannot be built: {error}") from None


class CombinedOptimizer(torch.optim.Optimizer):
    """Several optimizers of different parameters, which act as one, with one state and one list of groups."""

    def __init__(self, parts: list[torch.optim.Optimizer], fused: bool) -> None:
        super().__init__([{"params": []}], {"fused": fused})
        self.parts = parts
        self.param_groups = [group for part in parts for group in part.param_groups]
        for part in parts:
            part.state = self.state

    def step(self, closure: Callable[[], float] | None = None) -> None:
        for part in self.parts:
            part.step()


def set_mode(optimizer: torch.optim.Optimizer, training: bool) -> None:
    """Call the optimizer's `train` or `eval`, if it has those. A schedule-free one evaluates with other weights."""
    switch_mode = getattr(optimizer, "train" if training else "eval", None)
    if switch_mode:
        switch_mode()
