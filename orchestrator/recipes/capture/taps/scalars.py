"""Taps TensorBoard's writers. Values are taken from the call, since the file has them later and in single precision."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .wrapping import metrics_event, watch

if TYPE_CHECKING:
    from .events import Event

# One tag is often written by a writer for each phase, in folders of these names.
PHASE_BY_FOLDER = {
    "train": "train",
    "training": "train",
    "test": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "eval": "val",
    "dev": "val",
}


def _scalars_event(values: Mapping[str, object], step: object, folder: object = "") -> Event:
    """Return the event for some scalars, in the phase that their writer's folder is named after."""
    folder_name = os.path.basename(os.path.normpath(str(folder)))
    phase = PHASE_BY_FOLDER.get(folder_name.lower(), "")
    return metrics_event("tensorboard", values, step, phase=phase, run=str(folder))


def tap_summary_writer(module: ModuleType) -> None:
    """Tap the SummaryWriter of torch or of tensorboardX."""
    is_in_add_hparams = False  # which calls add_scalar for each of its metrics

    def on_scalar(self: object, tag: str, scalar_value: object, global_step: object, **_: object) -> Iterator[Event]:
        folder = getattr(self, "log_dir", None) or getattr(self, "logdir", "")
        if not is_in_add_hparams:
            yield _scalars_event({tag: scalar_value}, global_step, folder)

    def on_scalars(main_tag: str, tag_scalar_dict: object, global_step: object, **_: object) -> Iterator[Event]:
        yield _scalars_event({main_tag: tag_scalar_dict}, global_step)

    def before_hparams(**_: object) -> None:
        nonlocal is_in_add_hparams
        is_in_add_hparams = True

    def after_hparams(metric_dict: Mapping[str, object] | None, **_: object) -> Iterator[Event]:
        nonlocal is_in_add_hparams
        is_in_add_hparams = False
        # These are marked as another run's, which is trusted least, so that they do not replace a curve of that name.
        yield metrics_event("tensorboard", metric_dict or {}, other_run=True)

    watch(module.SummaryWriter, "add_scalar", on_scalar)
    watch(module.SummaryWriter, "add_scalars", on_scalars)
    watch(module.SummaryWriter, "add_hparams", before_hparams, before=True)
    watch(module.SummaryWriter, "add_hparams", after_hparams)


def tap_plain_writer(module: ModuleType) -> None:
    """Tap the Writer of the tensorboard package itself."""

    def on_scalar(tag: str, data: object, step: object, **_: object) -> Iterator[Event]:
        yield _scalars_event({tag: data}, step)

    watch(module.Writer, "add_scalar", on_scalar)


def tap_tensorflow_writers(module: ModuleType) -> None:
    """Have each of TensorFlow's writers remember its folder, which it otherwise does not keep."""

    def on_create(logdir: object, result: Any, **_: object) -> None:
        result.sweep_folder = str(logdir)

    watch(module, "create_file_writer_v2", on_create)


def tap_tensorflow_scalars(module: ModuleType) -> None:
    """Tap tf.summary.scalar, for the calls that run eagerly and have a writer."""

    def on_scalar(name: str, data: object, step: object, **_: object) -> Iterator[Event]:
        writer = sys.modules["tensorflow.python.ops.summary_ops_v2"]._summary_state.writer
        if module.tf.executing_eagerly() and writer:
            if step is None:
                step = module.tf.summary.experimental.get_step()
            yield _scalars_event({name: data}, step, folder=getattr(writer, "sweep_folder", ""))

    watch(module, "scalar", on_scalar)
