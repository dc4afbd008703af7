"""A model as an ordered list of layers, which is all that the strategy knows of it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from orchestrator.training.task import Batch

Activations = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Layer:
    """`run(batch, *activations)` gives the next layer's activations, and the last layer's gives the logits.

    Each activation is (examples, tokens, width) or (examples, width). Every worker has the batch, so masks
    and labels are never sent.
    """

    kind: str  # layers of one kind cost the same
    modules: tuple[nn.Module, ...]  # all that it uses. A module that two layers list is tied
    run: Callable[..., Activations]
    block: int | None = None  # of the model's repeated blocks

    @property
    def name(self) -> str:
        return self.kind if self.block is None else f"{self.kind} {self.block}"


class Layered(NamedTuple):
    layers: list[Layer]
    signature: Hashable  # models that share it have the same cost for each kind of layer
    sample: Callable[[int], Batch]  # a micro-batch of this many examples, as large as training meets


class Form(NamedTuple):
    """An activation's shape, for a batch of any size."""

    per_token: bool
    width: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tensor.ndim == 3, tensor.shape[-1], tensor.dtype)

    def shape(self, examples: int, tokens: int) -> tuple[int, ...]:
        return (examples, tokens, self.width) if self.per_token else (examples, self.width)


def modules_of(layers: Iterable[Layer]) -> nn.Module:
    """One module around theirs, which shares their tensors."""
    return nn.ModuleList(dict.fromkeys(module for layer in layers for module in layer.modules))
