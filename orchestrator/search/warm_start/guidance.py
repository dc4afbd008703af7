"""Lets the sources guide a sampler that has a model of its own, such as TPE.

A "source" is an earlier sweep, or another cell of this sweep, whose results the search learns from.
"""

import random

from orchestrator.search.models import gaussian_process as gp
from orchestrator.search.samplers.interface import Sampler
from orchestrator.search.warm_start.surrogate import INITIAL_TRUST, OPENING_TRIALS, Surrogate, best_first
from orchestrator.spec.space import Point

MIN_RESULTS_FOR_MODEL = OPENING_TRIALS // 2


def guide_sampler(surrogate: Surrogate, sampler: Sampler, generator: random.Random, tries_winners: bool) -> list[Point]:
    """Return the points to try ahead of the sampler's next suggestion, best first. An empty list leaves it to choose.

    They replace the sampler's random start, and after that every other point. `tries_winners` asks for the other
    cells' winners, if there are any that this cell has not tried.
    """
    surrogate.refresh()
    trial_count = len(sampler.points)
    losses = {name: outcome[0] for name, outcome in sampler.outcomes.items() if outcome and name in sampler.points}
    if len(losses) < MIN_RESULTS_FOR_MODEL or not surrogate.sources:
        return surrogate.opening_points(sampler.cell, trial_count) if trial_count < OPENING_TRIALS else []
    if not tries_winners and _is_samplers_turn(sampler):
        return []
    return _points_from_model(surrogate, sampler, losses, generator, tries_winners)


def _is_samplers_turn(sampler: Sampler) -> bool:
    """Tell whether the sampler chooses the next point: every other one after its start, or all of a Pareto search."""
    kind = sampler.search.kind
    trial_count = len(sampler.points)
    if kind is None or trial_count < max(kind.startup, OPENING_TRIALS):
        return False
    return trial_count % 2 == 1 or len(sampler.objectives) > 1


def _points_from_model(
    surrogate: Surrogate, sampler: Sampler, losses: dict[str, float], generator: random.Random, tries_winners: bool
) -> list[Point]:
    """Fit a model to the losses of the sampler's points, and return new points by their expected improvement.

    Nothing is returned once every source has lost half of the weight that it started with.
    """
    cell = sampler.cell
    names = sorted(sampler.points, key=lambda name: (name not in losses, losses.get(name, 0)))  # best first
    tried = surrogate.encode(cell, [sampler.points[name] for name in names])
    running = [encoded for name, encoded in zip(names, tried, strict=True) if name not in sampler.outcomes]
    scores = gp.normal_scores([losses[name] for name in names[: len(losses)]])
    kept = gp.subsample(scores)
    data = surrogate.inputs([tried[index] for index in kept])
    prior = surrogate.prior

    with gp.one_thread():
        hyperparameters = gp.fit_hyperparameters(data, scores[kept], prior)
        model = gp.GaussianProcess(data, scores[kept], hyperparameters, prior)
        winners = surrogate.untried_winners(cell, model, tried) if tries_winners else []
        if winners:
            return winners
        # The model's first weight is the intercept's, and each further one is a source's.
        initial_weight = INITIAL_TRUST / len(surrogate.sources)
        if max(model.weights[1:]) < initial_weight / 2:
            return []
        untried = surrogate.untried_points(cell, model, tried, generator)
        if not untried:
            return []
        model.add_pending(surrogate.inputs(running[-gp.MAX_MODELLED_TRIALS :]))
        return best_first(untried, model.expected_improvement(surrogate.inputs(untried)))
