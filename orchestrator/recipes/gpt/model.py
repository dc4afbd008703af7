"""Defines the GPT-2 model and its initialization."""

import math

import torch
from torch import nn
from torch.nn import functional

from orchestrator.core.values import digest
from orchestrator.recipes.gpt.config import Model
from orchestrator.recipes.gpt.parametrization import Parametrization, scaled

ROWS_PER_DRAW = 1024  # a matrix's initial values are drawn in runs of so many rows, each with its own seed
LOGIT_ALIGNMENT = 64


def aligned_linear(stream: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return the logits, padded with minus infinity to a multiple of LOGIT_ALIGNMENT, which changes no probability.

    A GPU's fast matrix kernels cannot take a width such as 50,257.
    """
    padding = -len(weight) % LOGIT_ALIGNMENT
    if not padding:
        return functional.linear(stream, weight)
    bias = functional.pad(weight.new_zeros(len(weight)), (0, padding), value=-math.inf)
    padded_weight = functional.pad(weight, (0, 0, 0, padding))
    return functional.linear(stream, padded_weight, bias)


class Block(nn.Module):
    """A pre-norm transformer block. Its three parts are separate methods, so that a pipeline can cut between them."""

    def __init__(self, shape: Model) -> None:
        super().__init__()
        parametrization = Parametrization(shape)
        self.heads = shape.heads
        self.dropout = shape.dropout
        self.attention_scale = parametrization.attention_scale
        self.residual_multiplier = parametrization.residual_multiplier
        self.attention_norm = nn.LayerNorm(shape.width)
        self.qkv = nn.Linear(shape.width, 3 * shape.width, shape.bias)
        self.attention_out = nn.Linear(shape.width, shape.width, shape.bias)
        self.mlp_norm = nn.LayerNorm(shape.width)
        self.mlp_in = nn.Linear(shape.width, 4 * shape.width, shape.bias)
        self.mlp_out = nn.Linear(4 * shape.width, shape.width, shape.bias)

    def attend(self, stream: torch.Tensor) -> torch.Tensor:
        """Return the residual stream with causal self-attention added to it."""
        qkv = self.qkv(self.attention_norm(stream)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each is (examples, heads, tokens, head size)
        dropout = self.dropout if self.training else 0.0
        attended = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=self.attention_scale
        )
        update = self.attention_out(attended.transpose(1, 2).flatten(2))
        return stream + scaled(update, self.residual_multiplier)

    def expand(self, stream: torch.Tensor) -> torch.Tensor:
        """Return the MLP's hidden activations."""
        return functional.gelu(self.mlp_in(self.mlp_norm(stream)))

    def project(self, expanded: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        """Return the residual stream with the MLP's output added to it, given the MLP's hidden activations."""
        update = functional.dropout(self.mlp_out(expanded), self.dropout, self.training)
        return stream + scaled(update, self.residual_multiplier)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        stream = self.attend(stream)
        return self.project(self.expand(stream), stream)


class GPT(nn.Module):
    """GPT-2. With tied embeddings it has no head of its own, so that no move, shard or load can untie them."""

    def __init__(self, shape: Model, vocabulary: int) -> None:
        super().__init__()
        self.shape = shape
        self.parametrization = Parametrization(shape)
        self.tokens = nn.Embedding(vocabulary, shape.width, _weight=torch.empty(vocabulary, shape.width))
        self.positions = nn.Embedding(shape.context, shape.width, _weight=torch.empty(shape.context, shape.width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width)
        self.head = None if shape.tie_embeddings else nn.Linear(shape.width, vocabulary, bias=False)

    @property
    def output_layer(self) -> nn.Module:
        """The module whose weight turns the residual stream into logits."""
        return self.tokens if self.head is None else self.head

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the residual stream that enters the first block."""
        embeddings = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        stream = scaled(embeddings, self.parametrization.embedding_multiplier)
        return functional.dropout(stream, self.shape.dropout, self.training)

    def logits(self, stream: torch.Tensor, for_loss: bool = False) -> torch.Tensor:
        """Return the logits, given the last block's output.

        With `for_loss`, a GPU pads them beyond the vocabulary with minus infinity, which is faster and changes no loss.
        """
        weight = self.output_layer.weight
        linear = aligned_linear if for_loss and weight.is_cuda else functional.linear
        return linear(scaled(self.norm(stream), self.parametrization.logit_multiplier), weight)

    def forward(self, tokens: torch.Tensor, for_loss: bool = False) -> torch.Tensor:
        stream = self.embed(tokens)
        for block in self.blocks:
            stream = block(stream)
        return self.logits(stream, for_loss)


@torch.no_grad()
def initialize(model: GPT, seed: int) -> None:
    """Fill this worker's part of the model with its initial values, which are the same however the model is divided."""
    for name, parameter in model.named_parameters():
        if parameter.is_meta:  # it belongs to another stage of a pipeline
            continue
        if parameter.ndim == 1:
            shard, _ = _local_shard(parameter)
            shard.fill_(1.0 if name.endswith("norm.weight") else 0.0)
        else:
            _initialize_matrix(parameter, name, seed, model.parametrization.init_std(name))


def _local_shard(parameter: nn.Parameter) -> tuple[torch.Tensor, int]:
    """Return the rows of a parameter that this worker holds, and the index of the first of them in the whole."""
    if not hasattr(parameter, "to_local"):
        return parameter, 0
    mesh = parameter.device_mesh
    rows_per_shard = math.ceil(len(parameter) / mesh.size())
    return parameter.to_local(), mesh.get_local_rank() * rows_per_shard


def _initialize_matrix(parameter: nn.Parameter, name: str, seed: int, std: float) -> None:
    """Fill this worker's rows of a matrix with normal values.

    Each run of ROWS_PER_DRAW rows has a seed of its own, so a shard gets the values that it would have in the whole.
    """
    shard, shard_start = _local_shard(parameter)
    shard_stop = shard_start + len(shard)
    first_draw_start = shard_start - shard_start % ROWS_PER_DRAW
    for draw_start in range(first_draw_start, shard_stop, ROWS_PER_DRAW):
        draw_stop = min(draw_start + ROWS_PER_DRAW, len(parameter))
        generator = torch.Generator().manual_seed(int(digest([seed, name, draw_start], 15), 16))
        drawn = torch.randn(draw_stop - draw_start, parameter.shape[1], generator=generator)
        # Copy the rows that the draw and the shard have in common.
        start = max(draw_start, shard_start)
        stop = min(draw_stop, shard_stop)
        shard[start - shard_start : stop - shard_start] = drawn[start - draw_start : stop - draw_start] * std
