"""Estimates what a trial on a proxy's rung costs beside a full run, and shares the compute out among the rungs.

The estimates use only the spec, and never a clock, so that every run of a sweep decides alike.
"""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from orchestrator.core.values import flatten, is_number, is_within
from orchestrator.recipes.size_model import SizeModel
from orchestrator.spec.trials import TrialSpec
from orchestrator.training import durations

RUNS_FOR_ALL_RUNGS = 1.3  # in each cell, in full runs
OVERHEAD = 0.01  # what it takes to start and evaluate any trial, in full runs
ASSUMED_STEP = 4  # where nothing tells, each rung is taken to be so many times cheaper than the next


def relative_cost(cheap: TrialSpec, full: TrialSpec, keys: Collection[str], steps_below_full: int) -> float:
    """Return the compute of a rung's trial in full runs. `keys` are those that the rung sets.

    That is the ratio of parameters times tokens where the recipe knows both, and otherwise the product of the ratios of
    the keys. `steps_below_full` is 1 for the last rung, and gives a guess where neither shows a saving.
    """
    cheap_values = flatten(cheap.shown())
    full_values = flatten(full.shown())
    size_keys = full.recipe.keys.sizes
    cost = 1.0
    cheap_work = _work(full.recipe.size_model, cheap_values)
    full_work = _work(full.recipe.size_model, full_values)
    if cheap_work and full_work:
        cost = cheap_work / full_work
    else:
        for key in keys:
            if not is_within(key, "resources") and (not size_keys or is_within(key, size_keys)):
                cost *= _ratio(cheap_values.get(key), full_values.get(key))
    # In the user's own code a larger value may be the cheaper one, as with a stride.
    is_telling = 0 < cost < 1 or (cost > 1 and bool(size_keys))
    return cost if is_telling else float(ASSUMED_STEP**-steps_below_full)


def _work(size_model: SizeModel, values: Mapping[str, Any]) -> float | None:
    """Return a trial's parameters times its tokens, or None if its keys do not tell."""
    with contextlib.suppress(ValueError, TypeError):  # a size from the environment is shown as its reference
        parameters = size_model.parameters(values.get, None)
        tokens = size_model.tokens(values.get)
        return parameters * tokens if parameters and tokens else None
    return None


def _ratio(cheap: Any, full: Any) -> float:
    """Return the ratio of two positive numbers, or of two durations in one unit. For other values it is one."""
    if is_number(cheap) and is_number(full):
        return cheap / full if cheap > 0 and full > 0 else 1.0
    with contextlib.suppress(ValueError):
        cheap_duration = durations.parse(str(cheap))
        full_duration = durations.parse(str(full))
        if cheap_duration.unit == full_duration.unit:
            return _ratio(float(cheap_duration.amount), float(full_duration.amount))
    return 1.0


def _fewest_trials(axis_count: int, is_first_rung: bool) -> int:
    """Return the trials that a rung gets whatever it costs. The first must find a slope on each axis and a bend."""
    return axis_count + 3 if is_first_rung else 3


def trial_counts(costs: Sequence[float], axis_count: int) -> list[int]:
    """Return the most trials that each rung runs in a cell with so many searched axes.

    The rungs get equal compute, and what one cannot use goes to those after it.
    """
    most_trials = 5 + 3 * axis_count
    runs_left = RUNS_FOR_ALL_RUNGS
    counts = []
    for index, cost in enumerate(costs):
        affordable = math.floor(runs_left / (len(costs) - index) / (cost + OVERHEAD))
        counts.append(min(max(affordable, _fewest_trials(axis_count, is_first_rung=index == 0)), most_trials))
        runs_left -= counts[-1] * (cost + OVERHEAD)
    return counts
