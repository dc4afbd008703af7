"""Checks that an evaluation has given the metrics that an objective or a constraint needs."""

from collections.abc import Collection

from orchestrator.core.config import did_you_mean
from orchestrator.core.evaluation import EvaluationTask

MAX_NAMES_SHOWN = 50


def describe_missing(evaluation: EvaluationTask, names: Collection[str]) -> str | None:
    """Return the error for an evaluation whose metrics, which have these names, lack a required one, or else None."""
    missing = next((metric for metric in evaluation.required if metric not in names), None)
    if missing is None:
        return None
    given = ", ".join(sorted(names)[:MAX_NAMES_SHOWN]) or "no metric"
    return (
        f"evaluate.{evaluation.name} did not give {missing}, which `objective` needs as {evaluation.name}/{missing}. "
        f"It gave {given}.{did_you_mean(missing, names)}"
    )
