"""Loads the user's function and calls it for one trial."""

import ast
import contextlib
import functools
import inspect
import os
import re
import shutil
import sys
import tempfile
import textwrap
import uuid
from pathlib import Path
from typing import Any

from orchestrator.core import usercode
from orchestrator.core.errors import NoObjective, TrialError
from orchestrator.recipes import placeholders
from orchestrator.recipes.capture import saved_outputs, taps
from orchestrator.recipes.capture.curve import CurveBuilder
from orchestrator.recipes.capture.trust import Trust
from orchestrator.recipes.function.config import Config
from orchestrator.recipes.function.library_reports import LibraryReports
from orchestrator.recipes.function.optuna.study_file import find_study_file
from orchestrator.recipes.function.ray_reports import RayReports
from orchestrator.recipes.function.signatures import Takes, UserFunction, what_it_takes
from orchestrator.recipes.script import arguments
from orchestrator.trial.context import TrialContext
from orchestrator.trial.metrics import describe_result, metrics_from_result
from orchestrator.trial.trial import Trial

MLFLOW_FOLDER = Path(tempfile.gettempdir(), f"sweep-mlruns-{uuid.uuid4().hex}")  # MLflow makes it, if it is used
CALL_TO_REPORT = re.compile(r"\breport\(|Report\w*Callback")


def load(config: Config) -> tuple[UserFunction, Takes]:
    """Return the user's function and what it takes. It is imported with taps on its libraries' logging calls.

    This also sets the environment variables that give MLflow a scratch folder. Raise TrialError for a Trainable class,
    a coroutine, or a generator that takes the trial.
    """
    os.environ.update(saved_outputs.mlflow_variables(MLFLOW_FOLDER, config.metrics.sources))
    taps.install()
    study_file = find_study_file(config.function)
    if study_file:
        from orchestrator.recipes.function.optuna.loading import load_objective

        function = load_objective(study_file)
    else:
        function = usercode.load(config.function)
    takes = what_it_takes(function, has_study=study_file is not None and study_file.names_objective)
    if inspect.isclass(function) and any(base.__name__ == "Trainable" for base in function.__mro__):
        raise TrialError(f"{config.function} is a Trainable class. Name a function that calls tune.report instead.")
    # Tune's kind of generator, which takes only the params, is allowed.
    is_generator_with_trial = inspect.isgeneratorfunction(function) and takes in (
        Takes.PARAMS_AND_TRIAL,
        Takes.OPTUNA_TRIAL,
    )
    if inspect.iscoroutinefunction(function) or is_generator_with_trial:
        raise TrialError(f"{config.function} must be a plain function. Call trial.report in place of yield or await.")
    return function, takes


def load_for_worker(config: Config) -> None:
    """Import the user's function as if its file had been started, so that code which parses `sys.argv` works.

    The worker calls this before it seeds, so random numbers that the import draws do not shift a trial's own.
    """
    sys.argv = [config.function.rpartition(":")[0]]
    load(config)


def run(config: Config, trial: Trial) -> object:
    """Call the user's function. Return its result, unless a library's metrics have given the score in its place."""
    function, takes = load(config)
    params = placeholders.params_for(trial, config.params)
    if takes is Takes.OPTUNA_TRIAL and not _is_hydra_app(function):
        return _run_objective(function, params, trial, Trust(config.metrics.sources))
    library_reports = LibraryReports(trial, Trust(config.metrics.sources), *_guess_how_it_scores(config.function))
    curve = library_reports.curve
    ray_reports = RayReports(trial, config.stop)
    with contextlib.closing(curve):
        try:
            with library_reports.listening(), ray_reports.listening():
                result = _call(function, takes, params, trial, ray_reports)
        finally:
            _remove_mlflow_artifacts()
        if trial.rank > 0:
            return result
        result = library_reports.finish(result)
    if ray_reports.metric_names:
        curve.names.by_source["Ray's report"].update(ray_reports.metric_names)
    if curve.names.by_source:
        _require_objective(trial.context, result, curve)
    return result


