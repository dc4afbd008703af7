"""Finds whether the best value of a setting transfers between sizes, where a grid crosses the two."""

from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.scaling.ladder import amount
from orchestrator.analysis.size_axes import is_size_axis
from orchestrator.analysis.sweep_analysis import Analysis, best_member, has_final_score, params_of
from orchestrator.core.metric_names import PARAMETERS, TOKENS
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.stored_axes import Dimension
from orchestrator.core.values import exact_json, is_within

MAX_TRANSFERS = 8


@dataclass(kw_only=True)
class SizeTrials:
    """The runs that finished at one size, with the best configuration for each value of the setting."""

    size: dict[str, Any]  # the values of the axes that set the size
    by_value: dict[float, ScoredConfiguration]  # the best first

    @property
    def best_value(self) -> float:
        """The value of the setting that did best at this size."""
        return next(iter(self.by_value))

    def loss(self, value: float) -> float:
        """Return the mean loss that one value of the setting had at this size."""
        mean = self.by_value[value].mean
        assert mean
        return mean[0]


@dataclass(kw_only=True)
class SettingTransfer:
    """How one numeric setting did at several sizes, while the grid's non-numeric choices stayed the same."""

    axis: Dimension
    held: dict[str, Any]  # the value of each of those choices, by its key
    sizes: list[SizeTrials]  # the smallest first

    @property
    def best_values(self) -> list[float]:
        """The best value at each size."""
        return [trials.best_value for trials in self.sizes]

    @property
    def grid_steps_moved(self) -> int:
        """The number of grid steps between the least and the greatest of the best values."""
        grid = sorted(set(self.axis.values))
        positions = [grid.index(value) for value in self.best_values]
        return max(positions) - min(positions)

    def is_at_edge(self, value: float) -> bool:
        """Tell whether a value is the least or the greatest of a grid that has others between them."""
        grid = self.axis.values
        return len(set(grid)) > 2 and value in (min(grid), max(grid))


def setting_transfers(analysis: Analysis) -> list[SettingTransfer]:
    """Return how the best value of each numeric setting, such as the learning rate, moves from size to size.

    A setting is a numeric grid axis that sets no size and lies in no variant. It gets one transfer for each combination
    of the grid's non-numeric choices, such as the optimizer, and each of its values counts with the best run that had
    it. A transfer needs two sizes that each tried two values. At most MAX_TRANSFERS are returned, and none for a sweep
    with several objectives.
    """
    if len(analysis.outcome.objectives) > 1:
        return []
    grid_axes = [
        axis
        for axis in analysis.dimensions
        if axis.makes_cells and axis.key != "seed" and not is_within(axis.key, "resources")
    ]
    # A size that is fixed inside a variant counts too, since it can differ from one variant to the next.
    size_axes = [
        axis
        for axis in grid_axes
        if not axis.has_variants and (axis.varies or axis.parents) and is_size_axis(analysis, axis)
    ]
    if not size_axes:
        return []
    # Where variants each set a size, the name of the variant stands for that size.
    variant_keys = [axis.parents[0].axis_key for axis in size_axes if axis.parents]
    size_keys = list(dict.fromkeys([*variant_keys, *(axis.key for axis in size_axes if not axis.parents)]))
    axes_to_sort_sizes_by = [*size_axes, *(axis for axis in grid_axes if axis.key in variant_keys)]

    non_size_axes = [axis for axis in grid_axes if axis.varies and not axis.parents and axis.key not in size_keys]
    choice_keys = [axis.key for axis in non_size_axes if not axis.is_numeric]
    setting_axes = [axis for axis in non_size_axes if axis.is_numeric]
    # A run whose values PBT changed is left out, since its params did not give its score.
    finished_runs = [
        entry for entry in analysis.configurations if has_final_score(entry) and not best_member(entry).was_mutated
    ]

    transfers = []
    for axis in setting_axes:
        on_grid = [entry for entry in finished_runs if params_of(entry).get(axis.key) in axis.values]
        by_choices = _group_by(on_grid, choice_keys)
        for _, configurations in sorted(by_choices.items()):
            sizes = _sizes_with_several_values(configurations, size_keys, axis.key)
            sizes.sort(key=lambda trials: _size_sort_key(trials, axes_to_sort_sizes_by))
            if len(sizes) > 1:
                held_choices = _values_on(configurations[0], choice_keys)
                transfers.append(SettingTransfer(axis=axis, held=held_choices, sizes=sizes))
    return transfers[:MAX_TRANSFERS]


def _values_on(configuration: ScoredConfiguration, keys: list[str]) -> dict[str, Any]:
    params = params_of(configuration)
    return {key: params[key] for key in keys if key in params}


def _group_by(configurations: list[ScoredConfiguration], keys: list[str]) -> dict[str, list[ScoredConfiguration]]:
    """Group configurations by the JSON text of their values on these keys, and keep their order."""
    groups: dict[str, list[ScoredConfiguration]] = {}
    for configuration in configurations:
        groups.setdefault(exact_json(_values_on(configuration, keys)), []).append(configuration)
    return groups


def _sizes_with_several_values(
    configurations: list[ScoredConfiguration], size_keys: list[str], setting_key: str
) -> list[SizeTrials]:
    """Return the sizes at which several values of the setting ran. The configurations are ordered best first."""
    sizes = []
    for same_size in _group_by(configurations, size_keys).values():
        by_value: dict[float, ScoredConfiguration] = {}
        for configuration in same_size:
            by_value.setdefault(params_of(configuration)[setting_key], configuration)
        if len(by_value) > 1:
            sizes.append(SizeTrials(size=_values_on(same_size[0], size_keys), by_value=by_value))
    return sizes


def _size_sort_key(trials: SizeTrials, size_axes: list[Dimension]) -> list[float]:
    """Return a key that sorts the smallest size first.

    Sizes are compared by the counts of parameters and tokens that their best trial reported. Ties go by the numbers on
    the size axes, and then by the order in which the spec lists the values.
    """
    best_trial = best_member(trials.by_value[trials.best_value]).trial
    amounts: list[float] = []
    positions: list[int] = []
    for axis in size_axes:
        if axis.applies(best_trial.params):
            value = best_trial.params[axis.key]
            amounts.append(amount(value) or 0)
            positions.append(axis.values.index(value) if value in axis.values else 0)
    metrics = best_trial.reports[-1].metrics
    return [metrics.get(PARAMETERS, 0), metrics.get(TOKENS, 0), *amounts, *positions]
