"""Defines what a built-in recipe gives the trainer: its data, its model, its loss, its evaluation and its export."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from orchestrator.core.errors import TrialError
from orchestrator.training.examples import Batch, Examples
from orchestrator.training.layers import Layered
from orchestrator.training.losses import IGNORED, cross_entropy, token_losses
from orchestrator.training.optimizers import Multipliers
from orchestrator.training.padding import Layout
from orchestrator.training.protocols import EvaluationContext


class Task(ABC):
    """The part of training that differs between recipes.

    Attributes:
        examples: The training data.
        fingerprint: A digest of the training data, by which a resumed trial notices that it has other data.
        mean_tokens: The mean number of tokens in an example, without padding.
        autocast: Whether the model may run under autocast.
        compiles_loss: Whether the cross entropy is compiled.
        layout: How examples of different lengths are grouped and padded, or None if all have the same length.
    """

    examples: Examples
    fingerprint: str
    mean_tokens: float
    autocast = True
    compiles_loss = False
    layout: Layout | None = None

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the model, the same on every rank. One on the meta device is later filled by `initialize`."""

    def initialize(self, model: nn.Module) -> None:
        """Fill this rank's part of a model that was built on the meta device."""
        raise NotImplementedError

    @abstractmethod
    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """Return the model's repeated blocks, which are the units that are sharded, compiled and recomputed."""

    def optimizer_multipliers(self, name: str) -> Multipliers:
        """Return the multipliers on the optimizer's settings for the parameter of this name."""
        return Multipliers()

    def layers(self, model: nn.Module) -> Layered:
        """Return the model as a list of layers, which the `pipeline` strategy divides into stages."""
        raise TrialError("This recipe's model cannot be cut into stages. Set train.strategy to zero3 or ddp.")

    @abstractmethod
    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """Run the model, or its wrapper, on a batch. Return what `loss` and the measures take, such as logits."""

    def lengths(self, global_batch: Sequence[int], epoch: int) -> Sequence[int]:
        """Return the length of each example whose index is in `global_batch`. Only a task with a `layout` is asked."""
        raise NotImplementedError

    def training_batches(
        self, micro_batches: Sequence[Sequence[int]], global_batch: Sequence[int], epoch: int
    ) -> list[Batch]:
        """Return one batch for each list of example indices in `micro_batches`, which are this worker's for a step.

        `global_batch` holds the indices of the step's examples over all workers. The epoch counts from 0.
        """
        return [self.examples.batch(indices) for indices in micro_batches]

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return a batch's summed loss, not its mean. The trainer divides by `count`, summed over the global batch."""
        labels = batch["labels"].reshape(-1)
        logits = outputs.reshape(len(labels), -1)
        return cross_entropy(logits, labels, self.compiles_loss).sum()

    def count(self, batch: Batch) -> int:
        """Return the number of terms in a batch's summed loss."""
        return int((batch["labels"] != IGNORED).sum())

    def saved_names(self, model: nn.Module) -> Callable[[str], bool]:
        """Return a function that tells, by a tensor's name, whether a checkpoint holds that tensor."""
        return lambda name: True

    def may_start_without(self, name: str) -> bool:
        """Tell whether the saved tensor of this name may keep its initial value where a checkpoint lacks it."""
        return False

    def describe(self) -> dict[str, object]:
        """Return what a checkpoint must record beside its tensors and the spec's keys, such as the order of classes."""
        return {}

    @abstractmethod
    def evaluate(self, trainer: EvaluationContext) -> dict[str, float]:
        """Return the validation metrics. Every rank calls this, with the model in evaluation mode."""

    @abstractmethod
    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Write these whole tensors in the ecosystem's usual format. Only rank 0 calls this."""

    def read_export(self, folder: Path) -> dict[str, torch.Tensor]:
        """Return the tensors that `export` wrote, by the model's own names again."""
        weights: dict[str, torch.Tensor] = {}
        for file in sorted(folder.glob("*.safetensors")):
            weights.update(load_file(file))
        return weights

    def read_own_export(self, folder: Path) -> dict[str, torch.Tensor]:
        """Return the tensors of an export of this very trial, whose model was built without regard to that export."""
        return self.read_export(folder)

    def flops_per_token(self, parameters: int) -> float:
        """Return the FLOPs of the forward and backward pass for one token, in a model of so many parameters."""
        return 6 * parameters


class LanguageTask(Task):
    """A task that trains a language model, with what the `lm` and `choice` evaluators need.

    Attributes:
        context: The most tokens that the model takes at once.
        start_of_text: The tokens that the model expects before a document.
        end_of_text: The token that ends a document, if the tokenizer has one.
    """

    context: int
    start_of_text: Sequence[int] = ()
    end_of_text: int | None

    def example_losses(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return a row for each example, with its summed loss and its number of labels. This is a Measure."""
        return token_losses(outputs, batch)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return a text's tokens, without special tokens."""
