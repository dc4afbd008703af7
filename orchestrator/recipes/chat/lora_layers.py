"""Runs peft's LoRA layers with fewer operations and copies. Their parameters and their results stay as they are."""

import types

import torch
from torch import nn
from torch.nn import functional

DRAWS_PER_WORD = 4  # a random number of 64 bits gives so many of 16 bits
DRAW_VALUES = 2**16


def speed_up(model: nn.Module) -> None:
    """Give each plain LoRA layer of a model the faster forward pass. DoRA and quantized layers keep peft's own."""
    from peft.tuners import lora

    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant:
            layer.forward = types.MethodType(_forward, layer)
        elif isinstance(layer, lora.LoraLayer) and not layer.lora_variant:
            layer.register_forward_pre_hook(_cast_only_without_autocast)


def _cast_only_without_autocast(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Keep peft from casting a layer's input to 32 bits where autocast would cast it straight back."""
    layer.cast_input_dtype_enabled = not torch.is_autocast_enabled(inputs[0].device.type)


def _forward(layer: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Return the base layer's output, with the adapter's added to it in place."""
    if layer.disable_adapters or layer.merged:  # a callback may have asked peft for either
        return layer.base_layer(inputs)
    down = layer.lora_A["default"].weight
    up = layer.lora_B["default"].weight
    scale = layer.scaling["default"]
    rows = inputs.reshape(-1, inputs.shape[-1])
    device_type = rows.device.type
    autocasts = torch.is_autocast_enabled(device_type)
    if autocasts:  # once for both branches
        rows = rows.to(torch.get_autocast_dtype(device_type))
    outputs = layer.base_layer(rows)

    if not autocasts:
        rows = rows.to(down.dtype)
    dropout = getattr(layer.lora_dropout["default"], "p", 0.0) if layer.training else 0.0
    if dropout and device_type == "cpu" and rows.dtype == torch.float32:
        rows, kept_share = _drop_on_cpu(rows, dropout)
        scale /= kept_share
    elif dropout:
        rows = functional.dropout(rows, dropout)
    projected = functional.linear(rows, down)
    if projected.dtype == outputs.dtype:
        outputs.addmm_(projected, up.T.to(outputs.dtype), alpha=scale)
    else:
        outputs = torch.addmm(outputs.to(up.dtype), projected, up.T, alpha=scale).to(outputs.dtype)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _drop_on_cpu(rows: torch.Tensor, probability: float) -> tuple[torch.Tensor, float]:
    """Return the rows with random values set to zero but the rest not scaled up, and the chance of being kept.

    torch's dropout draws 64 bits for each value on one core, which takes a tenth of a step. Here 16 bits are enough.
    """
    words = torch.empty(-(-rows.numel() // DRAWS_PER_WORD), dtype=torch.int64)
    words.random_(torch.iinfo(torch.int64).min, None)
    draws = words.view(torch.int16)[: rows.numel()].view_as(rows)
    dropping_values = min(round(probability * DRAW_VALUES), DRAW_VALUES - 1)
    # As floats, since a CPU compares integers and multiplies by booleans several times as slowly.
    is_kept = draws.float().ge_(torch.iinfo(torch.int16).min + dropping_values)
    return rows * is_kept, 1 - dropping_values / DRAW_VALUES
