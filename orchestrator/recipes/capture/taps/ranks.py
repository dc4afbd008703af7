"""Announces the rank of a process that torch.multiprocessing has started, which no environment variable gives."""

from __future__ import annotations

import functools
import sys
from typing import Any


def tap_spawn(module: Any) -> None:
    """Raise the audit event `sweep.rank` with a child's index, before the child runs its function."""
    run_child = module._wrap

    @functools.wraps(run_child)
    def announcing(function: object, index: int, *arguments: object) -> object:
        sys.audit("sweep.rank", index)
        return run_child(function, index, *arguments)

    module._wrap = announcing
