"""Builds the record of an evaluation, from what its worker has measured or from the reason why it has failed."""

import math
import time

from orchestrator.core.evaluation import EvaluationTask, Measurements
from orchestrator.core.records import Evaluation
from orchestrator.spec.trials import TrialSpec


def measured_result(task: EvaluationTask, program: TrialSpec, weights: str, found: Measurements) -> Evaluation:
    """Return the record of an evaluation that has run to its end. It has an error if a needed value is not finite."""
    name = task.name
    finite = {metric: value for metric, value in found.metrics.items() if math.isfinite(value)}
    for metric in task.required:
        if metric not in finite:
            return new_result(name, program, weights, f"It gave no finite value for {metric}.")
    if not finite:
        return new_result(name, program, weights, "It gave no finite metric.")
    result = new_result(name, program, weights)
    result["metrics"] = {f"{name}/{metric}": value for metric, value in finite.items()}
    result["intervals"] = {
        f"{name}/{metric}": list(bounds)
        for metric, bounds in found.intervals.items()
        if metric in finite and all(map(math.isfinite, bounds))
    }
    result["sample"] = found.sample
    return result


def new_result(name: str, program: TrialSpec | None, weights: str, error: str | None = None) -> Evaluation:
    """Return the record of an evaluation that has found nothing so far. `program` is None if it is not valid."""
    definition = program.definition() if program else None
    return Evaluation(
        name=name,
        key=program.id if program else "",
        weights=weights,
        metrics={},
        intervals={},
        sample="",
        error=error,
        seconds=0.0,
        time=time.time(),
        config=definition.config if definition else {},
        inputs=definition.inputs if definition else {},
        reads=[],
        revision=program.recipe.revision if program else 0,
    )
