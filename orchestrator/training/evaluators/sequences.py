"""Scores the last tokens of token sequences with a language model, which is what both kinds of evaluator do."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from orchestrator.training import devices, padding
from orchestrator.training.examples import Batch
from orchestrator.training.losses import IGNORED, scored_positions
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.task import LanguageTask


class SequenceLoss(NamedTuple):
    """The loss of one sequence, summed over its scored tokens."""

    total: float
    tokens: float


class _Sequence(NamedTuple):
    tokens: list[int]
    scored: int  # how many of the last tokens count in the loss


class ScoredSequences:
    """Examples that are token sequences, of each of which only the last so many tokens are scored."""

    def __init__(self, task: LanguageTask) -> None:
        self._task = task
        self._context = task.context
        self._sequences: list[_Sequence] = []
        self._widths: tuple[int, ...] = ()

    def add(self, tokens: list[int], scored: int) -> None:
        """Add a sequence whose last `scored` tokens count. If it exceeds the context, its first tokens are cut.

        The tokens with which the model expects a text to start are put in front.
        """
        start = self._task.start_of_text
        room = self._context + 1 - len(start)  # the last token is only a label, and never an input
        tokens = [*start, *tokens[-room:]]
        self._sequences.append(_Sequence(tokens=tokens, scored=min(scored, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self._sequences)

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return these sequences as a batch. It is padded on the right, which no earlier token can see."""
        sequences = [self._sequences[index] for index in indices]
        longest_input = max(len(sequence.tokens) for sequence in sequences) - 1
        inputs = torch.zeros(len(sequences), padding.width_for(longest_input, self._widths), dtype=torch.int64)
        mask = torch.zeros_like(inputs)
        labels = torch.full_like(inputs, IGNORED)
        for row, (tokens, count) in enumerate(sequences):
            length = len(tokens) - 1
            inputs[row, :length] = torch.tensor(tokens[:-1])
            mask[row, :length] = 1
            labels[row, length - count : length] = torch.tensor(tokens[len(tokens) - count :], dtype=torch.int64)
        scored = scored_positions(labels.numpy(), fixed_shapes=bool(self._widths))
        return {"input_ids": inputs, "attention_mask": mask, "labels": labels, "scored": torch.from_numpy(scored)}

    def losses(self, trainer: EvaluationContext) -> list[SequenceLoss]:
        """Run the model, and return each sequence's loss in the order in which they were added."""
        if not self._sequences:
            return []
        if devices.of(trainer.trial.device).fixed_shapes:
            self._widths = padding.fixed_widths(self._context)
        by_length = sorted(range(len(self)), key=lambda index: len(self._sequences[index].tokens))
        rows = trainer.predict(self, self._task.example_losses, by_length).tolist()
        return [SequenceLoss(total=total, tokens=tokens) for total, tokens in rows]
