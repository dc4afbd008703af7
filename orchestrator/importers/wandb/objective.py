"""W&B's `metric` and `early_terminate` to our `objective` and `scheduler`."""

import math
from typing import Any

from orchestrator.core.errors import Problem, SpecError
from orchestrator.core.values import as_text, format_value, is_number, parse_scalar, to_plain
from orchestrator.spec.reading import Node
from orchestrator.spec.references import escape

GOALS = ("minimize", "maximize")


def entries(node: Node, name: str, example: str) -> dict[str, Node]:
    """A section's keys. A null one counts as left out."""
    if not isinstance(node.value, dict):
        raise SpecError(f"{name} must be a mapping, such as {example}.", node.origin)
    return {key: child for key, child in node.value.items() if child.value is not None}


def number(node: Node, name: str, above: float = -math.inf) -> Any:
    value = to_plain(parse_scalar(node.value) if isinstance(node.value, str) else node.value)
    if not is_number(value) or not above < value < 1e18:
        rule = "a number" if above == -math.inf else f"a number above {above}"
        raise SpecError(f"{name} is {format_value(node.data())}, but must be {rule}.", node.origin)
    return value


def objective(node: Node, notes: list[Problem]) -> dict[str, Any] | None:
    """None when it names no metric."""
    given = {"name": node} if isinstance(node.value, str) else entries(node, "metric", "{name: loss, goal: minimize}")
    if "name" not in given or given["name"].value == "":
        return None
    if not isinstance(name := as_text(given["name"].value), str):
        raise SpecError("metric.name must be the name of one metric.", given["name"].origin)
    goal = given["goal"].data() if "goal" in given else "minimize"
    if goal not in GOALS:
        fix = " You probably want maximize." * str(goal).lower().startswith("max")
        notes.append(
            given["goal"].origin.problem(f"The goal {format_value(goal)!r} is not valid, so W&B minimizes.{fix}")
        )
    found = {goal if goal in GOALS else "minimize": escape(name)}
    if "target" in given:
        found["target"] = number(given["target"], "metric.target")
        notes.append(given["target"].origin.problem("At the target, other running trials pause. W&B lets them finish."))
    for key in [key for key in given if key not in ("name", "goal", "target")]:
        why = "a failed trial gets no score" if key.startswith("impute") else "W&B does not know it either"
        notes.append(given[key].origin.problem(f"metric.{key} is left out: {why}."))
    return found


def scheduler(node: Node, notes: list[Problem]) -> dict[str, Any] | None:
    """W&B's hyperband is successive halving at fixed bands, which is our asha."""
    given = entries(node, "early_terminate", "{type: hyperband, min_iter: 3}")
    if not given:
        return None
    if "type" in given and given["type"].value != "hyperband":
        kind = format_value(given["type"].data())
        notes.append(given["type"].origin.problem(f"early_terminate is left out: W&B has hyperband, but no {kind}."))
        return None
    eta = number(given["eta"], "early_terminate.eta", 1) if "eta" in given else 3
    if "max_iter" in given and "s" in given:
        most, count = (number(given[key], f"early_terminate.{key}", 0) for key in ("max_iter", "s"))
        count = min(int(count), math.floor(math.log(most, eta) + 1e-9))  # bands below 1 are dropped
        if count < 1:
            notes.append(node.origin.problem("early_terminate is left out: max_iter and s give no band."))
            return None
        grace = math.floor(most / eta**count + 1e-9)
        bands = ", ".join(str(math.floor(most / eta**k + 1e-9)) for k in range(count, max(count - 10, 0), -1))
        rungs = ", ".join(str(math.ceil(grace * eta**k)) for k in range(3))
        notes.append(node.origin.problem(f"W&B judges at report {bands}. asha judges at {rungs} and so on."))
    elif "min_iter" in given:
        grace = max(math.floor(number(given["min_iter"], "early_terminate.min_iter", 0)), 1)
    else:
        raise SpecError("early_terminate needs min_iter, or max_iter with s.", node.origin)
    if "strict" in given and given["strict"].value is True:
        notes.append(given["strict"].origin.problem("asha judges the best value so far. For strict, add `at: last`."))
    return {"name": "asha", "grace": grace, "reduction": eta}
