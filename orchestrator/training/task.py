"""What a built-in recipe gives the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch
from safetensors.torch import load_file
from torch import nn

from orchestrator.core.errors import TrialError
from orchestrator.training.losses import IGNORED, cross_entropy
from orchestrator.training.optimizers import Factors
from orchestrator.training.padding import Layout

if TYPE_CHECKING:
    from orchestrator.training.pipeline.layers import Layered
    from orchestrator.training.trainer import Trainer

Batch = dict[str, torch.Tensor]
Measure = Callable[[torch.Tensor, Batch], torch.Tensor]  # outputs and their batch to one row of numbers an example


class Examples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Batch:
        """On the CPU, with `input_ids`, `labels` and, where there is padding, `attention_mask` or `slots`."""


class Task(ABC):
    examples: Examples  # for training
    fingerprint: str  # of the training data, so that a resume notices other data
    mean_tokens: float  # of an example, unpadded
    autocast = True
    compiles_loss = False
    layout: Layout | None = None  # None if all examples have one length

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The same on every rank. It may be on the meta device, and is then filled by `initialize`."""

    def initialize(self, model: nn.Module) -> None:
        """Fill this rank's part of a model that was built on the meta device."""
        raise NotImplementedError

    @abstractmethod
    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """The units that are sharded, compiled and recomputed."""

    def factors(self, name: str) -> Factors:
        """For the parameter of that name."""
        return Factors()

    def layers(self, model: nn.Module) -> "Layered":
        """The model as the `pipeline` strategy cuts it."""
        raise TrialError("This recipe's model cannot be cut into stages. Set train.strategy to zero3 or ddp.")

    @abstractmethod
    def outputs(self, model: Callable[..., object], batch: Batch) -> torch.Tensor:
        """The logits, in line with the batch's labels."""

    def lengths(self, whole: Sequence[int], epoch: int) -> Sequence[int]:
        """Of a global batch's examples. Only a task with a `layout` is asked."""
        raise NotImplementedError

    def training_batches(self, parts: Sequence[Sequence[int]], whole: Sequence[int], epoch: int) -> list[Batch]:
        """This worker's micro-batches. `whole` is the global batch that they are part of."""
        return [self.examples.batch(part) for part in parts]

    def loss(self, outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Summed, never averaged: the trainer divides by the `count` of the whole global batch."""
        labels = batch["labels"].reshape(-1)
        return cross_entropy(outputs.reshape(len(labels), -1), labels, self.compiles_loss).sum()

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def saved_names(self, model: nn.Module) -> Callable[[str], bool]:
        """Which of the model's tensors a checkpoint holds."""
        return lambda name: True

    @abstractmethod
    def evaluate(self, trainer: "Trainer") -> dict[str, float]:
        """On every rank, with the model in evaluation mode."""

    @abstractmethod
    def export(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """On rank 0: write these whole tensors in the ecosystem's usual format."""

    def read_export(self, folder: Path) -> dict[str, torch.Tensor]:
        """What `export` wrote, by the model's names again."""
        return {name: x for file in sorted(folder.glob("*.safetensors")) for name, x in load_file(file).items()}

    def flops_per_token(self, parameters: int) -> float:
        return 6 * parameters


class LanguageTask(Task):
    """What the `lm` and `choice` evaluators need."""

    context: int
    end_of_text: int | None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Without special tokens."""


def by_example(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """From a value for each of the batch's places, one row for each example."""
    return torch.cat([values.flatten(), values.new_zeros(1)])[batch["slots"]] if "slots" in batch else values


def real_tokens(batch: Batch) -> int:
    if "owners" in batch:
        return int((batch["owners"] >= 0).sum())
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def token_losses(outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
    """A Measure: each example's summed loss, and its number of labels."""
    labels = batch["labels"]
    losses = cross_entropy(outputs.flatten(0, 1), labels.flatten())
    return torch.stack([losses.view_as(labels).sum(1), (labels != IGNORED).sum(1).float()], dim=1)


def perplexity(loss: float) -> float:
    return float(torch.tensor(min(loss, 700), dtype=torch.float64).exp())
