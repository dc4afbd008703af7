"""Computes a language model's loss from its last hidden states, without ever holding all the logits."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.autograd.function import FunctionCtx

from orchestrator.training.footprint import LOSS_CHUNK
from orchestrator.training.losses import cross_entropy

Head = Callable[[torch.Tensor], torch.Tensor]  # turns rows of hidden states into rows of logits


def token_losses(head: Head, vocabulary: int, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the loss of each row of hidden states. This is for evaluations, which need no gradient."""
    return torch.cat([cross_entropy(head(hidden[rows]), labels[rows]) for rows in _chunks(len(labels), vocabulary)])


def weighted_loss(
    head: Head,
    vocabulary: int,
    trained: Sequence[torch.Tensor],
    hidden: torch.Tensor,
    labels: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """Return the weighted sum of the rows' losses. `trained` are the parameters of the head that need gradients."""

    def loss_of(rows: slice, hidden_rows: torch.Tensor) -> torch.Tensor:
        return (cross_entropy(head(hidden_rows), labels[rows]) * weights[rows]).sum()

    return _SumOverChunks.apply(loss_of, list(_chunks(len(labels), vocabulary)), hidden, *trained)


def _chunks(rows: int, vocabulary: int) -> Iterator[slice]:
    """Yield ranges of rows that have at most LOSS_CHUNK logits. There is one even for no rows."""
    size = max(LOSS_CHUNK // vocabulary, 1)
    for start in range(0, max(rows, 1), size):
        yield slice(start, start + size)


class _SumOverChunks(torch.autograd.Function):
    """Takes each chunk's gradients as soon as it has the chunk's loss, so that the logits can be freed."""

    @staticmethod
    def forward(
        context: FunctionCtx,
        loss_of: Callable[[slice, torch.Tensor], torch.Tensor],
        chunks: list[slice],
        hidden: torch.Tensor,
        *trained: torch.Tensor,
    ) -> torch.Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        trained_gradients = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in trained]
        for rows in chunks:
            hidden_rows = hidden[rows].detach().requires_grad_()
            with torch.enable_grad():
                loss = loss_of(rows, hidden_rows)
            rows_gradient, *gradients = torch.autograd.grad(loss, [hidden_rows, *trained])
            total += loss.detach()
            hidden_gradient[rows] = rows_gradient
            for summed, gradient in zip(trained_gradients, gradients, strict=True):
                summed.add_(gradient)
        context.save_for_backward(hidden_gradient, *trained_gradients)
        return total

    @staticmethod
    def backward(context: FunctionCtx, total_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(gradient * total_gradient for gradient in context.saved_tensors)
