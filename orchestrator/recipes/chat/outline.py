"""Describes this recipe to a dry run, with examples of `data.max_length` tokens that are all learned."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from orchestrator.core.errors import SpecError
from orchestrator.recipes.chat import forward, tuning
from orchestrator.recipes.chat.config import Config
from orchestrator.training import pretrained
from orchestrator.training.dry_run import Outline
from orchestrator.training.examples import Batch


def outline(config: Config) -> Outline:
    """Return the trial's model and its largest batch, without weights or data. Raises SpecError if it is quantized."""
    options = config.model
    if options.quantized:
        raise SpecError(f"A dry run cannot follow model.dtype: {options.dtype}, whose kernels need real tensors.")
    architecture = pretrained.architecture(options)

    def build_model() -> PreTrainedModel:
        attention = {"attn_implementation": "eager"} if options.attention == "eager" else {}
        model = AutoModelForCausalLM.from_config(
            architecture, trust_remote_code=options.trust_remote_code, dtype=getattr(torch, options.dtype), **attention
        )
        model.requires_grad_(False)
        if config.lora.enabled:
            tuning.attach_adapter(model, config.lora)
        else:
            tuning.train_in_full(model, options.freeze)
        return model

    def build_batch(size: int) -> Batch:
        ones = torch.ones(size, config.data.max_length, dtype=torch.int64)
        return {"input_ids": ones, "attention_mask": ones, "labels": ones, "scored": torch.arange(ones.numel())}

    def compute_logits(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
        run_forward = forward.Forward(model, neftune_alpha=0)
        return run_forward(model, batch)

    return Outline(
        model=build_model,
        blocks=pretrained.layers_of,
        batch=build_batch,
        outputs=compute_logits,
        measure=forward.example_losses,
        autocast=config.autocasts,
    )
