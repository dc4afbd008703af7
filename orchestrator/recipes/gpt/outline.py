"""Gives a dry run this recipe's model and batch."""

import torch

from orchestrator.recipes.gpt.config import Config
from orchestrator.recipes.gpt.model import GPT
from orchestrator.training.dry_run import Outline
from orchestrator.training.examples import Batch
from orchestrator.training.losses import token_losses


def outline(config: Config) -> Outline:
    """Return the model and a batch in a trial's shapes, with a guess at the vocabulary if the spec gives none."""

    def batch(size: int) -> Batch:
        tokens = torch.zeros(size, config.sequence_length, dtype=torch.int64)
        return {"input_ids": tokens, "labels": tokens}

    return Outline(
        model=lambda: GPT(config.model, config.likely_vocabulary),
        blocks=lambda gpt: list(gpt.blocks),
        batch=batch,
        outputs=lambda gpt, batch: gpt(batch["input_ids"]),
        measure=token_losses,
    )