def _run_objective(objective: UserFunction, params: dict[str, Any], trial: Trial, trust: Trust) -> object:
    """Call an Optuna objective, and return its result. What it gives to libraries is only logged."""
    from orchestrator.recipes.function.optuna.run import call_objective

    library_reports = LibraryReports(trial, trust, seems_to_report=True, seems_to_return=True)
    library_reports.curve.prefer_own_reports()
    try:
        with library_reports.listening():
            result = call_objective(objective, params, trial)
    finally:
        _remove_mlflow_artifacts()
    return result


def _remove_mlflow_artifacts() -> None:
    """Delete the copies of artifacts in MLflow's scratch folder. The trial has copies of its own."""
    for path in list(MLFLOW_FOLDER.glob("**/artifacts/*")):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _require_objective(context: TrialContext, result: object, curve: CurveBuilder) -> None:
    """Raise NoObjective, with the names of the metrics that were seen, if the trial has ended without a score."""
    if context.position.reports or context.reporter.stopped or not context.judging.objectives:
        return
    if metrics_from_result(result, context.judging.objectives):
        return
    objective = (curve.missing_objectives() or context.judging.objectives)[0]
    message = f"The trial {curve.names.explain_missing(objective)}"
    if result is not None:
        message += f" It returned {describe_result(result)}."
    raise NoObjective(message)


def _call(
    function: UserFunction, takes: Takes, params: dict[str, Any], trial: Trial, ray_reports: RayReports
) -> object:
    """Call the function in the way that its kind needs, and return its result. An exit with status 0 is no error."""
    try:
        if _is_hydra_app(function):
            _call_hydra_app(function, params, trial)
            return None
        if takes is Takes.PARAMS_AND_TRIAL:
            result = function(params, trial)
        elif takes is Takes.PARAMS_AND_NONE:
            result = function(params, None)
        elif takes is Takes.PARAMS:
            result = function(params)
        else:
            result = function()
        if not inspect.isgenerator(result):
            return result
        for yielded in result:  # Tune takes each as a report
            ray_reports.report(metrics_from_result(yielded, trial.context.judging.objectives) or {})
    except SystemExit as system_exit:
        if system_exit.code not in (0, None):
            raise
    return None


def _is_hydra_app(function: UserFunction) -> bool:
    """Tell whether the function is the wrapper that `@hydra.main` makes."""
    return getattr(function, "__globals__", {}).get("__name__") == "hydra.main"


def _call_hydra_app(function: UserFunction, params: dict[str, Any], trial: Trial) -> None:
    """Run a Hydra app with the params as overrides on its command line. A tap on Hydra reads its return value."""
    spelling = arguments.Spelling(nulls=True, restores_dots=True)
    overrides = {"hydra.run.dir": str(trial.folder), "hydra.mode": "RUN"}
    overrides |= arguments.named(params, groups=(), spelling=spelling)
    sys.argv[1:] = arguments.option_words(overrides, "hydra", spelling)
    os.environ["HYDRA_MAIN_MODULE"] = "__main__"  # so that Hydra looks for its config beside the function's file
    os.environ["HYDRA_FULL_ERROR"] = "1"
    function()


@functools.cache
def _guess_how_it_scores(reference: str) -> tuple[bool, bool]:
    """Guess from its source whether the named function reports its score, and whether it returns one.

    A wrong guess only keeps a scheduler from stopping the first trials early. Later ones expect the series that those
    have used.
    """
    function = usercode.load(reference)
    if _is_hydra_app(function):
        return False, False
    try:
        source = inspect.getsource(function)
        definition = ast.parse(textwrap.dedent(source)).body[0]
    except (OSError, TypeError, SyntaxError):
        return False, False
    return bool(CALL_TO_REPORT.search(source)), _returns_a_value(definition)


def _returns_a_value(definition: ast.AST) -> bool:
    """Tell whether a function has a `return` with a value, outside the functions and classes nested in it."""
    unvisited = list(ast.iter_child_nodes(definition))
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, ast.Return) and node.value:
            return True
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            unvisited.extend(ast.iter_child_nodes(node))
    return False
