"""An offline stand-in for the wandb package. The config comes from the trial, and metrics go to it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from . import _inert
from ._run import Config, Error, Run, needs_server

__version__ = os.environ.get("SWEEP_WANDB_VERSION", "0")
__all__ = ["Config", "Error", "Run", "agent", "config", "finish", "init", "log", "login", "run", "summary", "sweep"]

_REAL = {"Run": Run, "Config": Config, "Error": Error}
_only = Run()
run: Run | None = None
config, summary, log, finish = _only.config, _only.summary, _only.log, _only.finish
Api, use_artifact, restore = needs_server("Api"), needs_server("use_artifact"), needs_server("restore")
sys.meta_path.insert(0, _inert.Submodules(__name__, _REAL))


def init(*_: Any, **options: Any) -> Run:
    global run
    run = _only.begin(options)
    return run


def login(*_: Any, **__: Any) -> bool:
    return True


def sweep(*_: Any, **__: Any) -> str:
    return _only.sweep_id


def agent(sweep_id: str, function: Callable[[], Any] | None = None, *_: Any, **__: Any) -> None:
    """A script that starts an agent of its own runs this one trial."""
    if function:
        function()


def __getattr__(name: str) -> Any:
    return _inert.member(name, _REAL)
