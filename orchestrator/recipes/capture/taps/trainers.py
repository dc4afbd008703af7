"""Taps the training loops that say when they evaluate, save and go on, so that weights are tied to a report exactly."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import listener
from .wrapping import metrics_event, watch

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

    from .events import Event

PHASE_BY_LIGHTNING_STAGE = {"train": "train", "validate": "val", "test": "test"}


class _Loop:
    """The state of one training loop.

    After an evaluation the loop may save. It "settles" when it trains on or ends, since no more saves can then follow
    for that evaluation.
    """

    def __init__(self) -> None:
        self.is_training = False
        self.saves: list[tuple[int, str]] = []  # the step and the path of each since the loop last settled
        self._evaluated_step: int | None = None
        self.validation_data: int | None = None  # the identity of the data set that the trainer was made with
        self.is_testing = False  # it evaluates other data than that, outside the training

    def log(self, source: str, values: Mapping[str, object], step: int, phase: str = "") -> Event:
        """Return the event for logged values. If they are an evaluation during training, `settle` will follow up."""
        event = metrics_event(source, values, step, phase=phase)
        if self.is_training and any(name in event["values"] for name in listener.objectives):
            self._evaluated_step = step
            event["settles"] = source in listener.sources
        return event

    def settle(self) -> Iterator[Event]:
        """Yield the event that says what was saved for the latest evaluation, if there has been a new one.

        The saves so far are forgotten in any case.
        """
        step = self._evaluated_step
        saves = self.saves
        self._evaluated_step = None
        self.saves = []
        if step is None:
            return
        paths = (os.path.abspath(path) for saved_step, path in saves if saved_step == step and os.path.exists(path))
        yield {"kind": "settled", "saved": next(paths, None), "last": not self.is_training}


_loops: weakref.WeakKeyDictionary[object, _Loop] = weakref.WeakKeyDictionary()


def _loop_of(trainer: object) -> _Loop:
    if trainer not in _loops:
        _loops[trainer] = _Loop()
    return _loops[trainer]


def is_training() -> bool:
    """Tell whether any tapped training loop is running."""
    return any(loop.is_training for loop in _loops.values())


def tap_transformers_trainer(module: ModuleType) -> None:
    """Tap the events that the Trainer of transformers sends to its callbacks."""

    def on_event(
        self: object, event: str, args: TrainingArguments, state: TrainerState, kwargs: Any, **_: object
    ) -> Iterator[Event]:
        loop = _loop_of(self)
        step = state.global_step
        if not state.is_world_process_zero:
            return
        if event == "on_log":
            yield loop.log("trainer", kwargs["logs"], step, "test" if loop.is_testing and not loop.is_training else "")
        elif event == "on_save":
            loop.saves.append((step, os.path.join(args.output_dir, f"checkpoint-{step}")))
        elif event in ("on_train_begin", "on_epoch_begin", "on_step_begin", "on_train_end"):
            loop.is_training = event != "on_train_end"
            yield from loop.settle()

    watch(module.CallbackHandler, "call_event", on_event, before=True)


def tap_transformers_data(module: ModuleType) -> None:
    """Note when the Trainer of transformers evaluates other data than its own, whose metrics have the same names."""

    def on_data(self: Any, eval_dataset: object, **_: object) -> None:
        loop = _loop_of(self.callback_handler)
        if loop.validation_data is None and self.eval_dataset is not None:
            loop.validation_data = id(self.eval_dataset)
        if isinstance(eval_dataset, str):  # one of several data sets, whose metrics get its name
            loop.is_testing = False
        else:
            data = self.eval_dataset if eval_dataset is None else eval_dataset
            loop.is_testing = loop.validation_data not in (None, id(data))

    watch(module.Trainer, "get_eval_dataloader", on_data, before=True)


def tap_lightning_trainer(module: ModuleType) -> None:
    """Tap Lightning's Trainer where it hands values to its loggers, since no callback sees which values are new."""

    def log(trainer: Any, values: Mapping[str, object]) -> Iterator[Event]:
        if not values or not trainer.is_global_zero:
            return
        phase = PHASE_BY_LIGHTNING_STAGE.get(trainer.state.stage.value)
        if phase:
            yield _loop_of(trainer).log("lightning", values, trainer.global_step, phase)

    def after_step(self: Any, metrics: Mapping[str, object], **_: object) -> Iterator[Event]:
        if self.trainer.training and self._first_loop_iter is not None:
            yield from log(self.trainer, metrics)

    def after_epoch(self: Any, **_: object) -> Iterator[Event]:
        if not self.trainer.sanity_checking:
            # The metrics for callbacks also hold what was logged with `logger=False`.
            yield from log(self.trainer, self.metrics["callback"])

    def after_save(self: Any, filepath: str | os.PathLike[str], **_: object) -> None:
        saves_in_background = "Async" in type(self.strategy.checkpoint_io).__name__
        if not saves_in_background:
            _loop_of(self).saves.append((self.global_step, os.fspath(filepath)))

    def on_hook(trainer: object, hook_name: str, **_: object) -> Iterator[Event]:
        if hook_name in ("on_fit_start", "on_train_epoch_start", "on_train_batch_start", "on_fit_end"):
            loop = _loop_of(trainer)
            loop.is_training = hook_name != "on_fit_end"
            yield from loop.settle()

    package = module.__name__.rpartition(".")[0]
    connector = sys.modules[f"{package}.connectors.logger_connector.logger_connector"]._LoggerConnector
    watch(connector, "log_metrics", after_step, before=True)
    watch(connector, "log_eval_end_metrics", after_epoch, before=True)
    watch(connector, "update_train_epoch_metrics", after_epoch, before=True)
    watch(module.Trainer, "save_checkpoint", after_save)
    watch(sys.modules[f"{package}.call"], "_call_callback_hooks", on_hook, before=True)


def tap_fabric(module: ModuleType) -> None:
    """Tap `log_dict` of Lightning Fabric."""

    def on_log(self: Any, metrics: Mapping[str, object], step: object, **_: object) -> Iterator[Event]:
        if self.is_global_zero:
            yield metrics_event("lightning", metrics, step)

    watch(module.Fabric, "log_dict", on_log, before=True)
