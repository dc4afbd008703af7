"""Runs one attempt of a function, between what its optimizers must be told and the storing of its final model."""

from orchestrator.recipes.capture import mutation
from orchestrator.recipes.function.config import Config
from orchestrator.recipes.function.final_save import keeping_final_model
from orchestrator.recipes.function.folds import requiring_use_of_fold
from orchestrator.recipes.function.run import run
from orchestrator.trial.trial import Trial


def run_attempt(config: Config, trial: Trial) -> object:
    """Call the user's function, and return what `run` does."""
    with mutation.announced(trial.context), keeping_final_model(trial), requiring_use_of_fold(config, trial):
        return run(config, trial)
