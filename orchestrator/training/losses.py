"""Computes cross entropy over a vocabulary, without holding all the logits in 32 bits.

torch's own holds up to 14 bytes for each 16-bit logit, which for a small model is more than all its activations.
"""

from collections.abc import Iterator

import numpy
import torch
from torch.autograd.function import FunctionCtx

from orchestrator.training.examples import Batch
from orchestrator.training.footprint import LOSS_CHUNK

IGNORED = -100  # a label that adds nothing to the loss
MAX_EXPONENT = 700  # e to this power still fits into 64 bits


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor, compiled: bool = False) -> torch.Tensor:
    """Return the loss of each row of logits, in 32 bits. A row whose label is IGNORED has a loss of 0.

    With `compiled`, a training pass computes the loss and its gradient in a function made by torch.compile.
    """
    if logits.numel() <= LOSS_CHUNK and not compiled:
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    if logits.requires_grad and torch.is_grad_enabled():
        return _ChunkedCrossEntropy.apply(logits, labels, compiled)
    return torch.cat([_losses_and_log_probabilities(*chunk)[0] for chunk in _row_chunks(logits, labels)])


def token_losses(outputs: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return a row for each example, with its summed loss and its number of labels. This is a Measure."""
    labels = batch["labels"]
    losses = cross_entropy(outputs.flatten(0, 1), labels.flatten())
    summed_losses = losses.view_as(labels).sum(1)
    label_counts = (labels != IGNORED).sum(1).float()
    return torch.stack([summed_losses, label_counts], dim=1)


def scored_positions(labels: numpy.ndarray, fixed_shapes: bool) -> numpy.ndarray:
    """Return the positions that need logits, as indices into the flattened labels.

    With `fixed_shapes` those are all positions, since a varying number of them would compile again and again.
    """
    return numpy.arange(labels.size) if fixed_shapes else numpy.flatnonzero(labels != IGNORED)


def perplexity(loss: float) -> float:
    """Return e to the power of a mean loss, capped so that it stays finite."""
    return float(torch.tensor(min(loss, MAX_EXPONENT), dtype=torch.float64).exp())


def _row_chunks(matrix: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield a matrix in chunks of rows with at most LOSS_CHUNK values, each with the same rows of the others."""
    rows = max(LOSS_CHUNK // matrix.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (matrix, *others)), strict=True)


def _losses_and_log_probabilities(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's loss, and the log probabilities that it came from."""
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    at_label = log_probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return torch.where(labels == IGNORED, 0, -at_label), log_probabilities


def _losses_filling_gradients(logits: torch.Tensor, labels: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    """Return each row's loss, and write its gradient with respect to the logits into `gradients`.

    That gradient is the probabilities, minus 1 at the label. In 16 bits a probability near 1 would leave nothing of the
    difference, so the label's entry is computed from the 32-bit loss, as exp(-loss) - 1.
    """
    losses, log_probabilities = _losses_and_log_probabilities(logits, labels)
    torch.exp(log_probabilities, out=gradients)
    at_label = (-losses).expm1()[:, None].to(gradients.dtype)
    gradients.scatter_(1, labels.clamp(min=0)[:, None], at_label)
    return losses


def _fusable_losses_and_gradients(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's loss and its gradient, in a form that a compiler fuses so as to keep nothing in 32 bits."""
    log_probabilities = logits.float().log_softmax(1)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    losses = -torch.where(is_label, log_probabilities, 0).sum(1)
    gradients = (log_probabilities.exp() - is_label.float()).to(logits.dtype)
    return losses, gradients


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass and keeps them in the logits' type, so the logits can be freed."""

    @staticmethod
    def forward(context: FunctionCtx, logits: torch.Tensor, labels: torch.Tensor, compiled: bool) -> torch.Tensor:
        if compiled:
            losses, gradients = torch.compile(_fusable_losses_and_gradients)(logits.detach(), labels)
        else:
            gradients = torch.empty_like(logits)
            losses = torch.cat([_losses_filling_gradients(*chunk) for chunk in _row_chunks(logits, labels, gradients)])
        context.save_for_backward(gradients, labels)
        return losses

    @staticmethod
    def backward(context: FunctionCtx, loss_gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradients, labels = context.saved_tensors
        result = torch.empty_like(gradients)
        row_weights = torch.where(labels == IGNORED, 0, loss_gradients)[:, None]
        for chunk_gradients, chunk_weights, chunk_result in _row_chunks(gradients, row_weights, result):
            torch.mul(chunk_gradients, chunk_weights, out=chunk_result)
        return result, None, None
