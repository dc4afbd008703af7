"""Lets users hook into the built-in recipes' training loop."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.core import usercode
from orchestrator.core.errors import TrialError

if TYPE_CHECKING:  # `orchestrator.Callback` can be imported without torch
    from orchestrator.training.protocols import TrainerView
    from orchestrator.training.sections.train import Train


class Callback:
    """Hooks into training. Override the hooks that you need, and name the class under `train.callbacks`.

    Hooks run on every rank, by descending `priority` and then in the order of the spec. The trainer
    has `step`, `epoch`, `total_steps`, `model`, `optimizer`, `config` and `trial`, and the methods
    `record(name, value, reduce)` and `cancel(reason)`.
    """

    priority = 0

    def before_train(self, trainer: "TrainerView") -> None:
        """Run before training starts, and after a checkpoint has been loaded if there is one."""

    def before_epoch(self, trainer: "TrainerView") -> None:
        """Run before an epoch's first step, and before the first step after a resume."""

    def before_step(self, trainer: "TrainerView") -> None:
        """Run before each step. `trainer.step` is the step that is about to be made."""

    def before_update(self, trainer: "TrainerView") -> None:
        """Run before the optimizer's update, when the gradients are complete, unscaled and clipped."""

    def after_step(self, trainer: "TrainerView") -> None:
        """Run after each step, even one that was skipped."""

    def after_epoch(self, trainer: "TrainerView") -> None:
        """Run after an epoch's last step, and after the run's last step."""

    def after_train(self, trainer: "TrainerView") -> None:
        """Run when training has reached its end, but not when the trial is paused or pruned."""

    def on_metrics(self, trainer: "TrainerView", step: int, metrics: dict[str, float]) -> None:
        """Receive a step's metrics, reduced over the workers, in order of steps.

        Training metrics arrive on the bookkeeping thread.
        """

    def after_save(self, trainer: "TrainerView", folder: Path) -> None:
        """Run when this rank has written its part of a checkpoint to resume from. Files added to `folder` join it."""

    def after_load(self, trainer: "TrainerView", folder: Path) -> None:
        """Run when the checkpoint in `folder` has been loaded."""

    def on_error(self, trainer: "TrainerView", error: Exception) -> None:
        """Run when training has raised an error, which is raised again afterwards."""

    def close(self, trainer: "TrainerView") -> None:
        """Run last, however training has ended."""

    def state_dict(self) -> dict[str, Any]:
        """Return what to save with each checkpoint. It may hold tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned when the checkpoint was saved."""


def build_callbacks(options: "Train") -> dict[str, Callback]:
    """Return the callbacks of `train.callbacks` by name, in the order in which their hooks run."""
    callbacks: dict[str, Callback] = {}
    for name, definition in options.callbacks.items():
        callback_class = usercode.load(definition.target)
        if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
            raise TrialError(
                f"train.callbacks.{name}: {definition.target} must be a subclass of orchestrator.Callback."
            )
        callback = callback_class(**definition.args)
        if definition.priority is not None:
            callback.priority = definition.priority
        callbacks[name] = callback
    names_by_priority = sorted(callbacks, key=lambda name: -callbacks[name].priority)
    return {name: callbacks[name] for name in names_by_priority}


def unsaved_state(callbacks: dict[str, Callback]) -> list[str]:
    """Return a snapshot of the attributes of each callback that restores nothing from a checkpoint.

    The trainer compares two snapshots. If they differ, a callback has gathered state that checkpoints lack, so another
    trial that started from this trial's checkpoint would not train as this trial does.
    """
    return [repr(vars(callback)) for callback in callbacks.values() if not _restores_state(callback)]


def _restores_state(callback: Callback) -> bool:
    """Tell whether a callback overrides one of the two hooks by which it could carry state over a checkpoint."""
    callback_class = type(callback)
    return callback_class.state_dict is not Callback.state_dict or callback_class.after_load is not Callback.after_load
