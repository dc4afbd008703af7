"""Runs a BERT-style classifier on rows that hold several examples each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from orchestrator.training.task import Batch

# Their blocks mix tokens only by attention under the given mask, and their heads read only the first token. A test
# holds each to its padded losses and gradients.
COUNTS_PAST_PADDING = {"camembert", "roberta", "xlm-roberta"}
SEPARABLE = {"bert", "distilbert", "electra", *COUNTS_PAST_PADDING}


def logits(model: Callable[..., Any], shape: Any, last_block: nn.Module, batch: Batch) -> torch.Tensor:
    """One row for each example."""
    owners, tokens, positions = batch["owners"], batch["input_ids"], batch["positions"]
    if shape.model_type in COUNTS_PAST_PADDING:
        positions = batch["unpadded_positions"] * (tokens != shape.pad_token_id) + shape.pad_token_id
    mask = torch.where(owners[:, None, :, None] == owners[:, None, None, :], 0.0, -torch.inf)
    segments = {"token_type_ids": batch["token_type_ids"]} if "token_type_ids" in batch else {}
    # The head then sees each example as a text of its first token alone.
    with last_block.register_forward_hook(lambda _, __, stream: stream.flatten(0, 1)[batch["slots"][:, :1]]):
        return model(input_ids=tokens, attention_mask=mask, position_ids=positions, **segments).logits
