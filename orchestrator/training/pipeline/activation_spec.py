"""Describes the activations that pass between stages, so that a stage can allocate for what it will receive."""

from typing import NamedTuple

import torch


class ActivationSpec(NamedTuple):
    """An activation's shape and dtype, for a batch of any size."""

    per_token: bool  # false if it has one vector for each example
    width: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "ActivationSpec":
        """Return the spec that this activation follows."""
        return cls(per_token=tensor.ndim == 3, width=tensor.shape[-1], dtype=tensor.dtype)

    def shape(self, examples: int, tokens: int) -> tuple[int, ...]:
        """Return the activation's shape for a batch of so many examples, of so many tokens each."""
        return (examples, tokens, self.width) if self.per_token else (examples, self.width)
