"""Holds the workers' part of `sweep doctor`: a callback for a small GPT, which logs each check that has passed."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.errors import TrialError
from orchestrator.training.callbacks import Callback
from orchestrator.training.protocols import TrainerView
from orchestrator.training.state import TrainingState
from orchestrator.training.strategies import unsharded
from orchestrator.trial.trial import Trial

ALL_REDUCE_SIZE = 2**20  # enough values that NCCL sends them the way that it will send gradients


class Checkup(Callback):
    """Checks that the workers can talk, that training changes the weights, and that a checkpoint restores them."""

    def before_train(self, trainer: TrainerView) -> None:
        trainer.trial.log({"doctor/workers": 1}, step=0)
        _check_all_reduce(trainer.trial)
        trainer.trial.log({"doctor/collective": 1}, step=0)
        self.trainer = trainer
        self.initial_checksums = _weight_checksums(trainer)

    def after_step(self, trainer: TrainerView) -> None:
        if trainer.step != trainer.total_steps // 2:
            return
        if _weight_checksums(trainer) == self.initial_checksums:
            raise TrialError("Training left the weights as they were.")
        trainer.trial.log({"doctor/step": 1}, step=trainer.step)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": _weight_checksums(self.trainer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved_checksums = state["weights"]

    def after_load(self, trainer: TrainerView, folder: Path) -> None:
        if _weight_checksums(trainer) != self.saved_checksums:
            raise TrialError("The weights that came back are not those that were saved.")
        trainer.trial.log({"doctor/checkpoint": 1}, step=trainer.step)


def _check_all_reduce(trial: Trial) -> None:
    """Raise TrialError unless the numbers 1 to n, one from each of the n workers, add up as they should."""
    values = torch.full((ALL_REDUCE_SIZE,), trial.rank + 1.0, device=trial.device)
    dist.all_reduce(values)
    expected = trial.world_size * (trial.world_size + 1) / 2
    if values.cpu().unique().tolist() != [expected]:
        raise TrialError("A sum over the workers came out wrong.")


def _weight_checksums(trainer: TrainerView) -> list[float]:
    """Return the sum of the absolute values in each of the model's tensors."""
    assert isinstance(trainer, TrainingState)  # the strategy is no part of the view that users' callbacks have
    return [unsharded(tensor).cpu().double().abs().sum().item() for tensor in trainer.strategy.tensors().values()]
