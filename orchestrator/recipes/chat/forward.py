"""The forward pass and its losses. The output head runs only where there is a label."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from orchestrator.training.losses import cross_entropy
from orchestrator.training.task import IGNORED, Batch, by_example

# The models that part a row's examples by their positions. A test holds each to its padded losses and gradients.
# Convolutions, recurrences and ALiBi, as in LFM2, Mamba and BLOOM, let one example reach the next.
SEPARABLE = {"cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo"}
SEPARABLE |= {"olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "smollm3", "stablelm", "starcoder2"}


class Forward:
    """Through hooks, so that the model's own last steps, such as capping the logits, still apply."""

    def __init__(self, model: Any, neftune_alpha: float) -> None:
        self.embeddings, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        self.alpha = neftune_alpha
        positions = "position_ids" in inspect.signature(model.forward).parameters
        self.inputs = ["input_ids", "attention_mask", *["position_ids"] * positions]

    def __call__(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        """One row of logits for each of the batch's `scored` positions or, without those, all of them."""
        with contextlib.ExitStack() as hooks:
            if "scored" in batch:
                hooks.enter_context(
                    self.head.register_forward_pre_hook(lambda _, x: x[0].flatten(0, 1)[None, batch["scored"]])
                )
            if "noise" in batch:
                hooks.enter_context(
                    self.embeddings.register_forward_hook(lambda _, __, x: x + noise(x, batch["noise"], self.alpha))
                )
            logits = model(**{name: batch[name] for name in self.inputs if name in batch}, use_cache=False).logits
        return logits.squeeze(0) if "scored" in batch else logits


def noise(embedded: torch.Tensor, examples: torch.Tensor, alpha: float) -> torch.Tensor:
    """NEFTune. Each example has a seed, a flat start and a length, by which its noise is scaled."""
    device = embedded.device if embedded.is_cuda else torch.device("cpu")
    result = torch.zeros(embedded.shape, device=device).flatten(0, 1)
    for seed, start, length in examples.tolist():
        bound = alpha / math.sqrt(length * result.shape[1])
        result[start : start + length].uniform_(-bound, bound, generator=torch.Generator(device).manual_seed(seed))
    return result.view_as(embedded).to(embedded)


def example_losses(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """A Measure: each example's summed loss, and its number of labels."""
    labels, scored = batch["labels"], batch["scored"]
    losses = cross_entropy(logits, labels.flatten()[scored])
    placed = losses.new_zeros(labels.numel()).scatter(0, scored, losses).view_as(labels)
    return torch.stack([by_example(placed, batch).sum(1), by_example(labels != IGNORED, batch).sum(1).float()], dim=1)
