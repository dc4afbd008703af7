"""Says what callbacks and evaluations may use of the trainer, so that they need not import it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import nn

from orchestrator.training.config import TrainingConfig
from orchestrator.training.examples import Examples, Measure
from orchestrator.training.peers import Peers
from orchestrator.training.sections.train import Train
from orchestrator.trial.trial import Trial


class TrainerView(Protocol):
    """The part of the trainer that is public to users' callbacks."""

    total_steps: int
    model: nn.Module
    optimizer: torch.optim.Optimizer
    config: TrainingConfig
    trial: Trial

    @property
    def step(self) -> int:
        """The step that is being made or was made last, from 1. It is 0 before the first."""

    @property
    def epoch(self) -> int:
        """The epoch that the current step is in, from 1."""

    def record(self, name: str, value: torch.Tensor | float, reduce: str = "mean") -> None:
        """Log a value for this step. The workers' values are reduced by `mean`, `sum`, `max` or `l2`."""

    def cancel(self, reason: str) -> None:
        """Ask all ranks to evaluate, save and end the trial as cancelled at the next check. Any rank may call this."""


class Autocasting(Protocol):
    """The part of a strategy that an evaluation needs to call the model itself."""

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context in which the model runs in the trial's precision."""


class EvaluationContext(Protocol):
    """The part of the trainer that a task's evaluation and the evaluators use."""

    model: nn.Module
    options: Train
    trial: Trial
    peers: Peers

    @property
    def step(self) -> int:
        """The step that was made last, or 0 before the first."""

    @property
    def strategy(self) -> Autocasting:
        """The strategy by which the workers share the model."""

    def predict(self, examples: Examples, measure: Measure, order: Sequence[int] | None = None) -> torch.Tensor:
        """Run the model on each example exactly once, and return the row that `measure` gives for each.

        Every rank must call this, and each gets all rows, in the examples' own order. `order` is the order in which
        to run them, which lets examples of similar length share a batch.
        """
