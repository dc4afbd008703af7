"""What a dry run takes of this recipe: examples of `data.max_length` tokens, every one of them learned."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from orchestrator.core.errors import SpecError
from orchestrator.recipes.chat import forward, tuning
from orchestrator.recipes.chat.config import Config
from orchestrator.training import pretrained
from orchestrator.training.dry_run import Outline
from orchestrator.training.task import Batch


def outline(config: Config) -> Outline:
    options, length = config.model, config.data.max_length
    if options.quantized:
        raise SpecError(f"A dry run cannot follow model.dtype: {options.dtype}, whose kernels need real tensors.")
    shape = pretrained.architecture(options)

    def model() -> Any:
        attention = {"attn_implementation": "eager"} if options.attention == "eager" else {}
        built = AutoModelForCausalLM.from_config(
            shape, trust_remote_code=options.trust_remote_code, dtype=getattr(torch, options.dtype), **attention
        ).requires_grad_(False)
        if config.lora.enabled:
            tuning.attach_adapter(built, config.lora)
        else:
            tuning.train_in_full(built, options.freeze)
        return built

    def batch(size: int) -> Batch:
        tokens = torch.ones(size, length, dtype=torch.int64)
        return {"input_ids": tokens, "attention_mask": tokens, "labels": tokens, "scored": torch.arange(size * length)}

    def outputs(built: Any, batch: Batch) -> torch.Tensor:
        return forward.Forward(built, 0)(built, batch)

    return Outline(model, pretrained.layers_of, batch, outputs, forward.example_losses, config.autocasts)
