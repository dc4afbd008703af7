"""Holds a script up at its first save of a model, until the worker has read all that it has printed so far.

However fast the script is, the worker then knows how many evaluations came before any weights were saved.
"""

from __future__ import annotations

import os
import sys

from . import listener

TYPE_CHECKING = False  # importing `typing` would slow each script's start
if TYPE_CHECKING:
    from .events import FirstSaveEvent

FIRST_SAVE: FirstSaveEvent = {"kind": "first save"}
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR


def watch_first_save() -> None:
    """Send one event before the script first writes weights into the trial's checkpoint folder or its own folder."""
    trial_folder = os.environ.get("SWEEP_TRIAL_FOLDER", "") + os.sep
    checkpoint_folder = os.environ.get("SWEEP_TRIAL_CHECKPOINT", "") + os.sep
    has_told = False

    def on_audit_event(event: str, arguments: tuple[object, ...]) -> None:
        nonlocal has_told
        if has_told or event not in ("open", "sweep.write"):
            return
        is_library_save = event == "sweep.write"
        flags = arguments[-1]
        is_write = is_library_save or (isinstance(flags, int) and flags & WRITE_FLAGS)
        if not is_write or not isinstance(arguments[0], (str, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if not path.startswith(trial_folder):
            return
        from .model_files import may_be_model, may_be_weights  # only now, since it imports re

        is_meant_for_weights = is_library_save or path.startswith(checkpoint_folder)
        has_told = may_be_weights(path) if is_meant_for_weights else may_be_model(path)
        if has_told and listener.send:
            listener.send(FIRST_SAVE)

    if trial_folder != os.sep:
        sys.addaudithook(on_audit_event)
