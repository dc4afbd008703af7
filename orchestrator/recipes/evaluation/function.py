"""Calls the function of an evaluation, and checks what it returns."""

import contextlib
import numbers
import sys
from collections.abc import Iterator, Mapping

from orchestrator.core import usercode
from orchestrator.core.errors import TrialError
from orchestrator.core.evaluation import EvaluationTask, Measurements
from orchestrator.recipes import placeholders
from orchestrator.recipes.evaluation.required import MAX_NAMES_SHOWN, describe_missing
from orchestrator.recipes.function.config import Config
from orchestrator.recipes.function.signatures import UserFunction, accepts
from orchestrator.trial.metrics import describe_result
from orchestrator.trial.trial import Trial


def load(config: Config, evaluation: EvaluationTask) -> UserFunction:
    """Import the function's file as if it had been started, and return the function."""
    sys.argv = [config.function.rpartition(":")[0]]
    function: UserFunction = usercode.load_without_cache(config.function)
    if not accepts(function, argument_count=2):
        raise TrialError(f"evaluate.{evaluation.name}: {config.function} must take (weights, params).")
    return function


def evaluate(function: UserFunction, config: Config, trial: Trial, evaluation: EvaluationTask) -> Measurements:
    """Call the function on a copy of the weights. Raise TrialError unless it returns a mapping of numbers."""
    # A built-in recipe has no `params`, so there the function gets the trial's value for each axis.
    params = placeholders.params_for(trial, config.params or evaluation.params)
    result = function(trial.context.copy_of_weights(), params)
    metrics = _metrics_in(result, evaluation.name)
    error = describe_missing(evaluation, metrics)
    if error:
        raise TrialError(error)
    return Measurements(metrics=metrics)


def _metrics_in(result: object, name: str) -> dict[str, float]:
    """Return the numbers of a returned mapping. Raise TrialError, with what came, if it is anything else."""
    rule = f"evaluate.{name} must return a mapping of numbers, such as {{'accuracy': 0.9}}."
    if not isinstance(result, Mapping):
        raise TrialError(f"{rule} It returned {describe_result(result)}.")
    metrics: dict[str, float] = {}
    others: list[str] = []
    for metric, value in _leaves(result):
        number = _as_number(value)
        if number is None:
            others.append(f"{metric} is {describe_result(value)}")
        else:
            metrics[metric] = number
    if others:
        beside = f" Its numbers are {', '.join(list(metrics)[:MAX_NAMES_SHOWN])}." if metrics else ""
        raise TrialError(f"{rule} In what it returned, {'; '.join(others[:MAX_NAMES_SHOWN])}.{beside}")
    if not metrics:
        raise TrialError(f"{rule} It returned an empty one.")
    return metrics


def _leaves(values: Mapping[object, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value of nested mappings, under its keys joined by slashes."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _as_number(value: object) -> float | None:
    """Return a Python, NumPy or torch scalar as a float, or None for any other value."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        scalar = value.item() if hasattr(value, "item") else value
        if isinstance(scalar, numbers.Real):
            return float(scalar)
    return None
