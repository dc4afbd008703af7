"""Runs the forward pass and computes its losses. The output head runs only where there is a label."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from orchestrator.training import head_loss
from orchestrator.training.attention import PackedRow
from orchestrator.training.examples import Batch, by_example
from orchestrator.training.losses import IGNORED, cross_entropy

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutput

# The model types that mix tokens only through transformers' attention interface, so that examples can share a row. A
# test checks that each gives the same losses and gradients packed as padded. Convolutions, recurrences and ALiBi, as in
# LFM2, Mamba and BLOOM, let one example affect the next.
SEPARABLE = {
    *("cohere", "gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo"),
    *("olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2"),
}
# The settings by which some of those scale or cap what their head gives.
LOGIT_SETTINGS = ("logit_scale", "logits_scaling", "final_logit_softcapping")

Model = Callable[..., "CausalLMOutput"]


def changes_its_logits(architecture: "PretrainedConfig") -> bool:
    """Tell whether a model of a type in SEPARABLE does anything to the output of its head."""
    return any(getattr(architecture, name, None) is not None for name in LOGIT_SETTINGS)


class Forward:
    """Runs a causal language model on a batch of `Conversations`, with NEFTune noise if the batch asks for it.

    Its methods take the model that this object was made for, perhaps in a wrapper such as DDP. They work through hooks,
    so that the head runs within the model's own pass, where a sharded model has gathered its weights.
    """

    def __init__(self, model: "PreTrainedModel", neftune_alpha: float, head_gives_logits: bool) -> None:
        """`head_gives_logits` says that the model returns its head's output unchanged, so that can come in chunks."""
        self._embeddings = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self._vocabulary = self._embeddings.weight.shape[0]
        self._neftune_alpha = neftune_alpha
        self._head_gives_logits = head_gives_logits
        self._input_names = ["input_ids", "attention_mask"]
        if "position_ids" in inspect.signature(model.forward).parameters:
            self._input_names.append("position_ids")

    def __call__(self, model: Model, batch: Batch) -> torch.Tensor:
        """Return the weighted sum of the losses of a training batch, or else the loss at each `scored` position."""
        labels = batch["labels"].flatten()[batch["scored"]]
        weights = batch.get("weights")
        run_head = self._head.forward

        def scored_logits(hidden: torch.Tensor) -> torch.Tensor:
            return run_head(hidden.flatten(0, 1)[None, batch["scored"]])

        def losses_in_chunks(hidden: torch.Tensor) -> torch.Tensor:
            scored = hidden.flatten(0, 1)[batch["scored"]]
            if weights is None:
                return head_loss.token_losses(run_head, self._vocabulary, scored, labels)
            trained = [parameter for parameter in self._head.parameters() if parameter.requires_grad]
            return head_loss.weighted_loss(run_head, self._vocabulary, trained, scored, labels, weights)

        if self._head_gives_logits:
            return self._run(model, batch, losses_in_chunks)
        losses = cross_entropy(self._run(model, batch, scored_logits).squeeze(0), labels)
        return losses if weights is None else (losses * weights).sum()

    def _run(self, model: Model, batch: Batch, in_place_of_head: head_loss.Head) -> torch.Tensor:
        """Return what the model gives as its logits, when this function takes the place of its head."""

        def add_noise(_embeddings: nn.Module, _inputs: object, embedded: torch.Tensor) -> torch.Tensor:
            return embedded + neftune_noise(embedded, batch["noise"].tolist(), self._neftune_alpha)

        inputs = {name: batch[name] for name in self._input_names if name in batch}
        if "lengths" in batch:
            inputs |= PackedRow(lengths=batch["lengths"].tolist(), offsets=batch["offsets"].int()).model_inputs()
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(_replacing_forward(self._head, in_place_of_head))
            if "noise" in batch:
                hooks.enter_context(self._embeddings.register_forward_hook(add_noise))
            return model(**inputs, use_cache=False).logits


@contextlib.contextmanager
def _replacing_forward(module: nn.Module, forward: head_loss.Head) -> Iterator[None]:
    original = module.forward
    module.forward = forward
    try:
        yield
    finally:
        module.forward = original


def neftune_noise(embedded: torch.Tensor, examples: list[list[int]], alpha: float) -> torch.Tensor:
    """Return uniform noise in the shape of the embedded tokens, scaled for each example by its length as in NEFTune.

    `examples` has each example's seed, its flat start and its length. Padding gets no noise.
    """
    device = embedded.device if embedded.is_cuda else torch.device("cpu")
    noise = torch.zeros(embedded.shape, device=device).flatten(0, 1)
    hidden_size = noise.shape[1]
    for seed, start, length in examples:
        bound = alpha / math.sqrt(length * hidden_size)
        generator = torch.Generator(device).manual_seed(seed)
        noise[start : start + length].uniform_(-bound, bound, generator=generator)
    return noise.view_as(embedded).to(embedded)


def example_losses(scored_losses: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return a row for each example, with its summed loss and its number of labels. This is a Measure."""
    labels = batch["labels"]
    token_losses = scored_losses.new_zeros(labels.numel()).scatter(0, batch["scored"], scored_losses).view_as(labels)
    summed_losses = by_example(token_losses, batch).sum(1)
    label_counts = by_example(labels != IGNORED, batch).sum(1).float()
    return torch.stack([summed_losses, label_counts], dim=1)
