"""Gives a function its fold in the environment, and stops the sweep if the function never asks for it."""

import contextlib
import os
from collections.abc import Iterator

from orchestrator.core.errors import UnusableParam
from orchestrator.recipes import placeholders
from orchestrator.recipes.function.config import Config
from orchestrator.trial.folds import FOLD_VARIABLE, FOLDS_VARIABLE, asks_for_fold
from orchestrator.trial.trial import Trial

UNUSED_FOLD = (
    "folds: every fold would run alike, since the function ended without reading its own. Hold out the rows of "
    "`trial.fold`, from 0 to `trial.folds` - 1. Or put this line in the spec, and read that param:\n"
    f'  params.fold: "{placeholders.FOLD}"'
)


@contextlib.contextmanager
def requiring_use_of_fold(config: Config, trial: Trial) -> Iterator[None]:
    """Under `folds`, raise UnusableParam on rank 0 if the function in the block ends without having been given its own.

    The variables are set only now, since what the function's file reads at its import would stay for later trials.
    """
    context = trial.context
    task = context.task
    if task.fold is None:
        yield
        return
    os.environ[FOLD_VARIABLE] = str(task.fold)
    os.environ[FOLDS_VARIABLE] = str(task.folds)
    with context.inputs.reads.collecting() as accesses:
        yield
    is_in_params = task.refers_to_fold or "fold" in placeholders.names_in_params(config.params)
    if trial.rank == 0 and not context.reporter.stopped and not is_in_params and not asks_for_fold(accesses):
        raise UnusableParam(UNUSED_FOLD)
