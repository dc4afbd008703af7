"""Turns W&B's `metric` and `early_terminate` into our `objective` and `scheduler`."""

import math

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, format_value
from orchestrator.importers.wandb.reading import given_keys, read_number
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.reference_syntax import escape

GOALS = ("minimize", "maximize")
DEFAULT_ETA = 3
ROUNDING_SLACK = 1e-9  # keeps `floor` from losing a whole number that a division or a logarithm just misses
MAX_LISTED_BANDS = 10
LISTED_RUNGS = 3


def convert_metric(metric: Node, notes: list[Problem]) -> dict[str, object] | None:
    """Return our objective for one of W&B's metrics, or None if it has no name. Differences are added to `notes`."""
    if isinstance(metric.value, str):
        given = {"name": metric}
    else:
        given = given_keys(metric, "metric", example="{name: loss, goal: minimize}")
    if "name" not in given or given["name"].value == "":
        return None
    name = as_text(given["name"].value)
    if not isinstance(name, str):
        raise SpecError("metric.name must be the name of one metric.", given["name"].origin)

    goal = _read_goal(given["goal"], notes) if "goal" in given else "minimize"
    objective: dict[str, object] = {goal: escape(name)}
    if "target" in given:
        objective["target"] = read_number(given["target"], "metric.target")
        notes.append(given["target"].origin.problem("At the target, other running trials pause. W&B lets them finish."))
    for key, node in given.items():
        if key not in ("name", "goal", "target"):
            reason = "a failed trial gets no score" if key.startswith("impute") else "W&B does not know it either"
            notes.append(node.origin.problem(f"metric.{key} is left out: {reason}."))
    return objective


def _read_goal(node: Node, notes: list[Problem]) -> str:
    """Return a metric's goal. As in W&B an invalid one minimizes, and that is added to `notes`."""
    goal = node.data()
    if goal in GOALS:
        return goal
    hint = " You probably want maximize." if str(goal).lower().startswith("max") else ""
    notes.append(node.origin.problem(f"The goal {format_value(goal)!r} is not valid, so W&B minimizes.{hint}"))
    return "minimize"


def convert_early_terminate(section: Node, notes: list[Problem]) -> dict[str, object] | None:
    """Return our scheduler for `early_terminate`, or None if it stops nothing. Differences are added to `notes`.

    W&B's hyperband is successive halving at fixed bands, which is our asha.
    """
    given = given_keys(section, "early_terminate", example="{type: hyperband, min_iter: 3}")
    if not given:
        return None
    if "type" in given and given["type"].value != "hyperband":
        kind = format_value(given["type"].data())
        notes.append(given["type"].origin.problem(f"early_terminate is left out: W&B has hyperband, but no {kind}."))
        return None

    def number(key: str, above: float = 0) -> float:
        return read_number(given[key], f"early_terminate.{key}", above)

    eta = number("eta", above=1) if "eta" in given else DEFAULT_ETA
    if "max_iter" in given and "s" in given:
        grace = _first_band(number("max_iter"), int(number("s")), eta, section.origin, notes)
        if grace is None:
            return None
    elif "min_iter" in given:
        grace = max(math.floor(number("min_iter")), 1)
    else:
        raise SpecError("early_terminate needs min_iter, or max_iter with s.", section.origin)
    if "strict" in given and given["strict"].value is True:
        notes.append(given["strict"].origin.problem("asha judges the best value so far. For strict, add `at: last`."))
    return {"name": "asha", "grace": grace, "reduction": eta}


def _first_band(max_iter: float, band_count: int, eta: float, origin: Origin, notes: list[Problem]) -> int | None:
    """Return the first report at which W&B judges, or None if it never does, and note how asha's rungs differ.

    W&B's bands lie at `max_iter / eta**k` for k from `band_count` down to 1, and those below 1 are dropped.
    """
    band_count = min(band_count, math.floor(math.log(max_iter, eta) + ROUNDING_SLACK))
    if band_count < 1:
        notes.append(origin.problem("early_terminate is left out: max_iter and s give no band."))
        return None
    powers = range(band_count, 0, -1)[:MAX_LISTED_BANDS]
    bands = [math.floor(max_iter / eta**power + ROUNDING_SLACK) for power in powers]
    rungs = [math.ceil(bands[0] * eta**power) for power in range(LISTED_RUNGS)]
    band_list = ", ".join(map(str, bands))
    rung_list = ", ".join(map(str, rungs))
    notes.append(origin.problem(f"W&B judges at report {band_list}. asha judges at {rung_list} and so on."))
    return bands[0]
