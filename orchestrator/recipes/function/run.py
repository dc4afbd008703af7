import copy
import inspect
from collections.abc import Callable
from typing import Any

from orchestrator.core import usercode
from orchestrator.core.errors import TrialError
from orchestrator.recipes.function.config import Config
from orchestrator.trial import Trial


def load(config: Config) -> Callable[..., Any]:
    """The worker calls this before it seeds, so that an import costs no trial its random numbers."""
    function: Callable[..., Any] = usercode.load(config.function)
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TrialError(f"{config.function} must be a plain function. Call trial.report in place of yield or await.")
    return function


def run(config: Config, trial: Trial) -> Any:
    function = load(config)
    arguments: tuple[Any, ...] = (copy.deepcopy(config.params), trial)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        arguments = arguments[:1]
    return function(*arguments)
