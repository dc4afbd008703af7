"""How much each axis matters for a good score, by Optuna's PED-ANOVA."""

import math
import warnings
from typing import Any

from orchestrator.core.values import canonical, is_number
from orchestrator.results.analysis import Analysis, params_of
from orchestrator.results.dimensions import distinct

FEWEST = 8  # configurations with a score. With fewer, the shares are noise
MOST = 2000  # past this an even sample gives the same shares
GOOD, FEWEST_GOOD = 0.1, 4  # the share that counts as good, and its least size


def importance(analysis: Analysis, objective: int = 0) -> dict[str, float]:
    """Shares that add up to one, largest first. Empty where the trials cannot say."""
    scored = [(params_of(group), group.mean[objective]) for group in analysis.configurations if group.mean]
    scored = scored[:: math.ceil(len(scored) / MOST) or 1]
    seen = {key: distinct([params[key] for params, _ in scored if key in params]) for key in analysis.keys}
    seen = {key: values for key, values in seen.items() if len(values) > 1}
    if len(scored) < FEWEST or len(seen) < 2 or len({loss for _, loss in scored}) < 2:
        return {}
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    kinds: dict[str, Any] = {}
    for key, values in seen.items():
        axes = analysis.axes(key)
        ranged = len(values) > FEWEST or not all(axis.listed for axis in axes)
        if ranged and all(is_number(value) and abs(value) < 1e300 for value in values):
            log = min(values) > 0 and any(axis.log for axis in axes)
            kinds[key] = optuna.distributions.FloatDistribution(min(values), max(values), log=log)
        else:
            kinds[key] = optuna.distributions.CategoricalDistribution([canonical(value) for value in values])
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for params, loss in scored:
        own = {key: kind for key, kind in kinds.items() if key in params}
        point = {key: canonical(params[key]) if hasattr(kind, "choices") else params[key] for key, kind in own.items()}
        study.add_trial(optuna.trial.create_trial(params=point, distributions=own, value=loss))
    with warnings.catch_warnings(action="ignore"):
        good = max(GOOD, FEWEST_GOOD / len(scored))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=good)
        shares = evaluator.evaluate(study, params=list(kinds))
    total = sum(shares.values())
    return {key: float(share / total) for key, share in shares.items()} if total > 0 else {}
