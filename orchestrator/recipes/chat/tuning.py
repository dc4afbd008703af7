"""Decides what a trial trains: adapters, the whole model, or parts of either."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat.sections import Lora


def grow(model: Any, vocabulary: int) -> list[nn.Parameter]:
    """Makes room for added tokens, and gives the parameters that grew. Many models have rows to spare."""
    if vocabulary <= model.get_input_embeddings().weight.shape[0]:
        return []
    model.resize_token_embeddings(vocabulary)
    return [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]


def _matching(model: nn.Module, key: str, patterns: Sequence[str]) -> list[nn.Parameter]:
    named = dict(model.named_parameters(remove_duplicate=False))
    found = []
    for pattern in patterns:
        matches = [parameter for name, parameter in named.items() if pattern in name]
        if not matches:
            words = sorted({word for name in named for word in name.split(".") if not word.isdecimal()})
            raise TrialError(f"{key}: no parameter's name contains {pattern!r}. They are made of: {', '.join(words)}.")
        if not any(parameter.is_floating_point() for parameter in matches):
            raise TrialError(f"{key}: {pattern!r} matches only quantised weights, which cannot be trained.")
        found += [parameter for parameter in matches if parameter.is_floating_point()]
    return found


def train_in_full(model: nn.Module, freeze: Sequence[str]) -> None:
    model.requires_grad_(True)
    for parameter in _matching(model, "model.freeze", freeze):
        parameter.requires_grad_(False)


def _targets(model: Any, wanted: Sequence[str]) -> dict[str, nn.Module]:
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear | Conv1D | nn.Embedding)}
    if not wanted:
        head = model.get_output_embeddings()
        return {name: x for name, x in layers.items() if x is not head and not isinstance(x, nn.Embedding)}
    found = {}
    for target in wanted:
        if not (matches := {name: x for name, x in layers.items() if f".{name}".endswith(f".{target}")}):
            names = sorted({name.rpartition(".")[2] for name in layers})
            raise TrialError(
                f"lora.targets: no layer is named {target!r}. Known: {', '.join(names)}.{did_you_mean(target, names)}"
            )
        found |= matches
    return found


def attach_adapter(model: Any, options: Lora) -> Any:
    """In place, so that the model keeps its class and its parameters' names. Gives peft's config."""
    import peft

    unfrozen, targets = _matching(model, "lora.unfreeze", options.unfreeze), _targets(model, options.targets)
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.r,
        lora_alpha=int(options.alpha) if options.alpha.is_integer() else options.alpha,
        lora_dropout=options.dropout,
        use_rslora=options.rslora,
        use_dora=options.dora,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
    )
    peft.inject_adapter_in_model(adapter, model)
    for parameter in model.parameters():
        if parameter.requires_grad:  # small updates vanish in 16 bits
            parameter.data = parameter.data.float()
    for parameter in unfrozen:
        parameter.requires_grad_(True)
    return adapter
