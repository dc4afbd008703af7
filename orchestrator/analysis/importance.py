"""Estimates how much a good score depends on each axis.

A cell is one combination of the values of the grid axes, and the other axes are searched within each cell. A whole run
is a configuration that did not stop early. One that did is compared with a whole run, its reference, to estimate the
loss that it would have ended with.
"""

import math
import statistics
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.analysis.sweep_analysis import Analysis, Cell, best_member, has_final_score, params_of
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.stored_axes import Dimension, distinct, fit_on_a_scale
from orchestrator.core.values import exact_json

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

MIN_CONFIGURATIONS = 8  # with fewer scores than this, the importances are noise
MAX_CONFIGURATIONS = 2000  # beyond this, an even sample gives the same importances
MAX_CATEGORIES = 8  # more listed numbers than this are treated as a range
MAX_REFERENCE_CELLS = 100  # a cell without a whole run takes its reference from one of this many best cells
TOP_QUANTILE = 0.1  # the fraction of the configurations that PED-ANOVA counts as good
MIN_TOP_COUNT = 4  # it counts at least this many as good


class Observation(NamedTuple):
    """One configuration's values, and the loss that it had or would have had at the end of a whole run."""

    params: dict[str, Any]
    loss: float
    cell_index: int


def importance(analysis: Analysis, objective_index: int = 0) -> dict[str, float]:
    """Return each axis's fraction of the total importance, the largest first, or {} if the trials cannot tell.

    Each axis gets a weight in units of loss, and the weights are then scaled to add up to one. For a grid axis, each
    value counts with the best loss that it reached, and the weight is the median gap to the best value. The searched
    axes together get the median gap between a configuration and the best of its cell, which PED-ANOVA divides among
    them.
    """
    observations = _final_losses(analysis, objective_index)
    best_losses = {key: _best_loss_of_each_value(observations, key) for key in analysis.varied_keys}
    keys = [key for key, losses in best_losses.items() if len(losses) > 1]
    if len(observations) < MIN_CONFIGURATIONS or len(keys) < 2:
        return {}

    weights: dict[str, float] = {}
    searched_keys = []
    for key in keys:
        if all(axis.makes_cells for axis in analysis.axes(key)):
            least_loss = min(best_losses[key])
            weights[key] = _median_gap(loss - least_loss for loss in best_losses[key])
        else:
            searched_keys.append(key)
    if searched_keys:
        weights |= _weights_of_searched_axes(analysis, observations, searched_keys)

    total = sum(weights.values())
    if total > 0:
        return {key: weights[key] / total for key in sorted(weights, key=lambda key: -weights[key])}
    return {}


def _final_losses(analysis: Analysis, objective_index: int) -> list[Observation]:
    """Return an observation for each configuration whose final loss is known or can be estimated, the best first.

    Those whose values PBT changed are left out, since their params did not give their score.
    """
    observations = []
    references = _reference_runs(analysis.cells)
    for cell_index, cell in enumerate(analysis.cells):
        for configuration in cell.configurations:
            if best_member(configuration).was_mutated:
                continue
            loss = _final_loss(analysis, configuration, references[cell_index], objective_index)
            if loss is not None:
                observations.append(Observation(params=params_of(configuration), loss=loss, cell_index=cell_index))
    return sorted(observations, key=lambda observation: observation.loss)


def _reference_runs(cells: list[Cell]) -> list[ScoredConfiguration | None]:
    """Return the reference of each cell, which is its best configuration that did not stop early.

    A cell without one takes the reference of the cell that has the most grid values in common with it. If no cell has
    one, all entries are None.
    """
    own_runs = [next(filter(has_final_score, cell.configurations), None) for cell in cells]
    indices_with_run = [index for index, run in enumerate(own_runs) if run][:MAX_REFERENCE_CELLS]
    references = []
    for cell, own_run in zip(cells, own_runs, strict=True):
        if own_run or not indices_with_run:
            references.append(own_run)
            continue
        similarities = [_count_shared_values(cell, cells[index]) for index in indices_with_run]
        most_similar = indices_with_run[similarities.index(max(similarities))]
        references.append(own_runs[most_similar])
    return references


def _count_shared_values(cell: Cell, other: Cell) -> int:
    return sum(other.fixed.get(key) == value for key, value in cell.fixed.items())


