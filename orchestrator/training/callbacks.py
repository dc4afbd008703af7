"""Hooks into the built-in recipes' training loop."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.core import usercode
from orchestrator.core.errors import TrialError

if TYPE_CHECKING:
    from orchestrator.training.config import Train
    from orchestrator.training.trainer import Trainer


class Callback:
    """Override the hooks that you need, and name the class under `train.callbacks`.

    Hooks run on every rank, by descending `priority` and then in the order of the spec. The trainer
    has `step`, `epoch`, `total_steps`, `model`, `optimizer`, `config` and `trial`, and the methods
    `record(name, value, reduce)` and `cancel(reason)`.
    """

    priority = 0

    def before_train(self, trainer: "Trainer") -> None:
        """After a checkpoint has been loaded, if there is one."""

    def before_epoch(self, trainer: "Trainer") -> None:
        """Before an epoch's first step, and before the first step after a resume."""

    def before_step(self, trainer: "Trainer") -> None:
        """`trainer.step` is the step about to be made."""

    def before_update(self, trainer: "Trainer") -> None:
        """The gradients are complete, unscaled and clipped."""

    def after_step(self, trainer: "Trainer") -> None:
        """Also after a step that was skipped."""

    def after_epoch(self, trainer: "Trainer") -> None:
        """After an epoch's last step, and after the run's."""

    def after_train(self, trainer: "Trainer") -> None:
        """When the run has reached its end, and not when it is paused or pruned."""

    def on_metrics(self, trainer: "Trainer", step: int, metrics: dict[str, float]) -> None:
        """Reduced over the workers, in order of steps. Training metrics arrive on the bookkeeping thread."""

    def after_save(self, trainer: "Trainer", folder: Path) -> None:
        """This rank has written its part of a checkpoint to resume from. Files added to `folder` join it."""

    def after_load(self, trainer: "Trainer", folder: Path) -> None:
        pass

    def on_error(self, trainer: "Trainer", error: Exception) -> None:
        pass

    def close(self, trainer: "Trainer") -> None:
        """Always, and last."""

    def state_dict(self) -> dict[str, Any]:
        """Saved with each checkpoint. It may hold tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def build_callbacks(options: "Train") -> dict[str, Callback]:
    built = {}
    for name, definition in options.callbacks.items():
        kind = usercode.load(definition.target)
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            raise TrialError(
                f"train.callbacks.{name}: {definition.target} must be a subclass of orchestrator.Callback."
            )
        built[name] = kind(**definition.args)
        if definition.priority is not None:
            built[name].priority = definition.priority
    return dict(sorted(built.items(), key=lambda item: -item[1].priority))


def unsaved_state(callbacks: dict[str, Callback]) -> list[str]:
    """Of those that put nothing into a checkpoint. Once it changes, a branch would not be the same trial."""
    return [
        repr(vars(callback))
        for callback in callbacks.values()
        if type(callback).state_dict is Callback.state_dict and type(callback).after_load is Callback.after_load
    ]
