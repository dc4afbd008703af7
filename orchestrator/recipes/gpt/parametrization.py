"""Says how the model's scales and learning rates depend on its shape: in GPT-2's standard form, or under muP.

The rules over width are muTransfer's (arXiv 2203.03466), and those over depth CompleteP's (arXiv 2505.01618).
All multipliers are computed from the configuration and a parameter's name. They are not kept as attributes of the
parameters, which would survive neither sharding nor saving.
"""

import math

import torch

from orchestrator.recipes.gpt.config import Model
from orchestrator.training.optimizers import Multipliers

# muP multiplies attention scores by this over the head size. At GPT-2's head size of 64 that is the standard scale.
MUP_ATTENTION_NUMERATOR = 8


class Parametrization:
    """The multipliers of one model. In the standard form all of them are 1.

    Attributes:
        width_ratio: The model's width over muP's base width.
        depth_ratio: The model's depth over muP's base depth.
        embedding_multiplier: The multiplier on the sum of the embeddings.
        logit_multiplier: The multiplier on the logits.
        residual_multiplier: The multiplier on what attention and the MLP add to the residual stream.
        attention_scale: The multiplier on attention scores. None is torch's own, one over the root of the head size.
        query_multiplier: The multiplier on queries that has the effect of `attention_scale` under torch's own scale.
    """

    def __init__(self, shape: Model) -> None:
        self.shape = shape
        is_mup = shape.parametrization == "mup"
        head_size = shape.width // shape.heads
        self.scales_with_depth = is_mup and bool(shape.base_depth)
        self.width_ratio = shape.width / shape.base_width if is_mup and shape.base_width else 1.0
        self.depth_ratio = shape.depth / shape.base_depth if is_mup and shape.base_depth else 1.0
        self.embedding_multiplier = shape.input_multiplier if is_mup else 1.0
        self.logit_multiplier = shape.output_multiplier / self.width_ratio if is_mup else 1.0
        self.residual_multiplier = 1 / self.depth_ratio
        self.attention_scale = MUP_ATTENTION_NUMERATOR / head_size if is_mup else None
        self.query_multiplier = MUP_ATTENTION_NUMERATOR / math.sqrt(head_size) if is_mup else 1.0

    def init_std(self, name: str) -> float:
        """Return the standard deviation of the initial values of the matrix with this name."""
        if not name.startswith("blocks."):
            return self.shape.init_std
        variance_divisor = self.width_ratio
        adds_to_stream = name.endswith("_out.weight")
        if adds_to_stream and not self.scales_with_depth:  # GPT-2's rule, for the two additions in each block
            variance_divisor *= 2 * self.shape.depth
        return self.shape.init_std / math.sqrt(variance_divisor)

    def optimizer_multipliers(self, name: str, algorithm: str) -> Multipliers:
        """Return the multipliers on the optimizer's settings for the parameter with this name."""
        if not name.startswith("blocks."):
            return Multipliers()
        # The effect of an update to a matrix goes by the update's largest singular value. Under Adam, that value grows
        # with the width. Under Muon, whose updates are orthogonal with entries of a fixed size, it grows with the root.
        is_matrix = name.endswith(".weight") and "norm" not in name
        if not is_matrix:
            growth = 1.0
        elif algorithm == "muon":
            growth = math.sqrt(self.width_ratio)
        else:
            growth = self.width_ratio
        return Multipliers(lr=1 / growth, weight_decay=growth, eps=1 / (self.width_ratio * self.depth_ratio))

    def to_standard_form(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the weights with which a model in the standard form gives the same logits as this one."""
        return self._fold_multipliers(weights, exponent=1)

    def from_standard_form(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the weights with which this model gives the same logits as one in the standard form."""
        return self._fold_multipliers(weights, exponent=-1)

    def _fold_multipliers(self, weights: dict[str, torch.Tensor], exponent: int) -> dict[str, torch.Tensor]:
        """Return the weights with each module's output multiplier moved into its tensors.

        An `exponent` of 1 multiplies by the multipliers, and -1 undoes that.
        """
        # The logits' multiplier goes into the final norm. A tied head is scaled along with the token embeddings, so
        # the final norm also divides that out again.
        head_multiplier = self.embedding_multiplier if self.shape.tie_embeddings else 1
        multipliers_by_module = {
            "tokens": self.embedding_multiplier,
            "positions": self.embedding_multiplier,
            "attention_out": self.residual_multiplier,
            "mlp_out": self.residual_multiplier,
            "norm": self.logit_multiplier / head_multiplier,
        }
        folded: dict[str, torch.Tensor] = {}
        for name, tensor in weights.items():
            module_name = name.split(".")[-2]
            if module_name == "qkv" and self.query_multiplier != 1:
                queries = tensor[: self.shape.width]
                keys_and_values = tensor[self.shape.width :]
                folded[name] = torch.cat([queries * self.query_multiplier**exponent, keys_and_values])
            else:
                folded[name] = scaled(tensor, multipliers_by_module.get(module_name, 1.0) ** exponent)
        return folded


def scaled(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """Return a tensor times a factor, without any work if that is 1."""
    return tensor if factor == 1 else tensor * factor