def _final_loss(
    analysis: Analysis, configuration: ScoredConfiguration, reference: ScoredConfiguration | None, objective_index: int
) -> float | None:
    """Return a configuration's loss at the end of a whole run, or None if that cannot be estimated.

    A configuration that stopped early gets the final loss of `reference`, plus the gap between the two at the point
    where it stopped. It is never put ahead of the reference.
    """
    mean = configuration.mean
    if not mean:
        return None
    if has_final_score(configuration):
        return mean[objective_index]
    if not reference or not reference.mean:
        return None
    progress = best_member(configuration).trial.progress
    reference_loss_then = analysis.loss_at(best_member(reference).trial, progress, objective_index)
    if reference_loss_then is None:
        return None
    gap = mean[objective_index] - reference_loss_then
    return reference.mean[objective_index] + max(gap, 0)


def _best_loss_of_each_value(observations: list[Observation], key: str) -> list[float]:
    """Return the least loss that each value of one axis has had. The observations must be ordered best first."""
    loss_by_value: dict[str, float] = {}
    for observation in observations:
        if key in observation.params:
            loss_by_value.setdefault(exact_json(observation.params[key]), observation.loss)
    return list(loss_by_value.values())


def _median_gap(gaps: Iterable[float]) -> float:
    """Return the median of the gaps above zero, or zero if there is none."""
    positive_gaps = [gap for gap in gaps if gap > 0]
    return statistics.median(positive_gaps) if positive_gaps else 0


def _weights_of_searched_axes(analysis: Analysis, observations: list[Observation], keys: list[str]) -> dict[str, float]:
    """Divide the median gap between a configuration and the best of its cell among the searched axes.

    The observations must be ordered best first, so that the first one of each cell is that cell's best. PED-ANOVA is
    given the gaps in place of the losses, which takes out the differences between cells.
    """
    best_loss_by_cell: dict[int, float] = {}
    relative_observations = []
    for observation in observations:
        cell_best = best_loss_by_cell.setdefault(observation.cell_index, observation.loss)
        relative_observations.append(observation._replace(loss=observation.loss - cell_best))
    relative_observations.sort(key=lambda gap: gap.loss)
    median_gap = _median_gap(gap.loss for gap in relative_observations)
    if len(keys) == 1 or not median_gap:
        return dict.fromkeys(keys, median_gap)
    return {key: median_gap * share for key, share in _ped_anova(analysis, relative_observations, keys).items()}


def _ped_anova(analysis: Analysis, observations: list[Observation], keys: list[str]) -> dict[str, float]:
    """Return each axis's share of the importance by Optuna's PED-ANOVA. The observations are ordered best first."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    stride = math.ceil(len(observations) / MAX_CONFIGURATIONS)
    sample = observations[::stride]
    distributions: dict[str, BaseDistribution] = {}
    for key in keys:
        values = distinct(observation.params[key] for observation in sample if key in observation.params)
        if len(values) > 1:
            distributions[key] = _distribution(analysis.axes(key), values)

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    for observation in sample:
        active = {key: distribution for key, distribution in distributions.items() if key in observation.params}
        point = {}
        for key, distribution in active.items():
            value = observation.params[key]
            is_categorical = isinstance(distribution, optuna.distributions.CategoricalDistribution)
            point[key] = exact_json(value) if is_categorical else value
        study.add_trial(optuna.trial.create_trial(params=point, distributions=active, value=observation.loss))

    with warnings.catch_warnings(action="ignore"):
        quantile = max(TOP_QUANTILE, MIN_TOP_COUNT / len(sample))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=quantile)
        importances = evaluator.evaluate(study, params=list(distributions))
    total = sum(importances.values())
    if total > 0:
        return {key: float(value / total) for key, value in importances.items()}
    return {}


def _distribution(axes: list[Dimension], values: list[Any]) -> "BaseDistribution":
    """Return the Optuna distribution that covers the values seen for one key: a range, or categories of JSON text."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    is_range = len(values) > MAX_CATEGORIES or not all(axis.is_listed for axis in axes)
    if is_range and fit_on_a_scale(values):
        is_log_scale = min(values) > 0 and any(axis.is_log_scale for axis in axes)
        return FloatDistribution(min(values), max(values), log=is_log_scale)
    return CategoricalDistribution([exact_json(value) for value in values])
