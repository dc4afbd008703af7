"""Optimizers and their parameter groups."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from orchestrator.core import usercode
from orchestrator.core.errors import TrialError
from orchestrator.core.values import is_number
from orchestrator.training.optimizer_config import Optimizer

MUON_MOMENTUM = 0.95
Group = dict[str, Any]


class Factors(NamedTuple):
    """On the optimizer's settings, for one parameter."""

    lr: float = 1.0
    weight_decay: float = 1.0
    eps: float = 1.0


def group_of(name: str, options: Optimizer) -> int | None:
    return next((at for at, group in enumerate(options.groups) if any(part in name for part in group.match)), None)


def check_groups(trainable: Iterable[str], options: Optimizer) -> None:
    """Against the whole model's names, before a strategy divides them."""
    used = {group_of(name, options) for name in trainable}
    if not used:
        raise TrialError("The model has no parameter left to train.")
    if idle := [group.match for at, group in enumerate(options.groups) if at not in used]:
        raise TrialError(f"optimizer.groups: no trainable parameter is left for the group that matches {idle[0]}.")


def block_matrices(model: nn.Module, blocks: Iterable[nn.Module]) -> set[str]:
    """By the whole model's names."""
    inside = {id(x) for block in blocks for x in block.parameters() if x.ndim == 2}
    return {name for name, x in model.named_parameters() if id(x) in inside}


def build_optimizer(
    parameters: dict[str, nn.Parameter],
    options: Optimizer,
    matrices: Collection[str] = (),
    factors: Callable[[str], Factors] = lambda name: Factors(),
) -> torch.optim.Optimizer:
    """Each group keeps its peak rate as `peak_lr`."""
    members: dict[tuple[float, float, float, bool], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        at, factor = group_of(name, options), factors(name)
        own = {} if at is None else options.groups[at].model_dump(exclude_none=True)
        lr = own.get("lr", options.lr) * factor.lr
        decay = own.get("weight_decay", options.weight_decay) * factor.weight_decay if parameter.ndim >= 2 else 0.0
        for_muon = options.algorithm == "muon" and name in matrices
        members.setdefault((lr, decay, 1.0 if for_muon else factor.eps, for_muon), []).append(parameter)
    groups: list[Group] = [
        {"params": items, "lr": lr, "peak_lr": lr, "weight_decay": decay, "eps_factor": eps, "muon": for_muon}
        for (lr, decay, eps, for_muon), items in (members or {(options.lr, 0.0, 1.0, False): []}).items()
    ]
    fused = all(parameter.device.type in ("cpu", "cuda") for parameter in parameters.values())
    optimizer = _of_class(groups, options) if options.target else _named(groups, options, fused)
    for group in optimizer.param_groups:
        if is_number(group.get("eps")):
            group["eps"] *= group["eps_factor"]
    return optimizer


def _named(groups: list[Group], options: Optimizer, fused: bool) -> torch.optim.Optimizer:
    adam: dict[str, Any] = {"betas": options.betas, "eps": options.eps}
    match options.name:
        case "adamw":
            return torch.optim.AdamW(groups, fused=fused, **adam)
        case "adam":
            return torch.optim.Adam(groups, fused=fused, **adam)
        case "adamw8bit":
            import bitsandbytes

            return bitsandbytes.optim.AdamW8bit(groups, **adam)
        case "muon":
            # Its updates then have the size of AdamW's, so one rate and one weight decay serve both.
            muon = {"momentum": options.momentum or MUON_MOMENTUM, "adjust_lr_fn": "match_rms_adamw", **options.args}
            matrices, rest = ([group for group in groups if group["muon"] is flag] for flag in (True, False))
            parts = [_construct(torch.optim.Muon, matrices, muon)] if matrices else []
            return Combined(parts + ([torch.optim.AdamW(rest, fused=fused, **adam)] if rest else []), fused)
        case "sgd":
            return torch.optim.SGD(groups, momentum=options.momentum, nesterov=options.nesterov)
        case "rmsprop":
            return torch.optim.RMSprop(groups, alpha=options.alpha, eps=options.eps, momentum=options.momentum)
    return torch.optim.Adadelta(groups, eps=options.eps)


def _of_class(groups: list[Group], options: Optimizer) -> torch.optim.Optimizer:
    assert options.target
    kind = usercode.load(options.target) if ".py:" in options.target else pkgutil.resolve_name(options.target)
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise TrialError(f"optimizer.class: {options.target} is not a subclass of torch.optim.Optimizer.")
    takes = inspect.signature(kind).parameters
    optimizer = _construct(kind, groups, {**({"lr": options.lr} if "lr" in takes else {}), **options.args})
    if any(group["weight_decay"] for group in groups) and "weight_decay" not in {*takes, *optimizer.defaults}:
        raise TrialError(f"optimizer.class: {kind.__name__} has no weight decay. Set optimizer.weight_decay to 0.")
    return optimizer


def _construct(kind: Any, groups: list[Group], arguments: dict[str, Any]) -> torch.optim.Optimizer:
    try:
        return kind(groups, **arguments)
    except (TypeError, ValueError) as error:
        raise TrialError(f"optimizer: {kind.__name__} cannot be built: {error}") from None


class Combined(torch.optim.Optimizer):
    """Optimizers of different parameters, with one state and one list of groups."""

    def __init__(self, parts: list[torch.optim.Optimizer], fused: bool) -> None:
        super().__init__([{"params": []}], {"fused": fused})
        self.parts, self.param_groups = parts, [group for part in parts for group in part.param_groups]
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def set_mode(optimizer: torch.optim.Optimizer, training: bool) -> None:
    """A schedule-free optimizer keeps other weights for evaluation than for training."""
    if switch := getattr(optimizer, "train" if training else "eval", None):
        switch()
