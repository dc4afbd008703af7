"""Runs a BERT-style classifier on packed rows, which hold several examples each."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from orchestrator.training.examples import Batch

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from transformers.modeling_outputs import SequenceClassifierOutput

# These give a pad token the position `pad_token_id`, and count the other tokens on from there.
ROBERTA_TYPES = {"camembert", "roberta", "xlm-roberta"}
# The model types that can be packed. Their blocks mix tokens only by attention under the given mask, and their heads
# read only the first token. A test checks that each gives the same losses and gradients packed as padded.
SEPARABLE = {"bert", "distilbert", "electra", *ROBERTA_TYPES}


def logits(
    model: Callable[..., "SequenceClassifierOutput"],
    architecture: "PretrainedConfig",
    last_block: nn.Module,
    batch: Batch,
) -> torch.Tensor:
    """Return one row of logits for each example of a packed batch.

    A hook on `last_block`, the encoder's last block, picks out each example's first token for the head.
    `Layout.arrange` describes the batch's `slots` and `owners`.
    """
    tokens = batch["input_ids"]
    positions = batch["positions"]
    if architecture.model_type in ROBERTA_TYPES:
        pad_token = architecture.pad_token_id
        positions = torch.where(tokens == pad_token, 0, batch["unpadded_positions"]) + pad_token
    owners = batch["owners"]  # the example that each place belongs to
    is_same_example = owners[:, None, :, None] == owners[:, None, None, :]
    attention_mask = torch.where(is_same_example, 0.0, -torch.inf)
    segments = {"token_type_ids": batch["token_type_ids"]} if "token_type_ids" in batch else {}

    def keep_first_tokens(_block: nn.Module, _inputs: object, hidden: torch.Tensor) -> torch.Tensor:
        """Unpack the rows, so that the head sees each example as a text of its first token alone."""
        first_slots = batch["slots"][:, :1]
        return hidden.flatten(0, 1)[first_slots]

    with last_block.register_forward_hook(keep_first_tokens):
        return model(input_ids=tokens, attention_mask=attention_mask, position_ids=positions, **segments).logits
