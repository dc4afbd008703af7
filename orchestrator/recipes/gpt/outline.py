"""What a dry run takes of this recipe."""

import torch

from orchestrator.recipes.gpt.config import Config
from orchestrator.recipes.gpt.model import GPT
from orchestrator.training.dry_run import Outline
from orchestrator.training.task import Batch, token_losses


def outline(config: Config) -> Outline:
    def batch(size: int) -> Batch:
        return dict.fromkeys(("input_ids", "labels"), torch.zeros(size, config.length, dtype=torch.int64))

    return Outline(
        model=lambda: GPT(config.model, config.likely_vocabulary),
        blocks=lambda gpt: list(gpt.blocks),
        batch=batch,
        outputs=lambda gpt, batch: gpt(batch["input_ids"]),
        measure=token_losses,
    )
