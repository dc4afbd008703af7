"""Cross entropy over a vocabulary, without its logits in 32 bits.

torch's own holds up to 14 bytes for each 16-bit logit, which for a small model is more than all its activations.
"""

from typing import Any

import torch

from orchestrator.training.config import LOSS_CHUNK

IGNORED = -100  # a label that counts for nothing


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor, compiled: bool = False) -> torch.Tensor:
    """The loss of each row, in 32 bits."""
    if logits.numel() <= LOSS_CHUNK and not compiled:
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return torch.cat([_losses(*chunk)[0] for chunk in _chunks(logits, labels)])
    return _Chunked.apply(logits, labels, compiled)


def _chunks(*tensors: torch.Tensor) -> Any:
    rows = max(LOSS_CHUNK // tensors[0].shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _losses(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """And the log probabilities."""
    logs = logits.log_softmax(1, dtype=torch.float32)
    return torch.where(labels == IGNORED, 0, -logs.gather(1, labels.clamp(min=0)[:, None])[:, 0]), logs


def _with_slopes(logits: torch.Tensor, labels: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
    """Fills `slopes` with the probabilities, less 1 at the label. In 16 bits that difference would cancel."""
    losses, logs = _losses(logits, labels)
    torch.exp(logs, out=slopes)
    slopes.scatter_(1, labels.clamp(min=0)[:, None], (-losses).expm1()[:, None].to(slopes.dtype))
    return losses


def _fusable(logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The same as one expression, of which a compiler keeps nothing in 32 bits."""
    logs = logits.float().log_softmax(1)
    at_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    return -torch.where(at_label, logs, 0).sum(1), (logs.exp() - at_label.float()).to(logits.dtype)


class _Chunked(torch.autograd.Function):
    """Keeps the loss's slopes in the logits' type, and so lets the logits go."""

    @staticmethod
    def forward(context: Any, logits: torch.Tensor, labels: torch.Tensor, compiled: bool) -> torch.Tensor:
        if compiled:
            losses, slopes = torch.compile(_fusable)(logits.detach(), labels)
        else:
            slopes = torch.empty_like(logits)
            losses = torch.cat([_with_slopes(*chunk) for chunk in _chunks(logits, labels, slopes)])
        context.save_for_backward(slopes, labels)
        return losses

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        slopes, labels = context.saved_tensors
        gradient, weights = torch.empty_like(slopes), torch.where(labels == IGNORED, 0, weights)[:, None]
        for own_slopes, own_weights, out in _chunks(slopes, weights, gradient):
            torch.mul(own_slopes, own_weights, out=out)
        return gradient, None, None
