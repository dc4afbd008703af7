"""Trains the embeddings of a few special tokens beside LoRA, which leaves all other embeddings as they are.

A base model often has tokens for a chat template that it has never been trained on. Their rows in its head are then
zero, or the same as those of other spare tokens, and no adapter below the head can make the model choose one of them.
"""

import functools
from collections.abc import Callable, Collection, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

DELTAS = "token_deltas"  # the name of the parameter that is added to a layer's rows
# A row counts as untrained if it is so much nearer to a row that means nothing than it is to the usual row.
UNTRAINED_DISTANCE = 0.1
SAMPLED_ROWS = 256


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, tokens: Collection[int], special_tokens: Collection[int]) -> list[int]:
    """Return those of the tokens whose row in the head is zero, the mean of all rows, or another special token's."""
    weight = model.get_output_embeddings().weight
    usual_rows = weight[:: max(len(weight) // SAMPLED_ROWS, 1)].float()
    mean_row = weight.mean(0, keepdim=True).float()
    untrained = []
    for token in tokens:
        row = weight[token].float()
        other_tokens = [other for other in special_tokens if other != token and other < len(weight)]
        meaningless_rows = torch.cat([weight[other_tokens].float(), mean_row, torch.zeros_like(mean_row)])
        nearest = (meaningless_rows - row).norm(dim=1).min()
        if nearest < UNTRAINED_DISTANCE * (usual_rows - row).norm(dim=1).median():
            untrained.append(token)
    return untrained


def vocabulary_layers(model: PreTrainedModel) -> dict[str, list[nn.Module]]:
    """Return the input embeddings and the head, grouped by their weight, under the name of each group's first layer."""
    names = {layer: name for name, layer in model.named_modules()}
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head.weight is embeddings.weight:
        return {names[embeddings]: [embeddings, head]}
    return {names[embeddings]: [embeddings], names[head]: [head]}


class TokenRows:
    """The trained rows of one weight. They are held as changes to the base's rows, so they start at zero."""

    def __init__(self, layers: list[nn.Module], tokens: list[int]) -> None:
        """Add the parameter to the layers that share the weight, and have their outputs use it."""
        self.tokens = tokens
        weight = layers[0].weight
        self._base_rows = weight[tokens].detach().float().cpu()
        deltas = nn.Parameter(torch.zeros(self._base_rows.shape, device=weight.device))
        for layer in layers:
            layer.register_parameter(DELTAS, deltas)
            layer.register_buffer("trained_tokens", torch.tensor(tokens, device=weight.device), persistent=False)
            forward = _embed if isinstance(layer, nn.Embedding) else _compute_logits
            layer.forward = functools.partial(forward, layer, layer.forward)

    def to_rows(self, deltas: torch.Tensor) -> torch.Tensor:
        """Return the whole rows, which is how peft saves them."""
        return self._base_rows + deltas

    def to_deltas(self, rows_by_token: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Return the parameter's value for these whole rows. A token without one keeps the base's."""
        rows = [rows_by_token.get(token, row) for token, row in zip(self.tokens, self._base_rows, strict=True)]
        return torch.stack(rows) - self._base_rows


def _embed(layer: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    embedded = forward(tokens)
    deltas = layer.token_deltas * getattr(layer, "embed_scale", 1)  # as Gemma scales its embeddings
    is_trained_token = (tokens[..., None] == layer.trained_tokens).to(deltas.dtype)
    return embedded + (is_trained_token @ deltas).to(embedded.dtype)


def _compute_logits(
    layer: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor
) -> torch.Tensor:
    logits = forward(hidden)
    changes = hidden.to(layer.token_deltas.dtype) @ layer.token_deltas.T
    return logits.index_add_(-1, layer.trained_tokens, changes.to(logits.dtype))
