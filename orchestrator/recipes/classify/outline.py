"""Describes this recipe to a dry run, with texts of the greatest length."""

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from orchestrator.recipes.classify.config import FALLBACK_MAX_LENGTH, Config
from orchestrator.training import pretrained
from orchestrator.training.dry_run import Outline
from orchestrator.training.examples import Batch
from orchestrator.training.losses import cross_entropy


def outline(config: Config) -> Outline:
    """Return the trial's model and its largest batch, without weights or data."""
    architecture = pretrained.architecture(config.model)
    architecture.update({"pad_token_id": 0, **config.model.overrides})
    length = config.data.max_length or getattr(architecture, "max_position_embeddings", None) or FALLBACK_MAX_LENGTH

    def build_model() -> PreTrainedModel:
        return AutoModelForSequenceClassification.from_config(
            architecture, trust_remote_code=config.model.trust_remote_code, dtype=torch.float32
        )

    def build_batch(size: int) -> Batch:
        ones = torch.ones(size, length, dtype=torch.int64)
        return {"input_ids": ones, "attention_mask": ones, "labels": ones[:, 0]}

    def compute_logits(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits

    def example_losses(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch["labels"])[:, None]

    return Outline(
        model=build_model,
        blocks=pretrained.layers_of,
        batch=build_batch,
        outputs=compute_logits,
        measure=example_losses,
    )
