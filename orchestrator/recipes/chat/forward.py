"""Runs the forward pass and computes its losses. The output head runs only where there is a label."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from orchestrator.training.examples import Batch, by_example
from orchestrator.training.losses import IGNORED, cross_entropy

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutput

# The model types that keep the examples in a packed row apart by their positions. A test checks that each gives
# the same losses and gradients packed as padded. Convolutions, recurrences and ALiBi, as in LFM2, Mamba and BLOOM, let
# one example affect the next.
SEPARABLE = {
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo"),
    *("olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "smollm3", "stablelm", "starcoder2"),
}


class Forward:
    """Runs a causal language model on a batch of `Conversations`, with NEFTune noise if the batch asks for it.

    It works through hooks, so that the model's own last steps, such as capping the logits, still apply.
    """

    def __init__(self, model: "PreTrainedModel", neftune_alpha: float) -> None:
        self._embeddings = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self._neftune_alpha = neftune_alpha
        self._input_names = ["input_ids", "attention_mask"]
        if "position_ids" in inspect.signature(model.forward).parameters:
            self._input_names.append("position_ids")

    def __call__(self, model: Callable[..., "CausalLMOutput"], batch: Batch) -> torch.Tensor:
        """Return a row of logits for each of the batch's `scored` positions or, if it has no such key, all logits.

        `model` is the one that this object was made for, perhaps in a wrapper such as DDP.
        """

        def keep_scored_positions(_head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            hidden_states = inputs[0].flatten(0, 1)
            return hidden_states[None, batch["scored"]]

        def add_noise(_embeddings: nn.Module, _inputs: object, embedded: torch.Tensor) -> torch.Tensor:
            return embedded + neftune_noise(embedded, batch["noise"], self._neftune_alpha)

        inputs = {name: batch[name] for name in self._input_names if name in batch}
        with contextlib.ExitStack() as hooks:
            if "scored" in batch:
                hooks.enter_context(self._head.register_forward_pre_hook(keep_scored_positions))
            if "noise" in batch:
                hooks.enter_context(self._embeddings.register_forward_hook(add_noise))
            logits = model(**inputs, use_cache=False).logits
        return logits.squeeze(0) if "scored" in batch else logits


def neftune_noise(embedded: torch.Tensor, examples: torch.Tensor, alpha: float) -> torch.Tensor:
    """Return uniform noise in the shape of the embedded tokens, scaled for each example by its length as in NEFTune.

    `examples` has a row for each example, with its seed, its flat start and its length. Padding gets no noise.
    """
    device = embedded.device if embedded.is_cuda else torch.device("cpu")
    noise = torch.zeros(embedded.shape, device=device).flatten(0, 1)
    hidden_size = noise.shape[1]
    for seed, start, length in examples.tolist():
        bound = alpha / math.sqrt(length * hidden_size)
        generator = torch.Generator(device).manual_seed(seed)
        noise[start : start + length].uniform_(-bound, bound, generator=generator)
    return noise.view_as(embedded).to(embedded)


def example_losses(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return a row for each example, with its summed loss and its number of labels, given the scored logits."""
    labels = batch["labels"]
    scored = batch["scored"]
    scored_losses = cross_entropy(logits, labels.flatten()[scored])
    token_losses = scored_losses.new_zeros(labels.numel()).scatter(0, scored, scored_losses).view_as(labels)
    summed_losses = by_example(token_losses, batch).sum(1)
    label_counts = by_example(labels != IGNORED, batch).sum(1).float()
    return torch.stack([summed_losses, label_counts], dim=1)
