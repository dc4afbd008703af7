"""Taps a script's calls to torch.save, to tell the worker of each path and to keep a copy of the weights.

Other trials may write to the same path, so weights are also saved to a "spare" in the trial's own folder. The variable
SWEEP_SPARES names the folder for those, and is empty if none are wanted.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from . import channel, trainers
from .wrapping import watch

if TYPE_CHECKING:
    from .events import Event

MAX_ITEMS_SEARCHED = 100


def _holds_weights(value: object, depth: int = 2) -> bool:
    """Tell whether a value is or holds a module, or a `state_dict` of one. Tensors alone may be a cache of data."""
    # A state_dict differs from a plain container by its attribute `_metadata`.
    if isinstance(value, (Mapping, list, tuple)) and not hasattr(value, "_metadata"):
        items = list(value.values()) if isinstance(value, Mapping) else value
        return depth > 0 and any(_holds_weights(item, depth - 1) for item in items[:MAX_ITEMS_SEARCHED])
    return isinstance(value, Mapping) or hasattr(value, "named_parameters")


def _spare_path(path: str) -> str | None:
    """Return where the spare copy of a file goes, or None if this process is to make none."""
    spares = os.environ.get("SWEEP_SPARES")
    if not spares or not channel.is_first_rank():
        return None
    if trainers.is_training():  # a tapped training loop tells of its own saves, which are copied from their place
        return None
    # The spare keeps the file's path relative to the first of these roots that holds it. The last always does.
    trial_folder = os.path.dirname(spares)
    grandparent = os.path.dirname(os.path.dirname(path))
    roots = (trial_folder, os.getcwd(), grandparent)
    root = next(root for root in roots if os.path.commonpath([root, path]) == root)
    return os.path.join(spares, os.path.relpath(path, root))


def _keep_spare(
    obj: object, target: object, save: Callable[[object, str], object], is_weights: bool
) -> Iterator[Event]:
    """Yield the event for a save that is about to be made, and first write a spare copy if it is of weights."""
    name = target if isinstance(target, os.PathLike) else getattr(target, "name", target)
    if not isinstance(name, (str, os.PathLike)):
        return
    path = os.path.abspath(name)
    spare = _spare_path(path) if is_weights else None
    if spare:
        sys.audit("sweep.write", spare)  # the script is held up there
        os.makedirs(os.path.dirname(spare), exist_ok=True)
        try:
            save(obj, spare)
        except Exception:  # half a file would pass for weights
            with contextlib.suppress(OSError):
                os.unlink(spare)
            raise
    yield {"kind": "wrote", "path": path}


def tap_torch_save(module: ModuleType) -> None:
    """Tap torch.save."""
    original_save = module.save

    def on_save(obj: object, f: object, **_: object) -> Iterator[Event]:
        return _keep_spare(obj, f, original_save, is_weights=_holds_weights(obj))

    watch(module, "save", on_save, before=True)


def tap_fabric_save(module: ModuleType) -> None:
    """Tap the saves of Lightning Fabric, which gives torch.save a buffer in place of the path."""
    original_save = module._atomic_save

    def on_save(checkpoint: object, filepath: object, **_: object) -> Iterator[Event]:
        if not trainers.is_training() and "://" not in str(filepath):
            yield from _keep_spare(checkpoint, filepath, original_save, is_weights=True)

    watch(module, "_atomic_save", on_save, before=True)
