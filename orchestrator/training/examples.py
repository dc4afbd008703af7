"""Defines a batch of examples, and how to read one whose examples are padded or packed."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

# A batch has `input_ids` and `labels`. A padded one also has `attention_mask`. A packed one, in which examples share
# rows, instead has `slots`, which says where each example's tokens lie, and `owners`, which says to which example each
# token belongs, with -1 for padding. See `padding.Layout.arrange`. Values that the host must read during a pass are
# NumPy arrays, which stay there.
Batch = dict[str, torch.Tensor]
# A measure takes a model's outputs and their batch, and returns one row of numbers for each example.
Measure = Callable[[torch.Tensor, Batch], torch.Tensor]


class Examples(Protocol):
    """A data set from which batches can be taken by index."""

    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return these examples as one batch on the CPU."""


def by_example(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Rearrange one value for each of a batch's tokens into one row for each example.

    Only a packed batch needs that. Its rows are unpacked, and padded with zeros.
    """
    if "slots" not in batch:
        return values
    padding_value = values.new_zeros(1)  # the slots of padding point just past the end
    return torch.cat([values.flatten(), padding_value])[batch["slots"]]


def real_tokens(batch: Batch) -> int:
    """Return the number of tokens in a batch that are not padding."""
    if "owners" in batch:
        return int((batch["owners"] >= 0).sum())
    if "attention_mask" in batch:
        return int(batch["attention_mask"].sum())
    return batch["input_ids"].numel()


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Return a batch on the device. A GPU copies it from pinned memory, so that the host need not wait."""
    tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
    if device.type == "cuda":
        # Pinning keeps a tensor's strides, and one with gaps would be copied through a temporary that is not pinned.
        pinned = {name: tensor.contiguous().pin_memory() for name, tensor in tensors.items()}
        return batch | {name: tensor.to(device, non_blocking=True) for name, tensor in pinned.items()}
    return batch | {name: tensor.to(device) for name, tensor in tensors.items()}
