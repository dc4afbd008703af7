"""Says where the best settings of `classify` are likely to lie."""

from collections.abc import Mapping
from typing import Any

from orchestrator.recipes.pretrained_size import rough_parameters
from orchestrator.recipes.prior import Prior
from orchestrator.recipes.training_priors import FINE_TUNING_PRIORS, rate_priors

BASE_PARAMETERS = 110e6
PARAMETERS_BY_WORD = {
    "tiny": 5e6,
    "mini": 11e6,
    "minilm": 25e6,
    "xsmall": 25e6,
    "small": 30e6,
    "medium": 40e6,
    "distilbert": 66e6,
    "distilroberta": 82e6,
    "large": 340e6,
    "xlarge": 900e6,
    "xxlarge": 1.5e9,
}
# This law joins the customary rates: 5e-5 for BERT-base, 2e-5 for BERT-large, and about 5e-4 for BERT-tiny.
BASE_RATE = 5e-5
SIZE_EXPONENT = -0.75


def priors(values: Mapping[str, Any]) -> dict[str, Prior]:
    """Return the priors by key, for a trial with these dotted keys."""
    parameters = rough_parameters(str(values["model.name"]), PARAMETERS_BY_WORD, otherwise=BASE_PARAMETERS)
    adam_rate = BASE_RATE * (parameters / BASE_PARAMETERS) ** SIZE_EXPONENT
    return {
        **rate_priors(adam_rate, values),
        **FINE_TUNING_PRIORS,
        "train.batch_size": Prior.among([8, 16, 32, 64, 128], centre=32),
    }
