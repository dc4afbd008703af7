"""Loads and runs an evaluation of stored weights. A worker and `sweep debug` both do it this way."""

import functools
from collections.abc import Callable, Mapping

from orchestrator.core.assignment import Task
from orchestrator.core.errors import TrialError
from orchestrator.core.evaluation import TEST, EvaluationTask, Measurements
from orchestrator.recipes import registry
from orchestrator.recipes.evaluation import command, function
from orchestrator.trial.randomness import seed_everything
from orchestrator.trial.trial import Trial
from orchestrator.worker.trial_setup import IMPORT_SEED

Program = Callable[[Trial], Measurements]


def users_evaluation(task: Task) -> EvaluationTask | None:
    """Return the entry of `evaluate` that a task is, or None for a trial and for the scoring of the test rows.

    Such an entry runs on rank 0 alone.
    """
    return task.evaluation if task.evaluation and task.evaluation.name != TEST else None


def load_program(recipe_name: str, config_values: Mapping[str, object], evaluation: EvaluationTask) -> Program:
    """Return what carries out an entry of `evaluate`. For a function, this imports its file."""
    recipe = registry.load(recipe_name)
    config = recipe.config_class.model_validate(config_values)
    if recipe.launches_process:
        return functools.partial(command.evaluate, config, evaluation=evaluation)
    seed_everything(IMPORT_SEED)
    return functools.partial(function.evaluate, function.load(config, evaluation), config, evaluation=evaluation)


def run_program(program: Program, trial: Trial, evaluation: EvaluationTask) -> Measurements:
    """Seed the process as for the evaluated trial, and run the evaluation."""
    seed_everything(trial.seed)
    try:
        return program(trial)
    except SystemExit as request:
        raise TrialError(f"evaluate.{evaluation.name} exited with {request.code!r}, and returned nothing.") from None


def send_measurements(result: object, trial: Trial) -> None:
    """Close the attempt, and send rank 0's result. Raises InputChanged if an input file has changed."""
    channel = trial.context.channel
    channel.close()
    channel.inputs.check()
    if channel.is_rank_zero:
        channel.link.tell(require_measurements(result))


def require_measurements(result: object) -> Measurements:
    """Return what an evaluation has given on rank 0. Raises TrialError if a recipe's tester has given anything else."""
    if not isinstance(result, Measurements):
        raise TrialError(f"The recipe's tester must return Measurements, not a {type(result).__name__}.")
    return result
