"""Finds the axes on which the winner lies at the edge of the range, and writes the overrides that widen them."""

import copy
import dataclasses
import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from orchestrator.analysis.size_axes import is_size_axis
from orchestrator.analysis.sweep_analysis import Analysis, best_member, losses_of, params_of
from orchestrator.core.stored_axes import Dimension
from orchestrator.core.values import flatten, is_number, nest
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.spec.axes import stepped

Side = Literal["lower", "upper"]

EDGE_SHARE = 0.1  # the fraction of a range, at either end, that counts as its edge
MIN_VALUES = 3  # among two values, the winner is always at an edge
MAX_LOG_WIDENING = 10  # a range on a log scale grows by its own ratio, but by no more than this
MIN_EXTRA_TRIALS = 3
NEAR_ONE = 0.9  # values between this and 1, such as momenta, are not taken for a geometric series
PLAIN_YAML_KEY = re.compile(r"[A-Za-z][\w.]*")


@dataclass(kw_only=True)
class Edge:
    """An axis whose best value lies at one end, with the wider axis to try next."""

    axis: Dimension
    value: float  # the winner's
    side: Side
    wider: list[float]  # the longer list of values, or the two ends of the wider range
    overrides: list[str]  # each as KEY=VALUE

    @property
    def is_upper(self) -> bool:
        """Whether the winner lies at the upper end."""
        return self.side == "upper"

    @property
    def arguments(self) -> str:
        """The overrides, quoted for a shell."""
        return shlex.join(self.overrides)

    @property
    def crosses_zero(self) -> bool:
        """Whether the wider axis has negative values, and the present one has none."""
        return min(self.wider) < 0 <= min(self.axis.values)


def edges(analysis: Analysis) -> Iterator[Edge]:
    """Yield an Edge for each axis that could give a better score if it were widened.

    Nothing is yielded for a sweep with several objectives, without a winner, or with too few configurations.
    """
    outcome = analysis.outcome
    if outcome.best is None or len(outcome.objectives) > 1 or len(analysis.configurations) < MIN_VALUES:
        return
    if best_member(analysis.leader).was_mutated:  # PBT changed its values, so its params are not those that won
        return
    best_losses = losses_of(analysis.leader)
    tied_params = [params_of(entry) for entry in analysis.configurations if losses_of(entry) == best_losses]
    # An override replaces a whole top-level axis, with all the axes inside its variants. `_widen` therefore collects
    # its changes in this copy, so that a later override keeps what an earlier one widened.
    space = copy.deepcopy(outcome.spec.get("space", {}))
    for written_axis in analysis.dimensions:
        axis = _with_prior_range(written_axis, analysis) if written_axis.is_recommended else written_axis
        side = _winning_side(axis, tied_params)
        if side is None:
            continue
        if side == "upper" and is_size_axis(analysis, axis):  # that the largest model or run wins is no news
            continue
        wider = _wider_list(axis, side) if axis.is_listed else _wider_range(axis, side)
        if not wider:
            continue
        new_end = max(wider) if side == "upper" else min(wider)
        if not _is_valid_value(outcome.recipe.config_class, axis.key, new_end):
            continue
        overrides = [_widen(space, axis, wider)]
        if not axis.makes_cells:  # it is searched, whereas a new value on a grid brings its own trials
            overrides += _more_trials(outcome)
        yield Edge(axis=axis, value=tied_params[0][axis.key], side=side, wider=wider, overrides=overrides)


def _with_prior_range(axis: Dimension, analysis: Analysis) -> Dimension:
    """Return a recommended search as the range that the recipe gives for the winner's settings, if it gives one."""
    winner = best_member(analysis.leader).trial
    try:
        prior = analysis.outcome.recipe.priors(flatten(winner.config)).get(axis.key)
    except (TypeError, ValueError):  # a value came from the environment, and was not stored
        return axis
    if prior is None or prior.bounds is None:
        return axis
    return dataclasses.replace(axis, form="loguniform", values=list(prior.bounds))


def _winning_side(axis: Dimension, tied_params: list[dict[str, Any]]) -> Side | None:
    """Return the end of the axis at which the winner and all configurations with its score lie, or else None.

    `tied_params` holds the params of those configurations, the winner's first. An equal score away from the edge shows
    that the score is flat along this axis. A normal distribution has no ends, and the order of seeds means nothing.
    """
    has_edges = axis.is_numeric and axis.key != "seed" and "normal" not in axis.form
    if not has_edges or not axis.applies(tied_params[0]):
        return None
    sides = {_side_of(axis, params[axis.key]) for params in tied_params if axis.applies(params)}
    return sides.pop() if len(sides) == 1 else None


