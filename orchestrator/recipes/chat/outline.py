"""Describes this recipe to a dry run, with examples of `data.max_length` tokens that are all learned."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from orchestrator.core.errors import SpecError
from orchestrator.recipes.chat import forward, tuning
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.dataset import model_limit
from orchestrator.recipes.chat.saved_settings import Adapter
from orchestrator.training import hub_kernels, pretrained
from orchestrator.training.dry_run import Outline
from orchestrator.training.examples import Batch

ASSUMED_LENGTH = 2048  # tokens in an example, where `data.max_length` is not set


def outline(config: Config) -> Outline:
    """Return the trial's model and its largest batch, without weights or data. Raises SpecError if it is quantized."""
    hub_kernels.refuse()
    options = config.model
    if options.quantized:
        raise SpecError(f"A dry run cannot follow model.dtype: {options.dtype}, whose kernels need real tensors.")
    architecture = pretrained.architecture(options.model_copy(update={"name": options.base or options.name}))
    length = config.data.max_length or min(model_limit(architecture) or ASSUMED_LENGTH, ASSUMED_LENGTH)
    is_stock = pretrained.is_stock(architecture, options, forward.SEPARABLE)
    head_gives_logits = is_stock and not forward.changes_its_logits(architecture)

    def build_model() -> PreTrainedModel:
        attention = {"attn_implementation": "eager"} if options.attention == "eager" else {}
        model = AutoModelForCausalLM.from_config(
            architecture, trust_remote_code=options.trust_remote_code, dtype=getattr(torch, options.dtype), **attention
        )
        model.requires_grad_(False)
        if config.lora.enabled:
            tuning.attach_adapter(model, config.lora, Adapter.from_keys(config.lora))
        else:
            tuning.train_in_full(model, options.freeze)
        return model

    def build_batch(size: int) -> Batch:
        ones = torch.ones(size, length, dtype=torch.int64)
        return {"input_ids": ones, "attention_mask": ones, "labels": ones, "scored": torch.arange(ones.numel())}

    def run_model(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
        if model.training:
            batch = batch | {"weights": torch.ones(len(batch["scored"]))}
        run_forward = forward.Forward(model, neftune_alpha=0, head_gives_logits=head_gives_logits)
        return run_forward(model, batch)

    return Outline(
        model=build_model,
        blocks=pretrained.layers_of,
        batch=build_batch,
        outputs=run_model,
        loss=lambda summed_loss, _: summed_loss,
        measure=forward.example_losses,
        autocast=config.autocasts,
    )
