"""Optimizers and their parameter groups."""

from collections.abc import Iterable
from typing import Any

import torch

from orchestrator.core.errors import TrialError
from orchestrator.training.config import Optimizer


def group_of(name: str, options: Optimizer) -> int | None:
    return next((at for at, group in enumerate(options.groups) if any(part in name for part in group.match)), None)


def check_groups(trainable: Iterable[str], options: Optimizer) -> None:
    """Against the whole model's names, before a strategy divides them."""
    used = {group_of(name, options) for name in trainable}
    if not used:
        raise TrialError("The model has no parameter left to train.")
    if idle := [group.match for at, group in enumerate(options.groups) if at not in used]:
        raise TrialError(f"optimizer.groups: no trainable parameter is left for the group that matches {idle[0]}.")


def build_optimizer(parameters: dict[str, torch.nn.Parameter], options: Optimizer) -> torch.optim.Optimizer:
    """Each group keeps its peak rate as `peak_lr`."""
    members: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in parameters.items():
        at = group_of(name, options)
        own = {} if at is None else options.groups[at].model_dump(exclude_none=True)
        decay = own.get("weight_decay", options.weight_decay) if parameter.ndim >= 2 else 0.0
        members.setdefault((own.get("lr", options.lr), decay), []).append(parameter)
    groups = [
        {"params": items, "lr": lr, "peak_lr": lr, "weight_decay": decay} for (lr, decay), items in members.items()
    ]
    groups = groups or [{"params": [], "lr": options.lr, "peak_lr": options.lr}]
    fused = all(parameter.device.type in ("cpu", "cuda") for parameter in parameters.values())
    adam: dict[str, Any] = {"betas": options.betas, "eps": options.eps}
    match options.name:
        case "adamw":
            return torch.optim.AdamW(groups, fused=fused, **adam)
        case "adam":
            return torch.optim.Adam(groups, fused=fused, **adam)
        case "adamw8bit":
            import bitsandbytes

            return bitsandbytes.optim.AdamW8bit(groups, **adam)
        case "sgd":
            return torch.optim.SGD(groups, momentum=options.momentum, nesterov=options.nesterov)
        case "rmsprop":
            return torch.optim.RMSprop(groups, alpha=options.alpha, eps=options.eps, momentum=options.momentum)
    return torch.optim.Adadelta(groups, eps=options.eps)
