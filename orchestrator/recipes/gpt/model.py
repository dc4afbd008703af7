"""GPT-2, its translation to and from the transformers class, and its layers for the pipeline."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from orchestrator.core.values import digest
from orchestrator.recipes.gpt.config import Model
from orchestrator.recipes.gpt.parametrization import Parametrization, scaled
from orchestrator.training.pipeline.layers import Activations, Layer
from orchestrator.training.task import Batch

ROWS_PER_DRAW = 1024
ALIGNMENT = 64
# Our names for a block's parts, and transformers'. Its Conv1D layers hold their weights transposed.
PARTS = {"attention_norm": "ln_1", "qkv": "attn.c_attn", "attention_out": "attn.c_proj"}
PARTS |= {"mlp_norm": "ln_2", "mlp_in": "mlp.c_fc", "mlp_out": "mlp.c_proj"}
ENDS = {"tokens": "transformer.wte", "positions": "transformer.wpe", "norm": "transformer.ln_f", "head": "lm_head"}


def aligned_linear(stream: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """With further logits that are never chosen. A GPU's fast matrix kernels cannot take a width such as 50,257."""
    if not (spare := -len(weight) % ALIGNMENT):
        return functional.linear(stream, weight)
    bias = functional.pad(weight.new_zeros(len(weight)), (0, spare), value=-math.inf)
    return functional.linear(stream, functional.pad(weight, (0, 0, 0, spare)), bias)


class Block(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        form = Parametrization(shape)
        self.heads, self.dropout, self.scale, self.branch = shape.heads, shape.dropout, form.attention, form.branch
        self.attention_norm = nn.LayerNorm(shape.width)
        self.qkv = nn.Linear(shape.width, 3 * shape.width, shape.bias)
        self.attention_out = nn.Linear(shape.width, shape.width, shape.bias)
        self.mlp_norm = nn.LayerNorm(shape.width)
        self.mlp_in = nn.Linear(shape.width, 4 * shape.width, shape.bias)
        self.mlp_out = nn.Linear(4 * shape.width, shape.width, shape.bias)

    def attend(self, stream: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.qkv(self.attention_norm(stream)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=self.scale
        )
        return stream + scaled(self.attention_out(mixed.transpose(1, 2).flatten(2)), self.branch)

    def expand(self, stream: torch.Tensor) -> torch.Tensor:
        return functional.gelu(self.mlp_in(self.mlp_norm(stream)))

    def project(self, expanded: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        return stream + scaled(functional.dropout(self.mlp_out(expanded), self.dropout, self.training), self.branch)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        stream = self.attend(stream)
        return self.project(self.expand(stream), stream)


class GPT(nn.Module):
    """A tied model has no head of its own, so no move, shard or load can untie it."""

    def __init__(self, shape: Model, vocabulary: int) -> None:
        super().__init__()
        self.shape, self.form = shape, Parametrization(shape)
        self.tokens = nn.Embedding(vocabulary, shape.width, _weight=torch.empty(vocabulary, shape.width))
        self.positions = nn.Embedding(shape.context, shape.width, _weight=torch.empty(shape.context, shape.width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width)
        self.head = None if shape.tie_embeddings else nn.Linear(shape.width, vocabulary, bias=False)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        stream = scaled(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]], self.form.embeddings)
        return functional.dropout(stream, self.shape.dropout, self.training)

    def logits(self, stream: torch.Tensor, for_loss: bool = False) -> torch.Tensor:
        """Those `for_loss` may have further columns."""
        weight = (self.head or self.tokens).weight
        linear = aligned_linear if for_loss and weight.is_cuda else functional.linear
        return linear(scaled(self.norm(stream), self.form.logits), weight)

    def forward(self, tokens: torch.Tensor, for_loss: bool = False) -> torch.Tensor:
        stream = self.embed(tokens)
        for block in self.blocks:
            stream = block(stream)
        return self.logits(stream, for_loss)


@torch.no_grad()
def initialize(model: GPT, seed: int) -> None:
    """Each block of rows has a seed of its own, so a shard gets what it would hold as part of the whole."""
    for name, parameter in model.named_parameters():
        if parameter.is_meta:  # another stage's
            continue
        local, first = parameter, 0
        if hasattr(parameter, "to_local"):
            mesh = parameter.device_mesh
            local, first = parameter.to_local(), mesh.get_local_rank() * math.ceil(len(parameter) / mesh.size())
        if parameter.ndim == 1:
            local.fill_(float(name.endswith("norm.weight")))
            continue
        deviation = model.form.deviation(name)
        for start in range(first - first % ROWS_PER_DRAW, first + len(local), ROWS_PER_DRAW):
            generator = torch.Generator().manual_seed(int(digest([seed, name, start], 15), 16))
            rows = torch.randn(min(ROWS_PER_DRAW, len(parameter) - start), parameter.shape[1], generator=generator)
            low, high = max(start, first), min(start + len(rows), first + len(local))
            local[low - first : high - first] = rows[low - start : high - start] * deviation


def _their_name(name: str) -> tuple[str, bool]:
    """And whether the tensor is transposed there."""
    *path, part, kind = name.split(".")
    if not path:
        return f"{ENDS[part]}.{kind}", False
    return f"transformer.h.{path[1]}.{PARTS[part]}.{kind}", kind == "weight" and "norm" not in part


def to_transformers(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    theirs = {}
    for name, tensor in weights.items():
        their_name, transposed = _their_name(name)
        theirs[their_name] = (tensor.T if transposed else tensor).contiguous()
        if transposed and name.removesuffix("weight") + "bias" not in weights:  # theirs always has biases
            theirs[their_name.removesuffix("weight") + "bias"] = torch.zeros(len(tensor))
    return theirs


def from_transformers(theirs: dict[str, torch.Tensor], names: list[str]) -> dict[str, torch.Tensor]:
    found = {name: _their_name(name) for name in names}
    return {name: theirs[x].T if transposed else theirs[x] for name, (x, transposed) in found.items() if x in theirs}


def transformers_config(shape: Model, vocabulary: int, end_of_text: int | None) -> dict[str, Any]:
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
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), shape.dropout),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), end_of_text),
    }


def _attend(block: Block, batch: Batch, stream: torch.Tensor) -> Activations:
    return (block.attend(stream),)


def _expand(block: Block, batch: Batch, stream: torch.Tensor) -> Activations:
    return block.expand(stream), stream


def _project(block: Block, batch: Batch, expanded: torch.Tensor, stream: torch.Tensor) -> Activations:
    return (block.project(expanded, stream),)


def split(gpt: GPT) -> list[Layer]:
    layers = [Layer("embeddings", (gpt.tokens, gpt.positions), lambda batch: (gpt.embed(batch["input_ids"]),))]
    for at, block in enumerate(gpt.blocks):
        layers += [
            Layer("attention", (block.attention_norm, block.qkv, block.attention_out), partial(_attend, block), at),
            Layer("expansion", (block.mlp_norm, block.mlp_in), partial(_expand, block), at),
            Layer("projection", (block.mlp_out,), partial(_project, block), at),
        ]
    return [
        *layers,
        Layer("head", (gpt.norm, gpt.head or gpt.tokens), lambda batch, stream: (gpt.logits(stream, for_loss=True),)),
    ]
