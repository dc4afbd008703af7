"""Finds a winner at the edge of its range, and writes the override that widens it."""

import copy
import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pydantic import ValidationError

from orchestrator.analysis.sweep_analysis import Analysis, losses_of, params_of
from orchestrator.core.values import is_number, is_within, nest
from orchestrator.outcomes.stored_axes import Dimension
from orchestrator.recipes import registry
from orchestrator.spec.axes import stepped
from orchestrator.spec.methods import Search

NEAR = 0.1  # the share of a range, at either end, that counts as its edge
FEWEST = 3  # of two listed values, the winner is always at an edge
# In the name of a param of the user's, these say that it is a size or a length.
SIZE_WORDS = {"epoch", "epochs", "steps", "timesteps", "iter", "iters", "iterations", "rounds", "duration", "budget"}
SIZE_WORDS |= {"episodes", "tokens", "samples", "depth", "layer", "layers", "blocks", "width", "hidden", "units"}
SIZE_WORDS |= {"size", "dim", "dims", "embd", "channels", "filters", "neurons", "estimators", "trees", "rank", "params"}
SIZE_WORDS |= {"nlayers", "nhid", "emsize", "dmodel", "nepochs", "niter", "length", "len", "resolution"}
SIZE_WORDS |= {"embed", "embedding", "ff", "ffn", "heads", "head", "experts", "leaves", "round", "time", "maxstep"}
OTHER_WORDS = {
    "stepsize",
    "batch",
    "minibatch",
    "bs",
    "warmup",
    "decay",
    "lr",
    "dropout",
    "kernel",
    "accumulation",
    "min",
}


@dataclass
class Edge:
    axis: Dimension
    value: float
    upper: bool
    wider: list[float]
    overrides: list[str]

    @property
    def arguments(self) -> str:
        return shlex.join(self.overrides)

    @property
    def crosses_zero(self) -> bool:
        return min(self.wider) < 0 <= min(self.axis.values)


def edges(analysis: Analysis) -> Iterator[Edge]:
    results = analysis.results
    if results.best is None or len(results.objectives) > 1 or len(analysis.configurations) < FEWEST:
        return
    if (leader := analysis.configurations[0]).members[0].was_mutated:  # its params are not what won
        return
    tied = [params_of(group) for group in analysis.configurations if losses_of(group) == losses_of(leader)]
    # Overrides replace a whole axis of variants, so a later one has to repeat what an earlier one widened.
    space = copy.deepcopy(results.spec.get("space", {}))
    for axis in analysis.dimensions:
        if not (axis.numeric and axis.applies(tied[0])) or axis.key == "seed" or "normal" in axis.form:
            continue
        sides = {_side(axis, params[axis.key]) for params in tied if axis.applies(params)}
        if len(sides) > 1 or (upper := sides.pop()) is None:  # as good a score away from the edge says it is flat
            continue
        if upper and buys_compute(analysis, axis):
            continue
        wider = _wider_list(axis, upper) if axis.listed else _wider_range(axis, upper)
        if not wider or not _allowed(results.spec["recipe"], axis.key, max(wider) if upper else min(wider)):
            continue
        overrides = [_override(space, axis, wider)]
        trials = results.spec.get("search", {}).get("trials", Search().trials)
        if not axis.compared and isinstance(trials, int):  # the trials so far count, so it would run nothing
            overrides.append(f"search.trials={trials + max(trials // 2, 3)}")
        yield Edge(axis, tied[0][axis.key], upper, wider, overrides)


