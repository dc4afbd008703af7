"""Training loops that say when they evaluate, save and go on, so that weights can be tied to a report exactly."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from . import listener
from .wrapping import metrics, watch

PHASES = {"train": "train", "validate": "val", "test": "test"}


class _Loop:
    """After an evaluation a loop may save. `settled` is sent just before it trains on, or ends."""

    def __init__(self) -> None:
        self.evaluated: int | None = None
        self.saves: list[tuple[int, str]] = []
        self.training = False

    def logged(self, source: str, values: Mapping[str, Any], step: int, phase: str = "") -> dict[str, Any]:
        event = metrics(source, values, step, phase=phase)
        if self.training and any(name in event["values"] for name in listener.objectives):
            self.evaluated, event["settles"] = step, source in listener.sources
        return event

    def settle(self, last: bool = False) -> Iterator[dict[str, Any]]:
        step, saves, self.evaluated, self.saves = self.evaluated, self.saves, None, []
        if step is not None:
            saved = next((path for at, path in saves if at == step and os.path.exists(path)), None)
            yield {"kind": "settled", "saved": saved and os.path.abspath(saved), "last": last}


_loops: weakref.WeakKeyDictionary[Any, _Loop] = weakref.WeakKeyDictionary()


def _loop(owner: Any) -> _Loop:
    return _loops.get(owner) or _loops.setdefault(owner, _Loop())


def is_training() -> bool:
    return any(loop.training for loop in _loops.values())


def transformers_trainer(module: Any) -> None:
    def called(self: Any, event: str, args: Any, state: Any, kwargs: Any, **_: Any) -> Iterator[dict[str, Any]]:
        loop, step = _loop(self), state.global_step
        if not state.is_world_process_zero:
            return
        if event == "on_log":
            yield loop.logged("trainer", kwargs["logs"], step)
        elif event == "on_save":
            loop.saves.append((step, os.path.join(args.output_dir, f"checkpoint-{step}")))
        elif event in ("on_train_begin", "on_epoch_begin", "on_step_begin", "on_train_end"):
            loop.training = event != "on_train_end"
            yield from loop.settle(last=not loop.training)

    watch(module.CallbackHandler, "call_event", called, before=True)


def lightning_trainer(module: Any) -> None:
    """No callback sees which values are new, so they are taken where Lightning hands them to its loggers."""

    def logged(trainer: Any, values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        if values and trainer.is_global_zero and (phase := PHASES.get(trainer.state.stage.value)):
            yield _loop(trainer).logged("lightning", values, trainer.global_step, phase)

    def after_step(self: Any, metrics: Any, **_: Any) -> Iterator[dict[str, Any]]:
        if self.trainer.training and self._first_loop_iter is not None:
            yield from logged(self.trainer, metrics)

    def after_epoch(self: Any, **_: Any) -> Iterator[dict[str, Any]]:
        """Those for callbacks also hold what was logged with `logger=False`."""
        if not self.trainer.sanity_checking:
            yield from logged(self.trainer, self.metrics["callback"])

    def saved(self: Any, filepath: Any, **_: Any) -> Iterator[dict[str, Any]]:
        if "Async" not in type(self.strategy.checkpoint_io).__name__:
            _loop(self).saves.append((self.global_step, os.fspath(filepath)))
        yield from ()

    def hooked(trainer: Any, hook_name: str, **_: Any) -> Iterator[dict[str, Any]]:
        if hook_name in ("on_fit_start", "on_train_epoch_start", "on_train_batch_start", "on_fit_end"):
            (loop := _loop(trainer)).training = hook_name != "on_fit_end"
            yield from loop.settle(last=not loop.training)

    package = module.__name__.rpartition(".")[0]
    connector = sys.modules[f"{package}.connectors.logger_connector.logger_connector"]._LoggerConnector
    watch(connector, "log_metrics", after_step, before=True)
    watch(connector, "log_eval_end_metrics", after_epoch, before=True)
    watch(connector, "update_train_epoch_metrics", after_epoch, before=True)
    watch(module.Trainer, "save_checkpoint", saved)
    watch(sys.modules[f"{package}.call"], "_call_callback_hooks", hooked, before=True)


def fabric(module: Any) -> None:
    def logged(self: Any, step: Any, **given: Any) -> Iterator[dict[str, Any]]:
        if self.is_global_zero:
            yield metrics("lightning", given["metrics"], step)

    watch(module.Fabric, "log_dict", logged, before=True)
