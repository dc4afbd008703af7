"""Says where the best settings of `gpt` are likely to lie."""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.recipes.prior import Prior
from orchestrator.recipes.training_priors import rate_priors
from orchestrator.training import durations

# The best rate in the standard form was this over the width, at each width from 32 to 256 (`benchmarks/mup.py`).
RATE_TIMES_WIDTH = 1.0
# The deviation of the initial weights is this over the root of the width, which gives GPT-2's 0.02 at 768.
INIT_STD_TIMES_ROOT_WIDTH = 0.55
# Step Law (arXiv 2503.04715) gives the best tokens in a batch as this factor times a power of the run's tokens.
BATCH_TOKENS_FACTOR = 0.58
BATCH_TOKENS_EXPONENT = 0.571


def priors(values: Mapping[str, Any]) -> dict[str, Prior]:
    """Return the priors by key, for a trial with these dotted keys."""
    is_mup = values["model.parametrization"] == "mup"
    width = float(values["model.base_width" if is_mup else "model.width"])  # muP keeps the base width's best settings
    return {
        **rate_priors(RATE_TIMES_WIDTH / width, values),
        "optimizer.weight_decay": Prior.around(0.1, reach=10),
        "optimizer.warmup": Prior.among(["1%", "2%", "5%", "10%", "15%", "30%"], centre="10%"),
        **_batch_size_priors(values),
        "model.init_std": Prior.around(INIT_STD_TIMES_ROOT_WIDTH / math.sqrt(width), reach=10),
        "model.input_multiplier": Prior.around(1, reach=10),
        "model.output_multiplier": Prior.around(2, reach=10),
    }


def _batch_size_priors(values: Mapping[str, Any]) -> dict[str, Prior]:
    """Return the prior of the batch size where the run's length is given in tokens.

    Where it is given in steps a larger batch is simply more training, and in epochs the tokens are not known yet.
    """
    duration = str(values["train.duration"])
    if "token" not in duration.lower():
        return {}
    tokens = float(durations.parse(duration).amount)
    sequence_length = float(values["data.sequence_length"] or values["model.context"])
    best_size = BATCH_TOKENS_FACTOR * tokens**BATCH_TOKENS_EXPONENT / sequence_length
    power = round(math.log2(max(best_size, 1)))
    options = [2**exponent for exponent in range(max(power - 3, 0), power + 4)]
    return {"train.batch_size": Prior.among(options, centre=2**power)}
