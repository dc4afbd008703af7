"""Estimates how many tokens' activations fit on a device beside the model. Only larger passes recompute them."""

from collections.abc import Sequence

from torch import nn

ACTIVATION_SHARE = 0.7  # of the memory that the model leaves free. The rest is for the loss, and for fragments
# A block keeps about so many values for each input and output of its linear layers. A test holds models to this.
KEPT_PER_FEATURE = 2.0
FP32_BYTES = 4


def bytes_per_token(blocks: Sequence[nn.Module], value_bytes: int) -> float:
    """Return about how many bytes the blocks keep of each token for the backward pass."""
    features = sum(_inputs_and_outputs(layer) for block in blocks for layer in _base_layers(block))
    return KEPT_PER_FEATURE * features * value_bytes


def _base_layers(block: nn.Module) -> list[nn.Module]:
    """Return a block's innermost modules, without those of adapters."""
    return [layer for name, layer in block.named_modules() if "lora_" not in name and not any(layer.children())]


def _inputs_and_outputs(layer: nn.Module) -> int:
    """Return the features of a linear layer, which may be quantized or transposed, and 0 for any other."""
    if isinstance(layer, nn.Linear):
        return int(layer.in_features + layer.out_features)
    return sum(sum(weight.shape[-2:]) for weight in layer.parameters() if weight.ndim > 1)


def model_bytes(model: nn.Module, optimizer_moments: float) -> float:
    """Return the size of a whole model with its gradients and its optimizer's state."""
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    weights = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    return float(weights + trained * FP32_BYTES * (1 + optimizer_moments))


def tokens_that_fit(free_bytes: float, token_bytes: float) -> int:
    """Return the most tokens that a pass may have if it keeps all its activations."""
    return max(int(ACTIVATION_SHARE * free_bytes / max(token_bytes, 1)), 0)
