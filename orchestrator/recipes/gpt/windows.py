"""Cuts flat arrays of tokens into examples of one length."""

from collections.abc import Sequence

import numpy
import torch

from orchestrator.training.examples import Batch


class TokenWindows:
    """Stretches of tokens as examples of one length. No example spans two stretches.

    Within a stretch, each example's last label is the next one's first input.
    """

    def __init__(self, stretches: Sequence[numpy.ndarray], length: int) -> None:
        self.stretches = stretches
        self.length = length
        counts = [max(len(tokens) - 1, 0) // length for tokens in stretches]
        self._first_examples = numpy.cumsum([0, *counts])  # of each stretch, and then the number of examples

    def __len__(self) -> int:
        return int(self._first_examples[-1])

    @property
    def token_count(self) -> int:
        """The number of tokens in all stretches."""
        return sum(map(len, self.stretches))

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return these examples as a batch, in which each token's label is the token after it."""
        stretch_numbers = self._first_examples.searchsorted(indices, "right") - 1
        starts = (numpy.asarray(indices) - self._first_examples[stretch_numbers]) * self.length
        rows = [
            self.stretches[number][start : start + self.length + 1]
            for number, start in zip(stretch_numbers.tolist(), starts.tolist(), strict=True)
        ]
        windows = torch.from_numpy(numpy.stack(rows).astype(numpy.int64))
        return {"input_ids": windows[:, :-1], "labels": windows[:, 1:]}