def buys_compute(analysis: Analysis, axis: Dimension) -> bool:
    """More of such an axis is better as a rule, so a winner at its top is no finding."""
    if not is_within(axis.key, "params"):
        return is_within(axis.key, (*registry.load_stored(analysis.results.spec["recipe"]).keys.sizes, "resources"))
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", axis.key.rpartition(".")[2]).lower()
    words = {*re.findall(r"[a-z]+", name), name.replace("_", "")}
    if words & SIZE_WORDS and not words & OTHER_WORDS:
        return True
    # Whatever it is called, it is a length if it alone says how far a whole run goes.
    whole = [x for x in analysis.results.records if x.state == "completed" and x.reports and axis.applies(x.params)]
    pairs = sorted({(x.params[axis.key], x.reports[-1].step) for x in whole if is_number(x.params[axis.key])})
    return len(pairs) >= FEWEST and all(math.isclose(a * y, b * x) and y > x for (a, x), (b, y) in pairwise(pairs))


def _side(axis: Dimension, value: Any) -> bool | None:
    """True at the upper edge, False at the lower, and None between them."""
    low, high = min(axis.values), max(axis.values)
    if not is_number(value) or not low <= value <= high or low == high:
        return None
    if axis.listed:
        return value == high if len(set(axis.values)) >= FEWEST and value in (low, high) else None
    scale = math.log if axis.log else float
    position = (scale(value) - scale(low)) / (scale(high) - scale(low))
    if position >= 1 - NEAR or (axis.step and value + axis.step > high):
        return True
    return False if position <= NEAR else None


def _tidy(number: float) -> float:
    return float(f"{number:.6g}")


def _bounded(end: float, beyond: float) -> float:
    """A positive value stays positive and a fraction stays below one, as rates and probabilities must."""
    if end > 0 >= beyond:
        return end / 2
    return (end + 1) / 2 if 0 < end < 1 <= beyond else beyond


def _wider_list(axis: Dimension, upper: bool) -> list[float]:
    """One more value, spaced as the last ones are."""
    end, near, far = sorted(set(axis.values), reverse=upper)[:3]
    even = math.isclose(end - near, near - far)
    geometric = not even and min(end, near) > 0 and not 0.9 <= near < end < 1
    beyond = _bounded(end, end * end / near if geometric else 2 * end - near)
    beyond = round(beyond) if all(isinstance(value, int) for value in axis.values) else _tidy(beyond)
    if beyond in axis.values or beyond <= 0 <= end:
        return []
    return sorted([*axis.values, beyond])


def _wider_range(axis: Dimension, upper: bool) -> list[float]:
    """Tenfold on a log scale, and else by its own width. Steps keep their places, so stored trials still count."""
    low, high = axis.values
    end, sign = (high, 1) if upper else (low, -1)
    beyond = _bounded(end, end * min(high / low, 10) ** sign if axis.log else end + sign * (high - low))
    if step := axis.step or int("int" in axis.form):
        beyond = stepped(low, step, round((beyond - low) / step))
        if beyond <= 0 <= end:
            return []
    else:
        beyond = _tidy(beyond)
    if (beyond - end) * sign <= 0:
        return []
    return [low, beyond] if upper else [beyond, high]


def _allowed(recipe: str, key: str, value: float) -> bool:
    """Whether the key's own rules take the value."""
    try:
        registry.load_stored(recipe).config_class.model_validate(nest({key: value}))
    except ValidationError as error:
        faults = [fault for fault in error.errors() if fault["type"] != "extra_forbidden"]
        return not any(".".join(map(str, fault["loc"])) == key for fault in faults)
    return True


def _override(space: dict[str, Any], axis: Dimension, wider: list[float]) -> str:
    inner = space
    for label, name in axis.path:
        inner = (inner[label].get("grid") or inner[label]["choice"])[name]
    if axis.form == "grid":
        inner[axis.key] = wider
    else:
        inner[axis.key] = {axis.form: wider} | ({"step": axis.step} if axis.step else {})
    top = axis.path[0][0] if axis.path else axis.key
    return f"space.{top}={_flow(space[top])}"


def _flow(value: Any) -> str:
    """One line of YAML."""
    if isinstance(value, dict):
        names = [name if re.fullmatch(r"[A-Za-z][\w.]*", name) else json.dumps(name) for name in value]
        return "{" + ", ".join(f"{name}: {_flow(x)}" for name, x in zip(names, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
