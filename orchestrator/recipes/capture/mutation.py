"""Tells a program's taps which of its values a scheduler has just changed. `taps.mutated_values` reads that."""

import contextlib
import json
import os
from collections.abc import Iterator

from orchestrator.recipes.capture.taps.mutated_values import VARIABLE
from orchestrator.trial.context import TrialContext


@contextlib.contextmanager
def announced(context: TrialContext) -> Iterator[None]:
    """Set the taps' variable for the block, if the trial's scheduler is one that changes values."""
    if context.judging.mutates:
        changed = context.resume.changed_numbers
        os.environ[VARIABLE] = "" if changed is None else json.dumps(changed)
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
