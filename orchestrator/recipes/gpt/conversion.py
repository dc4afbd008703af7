"""Converts our GPT's weights and shape to and from those of transformers' GPT2LMHeadModel."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from orchestrator.recipes.gpt.config import Model

# These map our names for modules to transformers'.
_BLOCK_MODULES = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}
_OUTER_MODULES = {
    "tokens": "transformer.wte",
    "positions": "transformer.wpe",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}


class _Counterpart(NamedTuple):
    """How transformers holds one of our tensors."""

    name: str
    is_transposed: bool  # its blocks use Conv1D layers, whose weights are those of a Linear transposed


def _counterpart(name: str) -> _Counterpart:
    """Return the counterpart of a tensor whose name is like `norm.bias` or `blocks.3.qkv.weight`."""
    *block_path, module, tensor_kind = name.split(".")
    if not block_path:
        return _Counterpart(name=f"{_OUTER_MODULES[module]}.{tensor_kind}", is_transposed=False)
    _, block_index = block_path
    return _Counterpart(
        name=f"transformer.h.{block_index}.{_BLOCK_MODULES[module]}.{tensor_kind}",
        is_transposed=tensor_kind == "weight" and "norm" not in module,
    )


def to_transformers(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return our weights as transformers names and lays them out.

    Its blocks always have biases, so a model without any gets biases of zero.
    """
    converted: dict[str, torch.Tensor] = {}
    for name, tensor in weights.items():
        counterpart = _counterpart(name)
        if not counterpart.is_transposed:
            converted[counterpart.name] = tensor.contiguous()
            continue
        converted[counterpart.name] = tensor.T.contiguous()
        bias_name = name.removesuffix("weight") + "bias"
        if bias_name not in weights:
            converted[_counterpart(bias_name).name] = torch.zeros(len(tensor))
    return converted


def from_transformers(weights: dict[str, torch.Tensor], names: Iterable[str]) -> dict[str, torch.Tensor]:
    """Convert transformers' weights back to our tensors with these `names`, leaving out any that it lacks."""
    converted: dict[str, torch.Tensor] = {}
    for name in names:
        counterpart = _counterpart(name)
        if counterpart.name in weights:
            tensor = weights[counterpart.name]
            converted[name] = tensor.T if counterpart.is_transposed else tensor
    return converted


def has_biases(weights: dict[str, torch.Tensor]) -> bool:
    """Tell whether any linear layer in transformers' weights has a bias that is not zero."""
    return any(tensor.any() for name, tensor in weights.items() if ".c_" in name and name.endswith(".bias"))


def transformers_config(shape: Model, vocabulary: int, end_of_text: int | None) -> dict[str, object]:
    """Return the contents of the `config.json` with which transformers builds the same model."""
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "activation_function": "gelu",  # the class's default is the tanh approximation
        "vocab_size": vocabulary,
        "n_positions": shape.context,
        "n_embd": shape.width,
        "n_layer": shape.depth,
        "n_head": shape.heads,
        "layer_norm_epsilon": 1e-5,
        "initializer_range": shape.init_std,
        "tie_word_embeddings": shape.tie_embeddings,
        "embd_pdrop": shape.dropout,
        "attn_pdrop": shape.dropout,
        "resid_pdrop": shape.dropout,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_text,
    }
