"""Loads a trial's stored weights into its model, so that a recipe can score them on `data.test`."""

import os
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from orchestrator.training.checkpoints.loading import load_own_weights
from orchestrator.training.config import TrainingConfig
from orchestrator.training.protocols import EvaluationContext
from orchestrator.training.state import TrainingState
from orchestrator.training.task import Task
from orchestrator.training.trainer import run_on_device
from orchestrator.trial.randomness import separate_randomness
from orchestrator.trial.trial import Trial

Scores = TypeVar("Scores")


class UnloggedTrial(Trial):
    """A trial whose logs and artifacts go nowhere. Those of a test would be taken for those of the training run."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial.context, trial.device)

    def log(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        pass

    def log_artifact(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        pass


def score_weights(
    config: TrainingConfig, task: Task, trial: UnloggedTrial, score: Callable[[EvaluationContext], Scores]
) -> Scores:
    """Return what `score` gives for the task's model with the weights in `trial.checkpoint`. Every rank calls this."""

    def load_and_score(state: TrainingState) -> Scores:
        assert trial.checkpoint
        load_own_weights(state, trial.checkpoint)
        state.model.eval()
        with torch.no_grad(), separate_randomness(trial.seed):
            return score(state)

    without_callbacks = config.model_copy(update={"train": config.train.model_copy(update={"callbacks": {}})})
    return run_on_device(without_callbacks, task, trial, TrainingState, load_and_score)
