from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from orchestrator.training.task import IGNORED, Batch, token_losses

if TYPE_CHECKING:
    from orchestrator.training.trainer import Trainer


class Sequences:
    """Token sequences of which the ends are scored. They are padded on the right, which no earlier token sees."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.items: list[tuple[list[int], int]] = []

    def add(self, tokens: list[int], scored: int) -> None:
        tokens = tokens[-self.context - 1 :]
        self.items.append((tokens, min(scored, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self.items)

    def batch(self, indices: Sequence[int]) -> Batch:
        chosen = [self.items[index] for index in indices]
        inputs = torch.zeros(len(chosen), max(len(tokens) for tokens, _ in chosen) - 1, dtype=torch.int64)
        labels, mask = torch.full_like(inputs, IGNORED), torch.zeros_like(inputs)
        for row, (tokens, scored) in enumerate(chosen):
            end = len(tokens) - 1
            inputs[row, :end], mask[row, :end] = torch.tensor(tokens[:-1]), 1
            labels[row, end - scored : end] = torch.tensor(tokens[len(tokens) - scored :], dtype=torch.int64)
        return {"input_ids": inputs, "attention_mask": mask, "labels": labels}

    def losses(self, trainer: "Trainer") -> list[list[float]]:
        """Each one's summed loss and its number of scored tokens."""
        order = sorted(range(len(self)), key=lambda index: len(self.items[index][0]))
        return list(trainer.predict(self, token_losses, order).tolist()) if self.items else []
