"""Decides what a trial trains: adapters, the whole model, or parts of either."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import lora_layers
from orchestrator.recipes.chat.saved_settings import Adapter, is_named
from orchestrator.recipes.chat.sections import Lora
from orchestrator.recipes.chat.templates import Template
from orchestrator.trial.randomness import separate_randomness

if TYPE_CHECKING:
    from peft import LoraConfig


def grow_embeddings(model: PreTrainedModel, template: Template) -> range:
    """Make room for added tokens that are in use, and return the tokens that got new rows.

    Many models already have rows to spare.
    """
    tokenizer = template.tokenizer
    rows = model.get_input_embeddings().weight.shape[0]
    highest_in_use = max(tokenizer.pad_token_id, tokenizer.eos_token_id, *template.special_tokens_in_use())
    if len(tokenizer) <= rows or (highest_in_use < rows and not template.data.add_marker_tokens):
        return range(0)
    with separate_randomness(0):  # so that a checkpoint need not hold the new rows
        model.resize_token_embeddings(len(tokenizer))
    return range(rows, len(tokenizer))


def train_in_full(model: nn.Module, freeze: Sequence[str]) -> None:
    """Make every parameter trainable, except those whose name contains one of the texts in `freeze`."""
    model.requires_grad_(True)
    for parameter in _matching_parameters(model, "model.freeze", freeze):
        parameter.requires_grad_(False)


def attach_adapter(model: PreTrainedModel, options: Lora, settings: Adapter) -> "LoraConfig":
    """Add LoRA adapters with these settings to the model, make `lora.unfreeze` trainable too, and return peft's config.

    The model is changed in place and not wrapped, so that it keeps its class and its parameters' names.
    """
    import peft

    unfrozen = _matching_parameters(model, "lora.unfreeze", options.unfreeze)
    targets = _target_layers(model, settings.targets)
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.r,
        lora_alpha=int(settings.alpha) if float(settings.alpha).is_integer() else settings.alpha,
        rank_pattern=settings.rank_pattern,
        alpha_pattern=settings.alpha_pattern,
        lora_dropout=options.dropout,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
    )
    peft.inject_adapter_in_model(adapter, model)
    adapter.target_modules = set(targets)  # peft has shortened a long list
    lora_layers.speed_up(model)
    for parameter in model.parameters():
        if parameter.requires_grad:  # small updates vanish in 16 bits
            parameter.data = parameter.data.float()
    for parameter in unfrozen:
        parameter.requires_grad_(True)
    return adapter


def _matching_parameters(model: nn.Module, key: str, substrings: Sequence[str]) -> list[nn.Parameter]:
    """Return the float parameters whose name contains one of the substrings, which the spec gives under `key`.

    Raises TrialError for a substring that matches none.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: list[nn.Parameter] = []
    for substring in substrings:
        matches = [parameter for name, parameter in parameters.items() if substring in name]
        if not matches:
            words = sorted({word for name in parameters for word in name.split(".") if not word.isdecimal()})
            raise TrialError(
                f"{key}: no parameter's name contains {substring!r}. They are made of: {', '.join(words)}."
            )
        trainable = [parameter for parameter in matches if parameter.is_floating_point()]
        if not trainable:
            raise TrialError(f"{key}: {substring!r} matches only quantised weights, which cannot be trained.")
        chosen += trainable
    return chosen


def _target_layers(model: PreTrainedModel, targets: Sequence[str]) -> dict[str, nn.Module]:
    """Return the layers to adapt, by name: those whose name ends in a target, or else all linear ones but the head."""
    adaptable = {
        name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D | nn.Embedding)
    }
    if not targets:
        head = model.get_output_embeddings()
        return {
            name: layer
            for name, layer in adaptable.items()
            if layer is not head and not isinstance(layer, nn.Embedding)
        }
    chosen: dict[str, nn.Module] = {}
    for target in targets:
        matches = {name: layer for name, layer in adaptable.items() if is_named(name, target)}
        if not matches:
            known = sorted({name.split(".")[-1] for name in adaptable})
            raise TrialError(
                f"lora.targets: no layer is named {target!r}. Known: {', '.join(known)}.{did_you_mean(target, known)}"
            )
        chosen |= matches
    return chosen
