"""How much of a good score each axis decides."""

import math
import statistics
import warnings
from typing import Any

from orchestrator.analysis.sweep_analysis import Analysis, params_of
from orchestrator.core.values import exact_json, is_number
from orchestrator.outcomes.stored_axes import distinct

FEWEST = 8  # configurations with a score. With fewer, the shares are noise
MOST = 2000  # past this an even sample gives the same shares
GOOD, FEWEST_GOOD = 0.1, 4  # the share that counts as good, and its least size
Scored = list[tuple[dict[str, Any], float]]  # params and a loss, best first


def importance(analysis: Analysis, objective: int = 0) -> dict[str, float]:
    """Shares that add up to one, largest first. Empty where the trials cannot say.

    A grid axis weighs what its other values lose, each at its own best settings, which is the lead that the verdict
    gives. The searched axes together weigh what a trial loses against the best of its cell. Both are medians.
    """
    losses = [(group, loss) for group, loss in analysis.final_losses(objective) if not group.members[0].was_mutated]
    scored = [(params_of(group), loss) for group, loss in losses]
    keys = [key for key in analysis.keys if len(_bests(scored, key)) > 1]
    if len(scored) < FEWEST or len(keys) < 2:
        return {}
    searched = [key for key in keys if not all(axis.compared for axis in analysis.axes(key))]
    costs = {key: _typical_gap(_bests(scored, key)) for key in keys if key not in searched}
    if searched:
        cell_of = {id(group): id(cell) for cell in analysis.cells for group in cell.configurations}
        bests = {cell_of[id(group)]: loss for group, loss in reversed(losses)}
        gaps = sorted(((params_of(x), loss - bests[cell_of[id(x)]]) for x, loss in losses), key=lambda item: item[1])
        untuned = statistics.median([gap for _, gap in gaps if gap > 0] or [0])
        shares = _ped_anova(analysis, gaps, searched) if searched[1:] and untuned else dict.fromkeys(searched, 1.0)
        costs |= {key: untuned * share for key, share in shares.items()}
    total = sum(costs.values())
    return {key: costs[key] / total for key in sorted(costs, key=lambda key: -costs[key])} if total > 0 else {}


def _bests(scored: Scored, key: str) -> list[float]:
    """The best loss with each of its values."""
    return sorted({exact_json(params[key]): loss for params, loss in reversed(scored) if key in params}.values())


def _typical_gap(losses: list[float]) -> float:
    return statistics.median([loss - losses[0] for loss in losses if loss > losses[0]] or [0])


def _ped_anova(analysis: Analysis, scored: Scored, keys: list[str]) -> dict[str, float]:
    scored = scored[:: math.ceil(len(scored) / MOST)]
    seen = {key: distinct([params[key] for params, _ in scored if key in params]) for key in keys}
    seen = {key: values for key, values in seen.items() if len(values) > 1}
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
            kinds[key] = optuna.distributions.CategoricalDistribution([exact_json(value) for value in values])
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for params, loss in scored:
        own = {key: kind for key, kind in kinds.items() if key in params}
        point = {key: exact_json(params[key]) if hasattr(kind, "choices") else params[key] for key, kind in own.items()}
        study.add_trial(optuna.trial.create_trial(params=point, distributions=own, value=loss))
    with warnings.catch_warnings(action="ignore"):
        good = max(GOOD, FEWEST_GOOD / len(scored))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=good)
        shares = evaluator.evaluate(study, params=list(kinds))
    total = sum(shares.values())
    return {key: float(share / total) for key, share in shares.items()} if total > 0 else {}
