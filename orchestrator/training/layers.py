"""Describes a model as an ordered list of layers, which is all that the `pipeline` strategy knows of it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from orchestrator.training.examples import Batch

Activations = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Layer:
    """The smallest part of a model that a pipeline can give to a stage.

    Attributes:
        kind: A name such as `attention`. All layers of one kind cost the same.
        modules: All modules that the layer uses. A module that two layers list is tied.
        run: `run(batch, *activations)` returns the next layer's activations, or in the last layer the logits. Each
            activation has the shape (examples, tokens, width) or (examples, width). Every worker has the batch, so
            masks and labels are never sent.
        block: The index of the repeated block that the layer is part of, or None before and after the blocks.
    """

    kind: str
    modules: tuple[nn.Module, ...]
    run: Callable[..., Activations]
    block: int | None = None

    @property
    def name(self) -> str:
        """A name that no other layer of the model has, such as `attention 3`."""
        return self.kind if self.block is None else f"{self.kind} {self.block}"


class Layered(NamedTuple):
    """A model as a list of layers, with what is needed to time them."""

    layers: list[Layer]
    signature: Hashable  # models that share it have the same cost for each kind of layer
    sample: Callable[[int], Batch]  # returns a micro-batch of so many examples, as large as any in training


def modules_of(layers: Iterable[Layer]) -> nn.Module:
    """Return one module that contains each of the layers' modules once, and shares their tensors."""
    return nn.ModuleList(dict.fromkeys(module for layer in layers for module in layer.modules))
