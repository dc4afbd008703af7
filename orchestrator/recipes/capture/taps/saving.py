"""Holds a script up before it saves a model, until the worker has read all that it has printed so far.

However fast the script is, the worker then knows how many evaluations came before its first save. It can also copy an
earlier evaluation's weights before they are overwritten.
"""

from __future__ import annotations

import os
import sys
import time

from . import listener

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
# A script that writes more files than this is held up only now and then, since they can hardly all be weights.
ALWAYS_HELD = 1000
SECONDS_BETWEEN_LATER_HOLDS = 1.0


def hold_before_saves() -> None:
    """Send an event before the script writes weights into the trial's checkpoint folder or its own folder."""
    trial_folder = os.environ.get("SWEEP_TRIAL_FOLDER", "") + os.sep
    checkpoint_folder = os.environ.get("SWEEP_TRIAL_CHECKPOINT", "") + os.sep
    holds = 0
    last_hold = 0.0

    def on_audit_event(event: str, arguments: tuple[object, ...]) -> None:
        nonlocal holds, last_hold
        if event not in ("open", "sweep.write"):
            return
        is_library_save = event == "sweep.write"
        flags = arguments[-1]
        is_write = is_library_save or (isinstance(flags, int) and flags & WRITE_FLAGS)
        if not is_write or not isinstance(arguments[0], (str, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        is_due = holds < ALWAYS_HELD or time.monotonic() - last_hold > SECONDS_BETWEEN_LATER_HOLDS
        if not is_due or not path.startswith(trial_folder):
            return
        from .model_files import may_be_model, may_be_weights  # only now, since it imports re

        is_meant_for_weights = is_library_save or path.startswith(checkpoint_folder)
        is_save = may_be_weights(path) if is_meant_for_weights else may_be_model(path)
        if is_save and listener.send:
            listener.send({"kind": "saving"})
            holds += 1
            last_hold = time.monotonic()

    if trial_folder != os.sep:
        sys.addaudithook(on_audit_event)
