"""Holds the priors that the recipes on the shared trainer have in common."""

from collections.abc import Mapping
from typing import Any

from orchestrator.recipes.prior import Prior

RATE_REACH = 30  # the range of rates still holds the best one where the centre is wrong by this factor
RATE_STEP = 3  # the loss is nearly flat within half of this factor of the best rate
SGD_RATE_FACTOR = 100  # a rule of thumb for SGD's best rate over Adam's
ADADELTA_RATE = 1.0  # it scales its own steps, whatever the model

FINE_TUNING_PRIORS = {
    "optimizer.weight_decay": Prior.around(0.01, reach=30),
    "optimizer.warmup": Prior.among(["0%", "2%", "5%", "10%", "20%"], centre="5%"),
}


def rate_priors(adam_rate: float, values: Mapping[str, Any]) -> dict[str, Prior]:
    """Return the prior of `optimizer.lr` under a trial's optimizer, given the best rate under AdamW.

    Muon's updates are scaled to the size of AdamW's, and RMSprop's have that size too. Nothing is known of a user's own
    class, so it has no prior.
    """
    if values.get("optimizer.class"):
        return {}
    rate_by_optimizer = {"sgd": SGD_RATE_FACTOR * adam_rate, "adadelta": ADADELTA_RATE}
    centre = rate_by_optimizer.get(values["optimizer.name"], adam_rate)
    return {"optimizer.lr": Prior.around(centre, reach=RATE_REACH, step=RATE_STEP)}
