"""The workers' part of `sweep doctor`: a callback for a small GPT, which logs each check that has passed."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.errors import TrialError
from orchestrator.training.callbacks import Callback
from orchestrator.training.strategies import whole
from orchestrator.training.trainer import Trainer

VALUES = 2**20  # enough that NCCL takes the way that gradients will


def _fingerprint(trainer: Trainer) -> list[float]:
    return [whole(tensor).cpu().double().abs().sum().item() for tensor in trainer.strategy.tensors().values()]


class Checkup(Callback):
    def before_train(self, trainer: Trainer) -> None:
        trial = trainer.trial
        trial.log({"doctor/workers": 1}, step=0)
        values = torch.full((VALUES,), trial.rank + 1.0, device=trial.device)
        dist.all_reduce(values)
        if values.cpu().unique().tolist() != [trial.world_size * (trial.world_size + 1) / 2]:
            raise TrialError("A sum over the workers came out wrong.")
        trial.log({"doctor/collective": 1}, step=0)
        self.trainer, self.first = trainer, _fingerprint(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step == trainer.total_steps // 2:
            if _fingerprint(trainer) == self.first:
                raise TrialError("Training left the weights as they were.")
            trainer.trial.log({"doctor/step": 1}, step=trainer.step)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": _fingerprint(self.trainer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state["weights"]

    def after_load(self, trainer: Trainer, folder: Path) -> None:
        if _fingerprint(trainer) != self.saved:
            raise TrialError("The weights that came back are not those that were saved.")
        trainer.trial.log({"doctor/checkpoint": 1}, step=trainer.step)
