"""What a dry run takes of this recipe: texts of the greatest length."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from orchestrator.recipes.classify.config import Config
from orchestrator.training import pretrained
from orchestrator.training.dry_run import Outline
from orchestrator.training.losses import cross_entropy
from orchestrator.training.task import Batch


def outline(config: Config) -> Outline:
    shape = pretrained.architecture(config.model)
    shape.update({"pad_token_id": 0, **config.model.overrides})
    length = config.data.max_length or getattr(shape, "max_position_embeddings", None) or 512

    def model() -> Any:
        options = {"trust_remote_code": config.model.trust_remote_code, "dtype": torch.float32}
        return AutoModelForSequenceClassification.from_config(shape, **options)

    def batch(size: int) -> Batch:
        tokens = torch.ones(size, length, dtype=torch.int64)
        return {"input_ids": tokens, "attention_mask": tokens, "labels": tokens[:, 0]}

    return Outline(
        model=model,
        blocks=pretrained.layers_of,
        batch=batch,
        outputs=lambda built, batch: built(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits,
        measure=lambda logits, batch: cross_entropy(logits, batch["labels"])[:, None],
    )
