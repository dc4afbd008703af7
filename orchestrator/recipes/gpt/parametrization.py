"""How the model's scales and rates depend on its shape: GPT-2's standard form, or muP.

The rules over width are muTransfer's (arXiv 2203.03466), and those over depth CompleteP's (arXiv 2505.01618).
All follow from the configuration, since an attribute on a parameter survives neither sharding nor saving.
"""

import math

import torch

from orchestrator.recipes.gpt.config import Model
from orchestrator.training.optimizers import Factors

ATTENTION = 8  # over the head size. At GPT-2's head size of 64, the two forms then agree


class Parametrization:
    def __init__(self, shape: Model) -> None:
        mup, head = shape.parametrization == "mup", shape.width // shape.heads
        self.shape, self.over_depth = shape, bool(mup and shape.base_depth)
        self.wider = shape.width / shape.base_width if mup and shape.base_width else 1.0
        self.deeper = shape.depth / shape.base_depth if mup and shape.base_depth else 1.0
        self.embeddings = shape.input_multiplier if mup else 1.0
        self.logits = shape.output_multiplier / self.wider if mup else 1.0
        self.attention = ATTENTION / head if mup else None  # None is torch's own, one over the root of the head size
        self.queries = ATTENTION / math.sqrt(head) if mup else 1.0  # what stands for it under torch's own
        self.branch = 1 / self.deeper

    def deviation(self, name: str) -> float:
        """Of a matrix's initial values."""
        if not name.startswith("blocks."):
            return self.shape.init_std
        adds_to_stream = name.endswith("_out.weight") and not self.over_depth
        return self.shape.init_std / math.sqrt(self.wider * (2 * self.shape.depth if adds_to_stream else 1))

    def factors(self, name: str, algorithm: str) -> Factors:
        if not name.startswith("blocks."):
            return Factors()
        # An update's effect goes by its largest singular value. That grows with the width under Adam,
        # and with its root under Muon, whose updates are orthogonal with entries of a fixed size.
        growth = math.sqrt(self.wider) if algorithm == "muon" else self.wider
        growth = growth if name.endswith(".weight") and "norm" not in name else 1.0
        return Factors(lr=1 / growth, weight_decay=growth, eps=1 / (self.wider * self.deeper))

    def folded(self, weights: dict[str, torch.Tensor], power: int = 1) -> dict[str, torch.Tensor]:
        """The weights with which the standard form gives the same logits. A `power` of -1 undoes it."""
        last_norm = self.logits / (self.embeddings if self.shape.tie_embeddings else 1)
        whole = {"tokens": self.embeddings, "positions": self.embeddings, "norm": last_norm}
        whole |= {"attention_out": self.branch, "mlp_out": self.branch}
        folded = {}
        for name, tensor in weights.items():
            if (part := name.split(".")[-2]) == "qkv" and self.queries != 1:
                tensor = torch.cat([tensor[: self.shape.width] * self.queries**power, tensor[self.shape.width :]])
            folded[name] = scaled(tensor, whole.get(part, 1.0) ** power)
        return folded


def scaled(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    return tensor if factor == 1 else tensor * factor