def _side_of(axis: Dimension, value: Any) -> Side | None:
    """Return the end of the axis at which a value lies, or None if it lies between them or outside them.

    The end of a list is its least or greatest value. The end of a range is its outer EDGE_SHARE, or its last step.
    """
    low = min(axis.values)
    high = max(axis.values)
    if not is_number(value) or not low <= value <= high or low == high:
        return None
    if axis.is_listed:
        if len(set(axis.values)) < MIN_VALUES or value not in (low, high):
            return None
        return "upper" if value == high else "lower"
    scale = math.log if axis.is_log_scale else float
    position = (scale(value) - scale(low)) / (scale(high) - scale(low))
    is_last_step = bool(axis.step) and value + axis.step > high
    if position >= 1 - EDGE_SHARE or is_last_step:
        return "upper"
    return "lower" if position <= EDGE_SHARE else None


def _wider_list(axis: Dimension, side: Side) -> list[float]:
    """Return the axis's values with one more at this end, or an empty list if no new value fits.

    The new value continues the outermost ones by the same ratio if they look like a geometric series, and otherwise by
    the same difference. A list that ends at zero or above is not extended to zero or below.
    """
    end, second, third = sorted(set(axis.values), reverse=side == "upper")[:3]
    is_evenly_spaced = math.isclose(end - second, second - third)
    approaches_one = NEAR_ONE <= second < end < 1
    is_geometric = not is_evenly_spaced and min(end, second) > 0 and not approaches_one
    new_value = end * end / second if is_geometric else 2 * end - second
    new_value = _keep_in_natural_bounds(end, new_value)
    if all(isinstance(value, int) for value in axis.values):
        new_value = round(new_value)
    else:
        new_value = _round_to_six_digits(new_value)
    if new_value in axis.values or new_value <= 0 <= end:
        return []
    return sorted([*axis.values, new_value])


def _wider_range(axis: Dimension, side: Side) -> list[float]:
    """Return the ends of a range that reaches further on this side, or an empty list if it cannot be widened.

    It grows up to tenfold on a log scale, and otherwise by its own width. A range with a step grows by whole steps, so
    that the values of the stored trials still lie on it.
    """
    low, high = axis.values
    end = high if side == "upper" else low
    direction = 1 if side == "upper" else -1
    if axis.is_log_scale:
        new_end = end * min(high / low, MAX_LOG_WIDENING) ** direction
    else:
        new_end = end + direction * (high - low)
    new_end = _keep_in_natural_bounds(end, new_end)

    step = axis.step
    if not step and "int" in axis.form:
        step = 1
    if step:
        new_end = stepped(low, step, round((new_end - low) / step))
        if new_end <= 0 <= end:
            return []
    else:
        new_end = _round_to_six_digits(new_end)
    if (new_end - end) * direction <= 0:
        return []
    return [low, new_end] if side == "upper" else [new_end, high]


def _keep_in_natural_bounds(end: float, new_end: float) -> float:
    """Return the new end, moved so that a positive value stays positive and a fraction stays below one.

    Rates and probabilities must stay within those bounds. Where `new_end` would cross one, the result lies halfway
    between the present `end` and that bound.
    """
    if new_end <= 0 < end:
        return end / 2
    if 0 < end < 1 <= new_end:
        return (end + 1) / 2
    return new_end


def _round_to_six_digits(number: float) -> float:
    return float(f"{number:.6g}")


def _is_valid_value(config_class: type[BaseModel], key: str, value: float) -> bool:
    """Tell whether the recipe's own rules for one key accept a value. Faults in other keys do not matter."""
    try:
        config_class.model_validate(nest({key: value}))
    except ValidationError as error:
        for fault in error.errors():
            fault_key = ".".join(str(part) for part in fault["loc"])
            if fault_key == key and fault["type"] != "extra_forbidden":
                return False
    return True


def _more_trials(outcome: SweepOutcome) -> list[str]:
    """Return the override that raises `search.trials` by half, or an empty list if that is no number.

    The stored trials count towards `search.trials` in the wider search too, which would otherwise run nothing new.
    Where the spec has no `search.trials`, the number that a cell has run is raised.
    """
    trials = outcome.spec.get("search", {}).get("trials") or outcome.most_configurations_in_a_cell
    if not isinstance(trials, int):
        return []
    return [f"search.trials={trials + max(trials // 2, MIN_EXTRA_TRIALS)}"]


def _widen(space: dict[str, Any], axis: Dimension, wider: list[float]) -> str:
    """Put the wider axis into the space, and return the override that sets the top-level axis which holds it."""
    section = space
    for parent in axis.parents:
        parent_axis = section[parent.axis_key]
        variants = parent_axis.get("grid") or parent_axis["choice"]
        section = variants[parent.name]
    if axis.form == "grid":
        section[axis.key] = wider
    elif axis.step:
        section[axis.key] = {axis.form: wider, "step": axis.step}
    else:
        section[axis.key] = {axis.form: wider}
    top_key = axis.parents[0].axis_key if axis.parents else axis.key
    return f"space.{top_key}={_flow_yaml(space[top_key])}"


def _flow_yaml(value: object) -> str:
    """Return a value as one line of YAML."""
    if isinstance(value, dict):
        entries = []
        for key, item in value.items():
            key_text = key if PLAIN_YAML_KEY.fullmatch(key) else json.dumps(key)
            entries.append(f"{key_text}: {_flow_yaml(item)}")
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_flow_yaml(item) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)
