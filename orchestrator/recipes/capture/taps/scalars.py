"""TensorBoard's writers. Values are taken from the call, since the file has them later, and in single precision."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from .wrapping import metrics, watch

# One tag is often written by a writer for each phase, in folders of these names.
FOLDERS = {"train": "train", "training": "train", "test": "test"}
FOLDERS.update(dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"))


def _event(folder: Any, values: dict[str, Any], step: Any) -> dict[str, Any]:
    phase = FOLDERS.get(os.path.basename(os.path.normpath(str(folder))).lower(), "")
    return metrics("tensorboard", values, step, phase=phase)


def summary_writer(module: Any) -> None:
    def one(self: Any, tag: str, scalar_value: Any, global_step: Any, **_: Any) -> Iterator[dict[str, Any]]:
        folder = getattr(self, "log_dir", None) or getattr(self, "logdir", "")
        if not summing_up:
            yield _event(folder, {tag: scalar_value}, global_step)

    def several(main_tag: str, tag_scalar_dict: Any, global_step: Any, **_: Any) -> Iterator[dict[str, Any]]:
        yield _event("", {main_tag: tag_scalar_dict}, global_step)

    def begin_summary(**_: Any) -> list[dict[str, Any]]:
        summing_up.append(True)
        return []

    def end_summary(metric_dict: Any, **_: Any) -> Iterator[dict[str, Any]]:
        """It counts only where no curve has these names."""
        summing_up.clear()
        yield metrics("tensorboard", metric_dict or {}, other_run=True)

    summing_up: list[bool] = []
    watch(module.SummaryWriter, "add_scalar", one)
    watch(module.SummaryWriter, "add_scalars", several)
    watch(module.SummaryWriter, "add_hparams", begin_summary, before=True)
    watch(module.SummaryWriter, "add_hparams", end_summary)


def plain_writer(module: Any) -> None:
    watch(module.Writer, "add_scalar", lambda tag, data, step, **_: [_event("", {tag: data}, step)])


def tensorflow_writers(module: Any) -> None:
    """A writer does not keep its folder's name."""

    def created(logdir: Any, result: Any, **_: Any) -> Iterator[dict[str, Any]]:
        result.sweep_folder = str(logdir)
        yield from ()

    watch(module, "create_file_writer_v2", created)


def tensorflow(module: Any) -> None:
    def scalar(name: str, data: Any, step: Any, **_: Any) -> Iterator[dict[str, Any]]:
        state = module.tf.summary.experimental
        summaries = sys.modules["tensorflow.python.ops.summary_ops_v2"]._summary_state
        if module.tf.executing_eagerly() and summaries.writer:
            folder = getattr(summaries.writer, "sweep_folder", "")
            yield _event(folder, {name: data}, state.get_step() if step is None else step)

    watch(module, "scalar", scalar)
