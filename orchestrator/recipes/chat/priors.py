"""Says where the best settings of `chat` are likely to lie."""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.recipes.pretrained_size import rough_parameters
from orchestrator.recipes.prior import Prior
from orchestrator.recipes.training_priors import FINE_TUNING_PRIORS, rate_priors

USUAL_PARAMETERS = 1e9

# LoRA's best rate at a reference size, rank and alpha, and how it goes with each. The rate and the first two exponents
# are fitted to the LoRA runs in Thinking Machines Lab's tinker-cookbook. `python -m benchmarks.prior` prints the fit.
REFERENCE_PARAMETERS = 8e9
REFERENCE_RANK = 16
REFERENCE_ALPHA = 32
REFERENCE_RATE = 3.5e-4
SIZE_EXPONENT = -0.06
RANK_EXPONENT = 0.18
ALPHA_EXPONENT = -0.5  # alpha scales the product of two matrices, and Adam moves each in proportion to the rate
FULL_RATE_FACTOR = 0.1  # a rule of thumb for the best rate of full fine-tuning over LoRA's at the reference


def priors(values: Mapping[str, Any]) -> dict[str, Prior]:
    """Return the priors by key, for a trial with these dotted keys."""
    return {
        **rate_priors(_adam_rate(values), values),
        **FINE_TUNING_PRIORS,
        "train.batch_size": Prior.among([2, 4, 8, 16, 32], centre=8),
        "lora.r": Prior.among([2, 4, 8, 16, 32, 64, 128], centre=REFERENCE_RANK),
        "lora.alpha": Prior.among([4, 8, 16, 32, 64, 128, 256], centre=REFERENCE_ALPHA),
        "lora.dropout": Prior.among([0.0, 0.05, 0.1, 0.2], centre=0.05),
    }


def _adam_rate(values: Mapping[str, Any]) -> float:
    """Return the likeliest best rate under AdamW."""
    model = values.get("model.base") or values.get("model.name")
    parameters = rough_parameters(str(model), by_word={}, otherwise=USUAL_PARAMETERS)
    rate = REFERENCE_RATE * math.pow(parameters / REFERENCE_PARAMETERS, SIZE_EXPONENT)
    if not values["lora.enabled"]:
        return FULL_RATE_FACTOR * rate
    rank = float(values["lora.r"])
    alpha = float(values["lora.alpha"])
    if values["lora.rslora"]:  # it divides by the root of the rank, and not by the rank
        alpha *= math.sqrt(rank)
    return rate * math.pow(rank / REFERENCE_RANK, RANK_EXPONENT) * math.pow(alpha / REFERENCE_ALPHA, ALPHA_EXPONENT)
