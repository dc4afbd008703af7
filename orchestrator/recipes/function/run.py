import ast
import contextlib
import copy
import functools
import inspect
import os
import re
import shutil
import sys
import tempfile
import textwrap
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.core import usercode
from orchestrator.core.errors import NoObjective, TrialError
from orchestrator.recipes import placeholders
from orchestrator.recipes.capture import taps, tracked
from orchestrator.recipes.capture.readings import Trust
from orchestrator.recipes.function.config import Config
from orchestrator.recipes.function.listening import LibraryReports
from orchestrator.recipes.function.ray_reports import RayReports
from orchestrator.recipes.script import arguments
from orchestrator.trial.metrics import describe_result, metrics_from_result
from orchestrator.trial.trial import Trial

MLFLOW_FOLDER = Path(tempfile.gettempdir(), f"sweep-mlruns-{uuid.uuid4().hex}")  # MLflow makes it, if it is used
REPORTS = re.compile(r"\breport\(|Report\w*Callback")


def load(config: Config) -> Callable[..., Any]:
    """The worker calls this before it seeds, so that an import costs no trial its random numbers."""
    os.environ.update(tracked.mlflow_variables(MLFLOW_FOLDER, config.metrics.sources))
    taps.install()
    function: Callable[..., Any] = usercode.load(config.function)
    if inspect.isclass(function) and any(base.__name__ == "Trainable" for base in function.__mro__):
        raise TrialError(f"{config.function} is a Trainable class. Name a function that calls tune.report instead.")
    if inspect.iscoroutinefunction(function) or (inspect.isgeneratorfunction(function) and _takes(function, 2)):
        raise TrialError(f"{config.function} must be a plain function. Call trial.report in place of yield or await.")
    return function


def load_for_worker(config: Config) -> None:
    """Import the user's function as if its file had been started, so that code which parses `sys.argv` works."""
    sys.argv = [config.function.rpartition(":")[0]]
    load(config)


def run(config: Config, trial: Trial) -> Any:
    function = load(config)
    libraries = LibraryReports(trial, Trust(config.metrics.sources), _scores_itself(config.function))
    ray = RayReports(trial, config.stop)
    params = copy.deepcopy(config.params)
    params = placeholders.in_params(params, placeholders.of(trial)) if placeholders.is_in(params) else params
    try:
        with libraries.listening(), ray.listening():
            result = _call(function, params, trial, ray)
    finally:
        for copies in list(MLFLOW_FOLDER.glob("**/artifacts/*")):
            shutil.rmtree(copies, ignore_errors=True) if copies.is_dir() else copies.unlink(missing_ok=True)
    if trial.rank > 0:
        return result
    choice = libraries.curve.choice
    if choice.names:
        result = libraries.finish(result)
    if ray.names:
        choice.names["Ray's report"].update(ray.names)
    if choice.names and not (
        trial.context.position.reports
        or trial.context.reporter.stopped
        or metrics_from_result(result, trial.context.judging.objectives)
    ):
        raise NoObjective(
            f"The trial {choice.missing()}" + f" It returned {describe_result(result)}." * (result is not None)
        )
    return result


def _call(function: Callable[..., Any], params: dict[str, Any], trial: Trial, ray: RayReports) -> Any:
    try:
        if _is_hydra_app(function):
            return _call_hydra_app(function, params, trial)
        result = function(*(params, trial)[: next((count for count in (2, 1) if _takes(function, count)), 0)])
        if not inspect.isgenerator(result):
            return result
        for metrics in result:  # as Tune takes them
            ray.report(metrics_from_result(metrics, trial.context.judging.objectives) or {})
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            raise
    return None


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _is_hydra_app(function: Callable[..., Any]) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == "hydra.main"


def _call_hydra_app(function: Callable[..., Any], params: dict[str, Any], trial: Trial) -> None:
    """It composes its config from the command line. Its return value comes through the tap."""
    spelling = arguments.Spelling(nulls=True, dots=True)
    own = {"hydra.run.dir": str(trial.folder), "hydra.mode": "RUN"}
    sys.argv[1:] = arguments.words(own | arguments.named(params, (), spelling), "hydra", spelling)
    os.environ.update(HYDRA_MAIN_MODULE="__main__", HYDRA_FULL_ERROR="1")  # its config lies beside its file
    function()


@functools.cache
def _scores_itself(reference: str) -> bool:
    """Whether it seems to report or return its score. A wrong guess costs only the first trials' early stopping."""
    if _is_hydra_app(function := usercode.load(reference)):
        return False
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        source = inspect.getsource(function)
        nodes = list(ast.iter_child_nodes(ast.parse(textwrap.dedent(source)).body[0]))
        for node in nodes:
            if isinstance(node, ast.Return) and node.value:
                return True
            nodes += [] if isinstance(node, ast.FunctionDef | ast.ClassDef) else ast.iter_child_nodes(node)
        return bool(REPORTS.search(source))
    return False
