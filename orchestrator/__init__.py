"""Hyperparameter sweeps written in YAML, run on warm Ray Train worker groups."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from orchestrator.core import errors, platforms
from orchestrator.core.errors import SpecError

if TYPE_CHECKING:
    from orchestrator.api import fit, plan, results, run
    from orchestrator.training.callbacks import Callback
    from orchestrator.trial import Trial

__all__ = ["Callback", "SpecError", "Trial", "fit", "plan", "results", "run"]
__version__ = "0.1.0"

_HOMES = {"Callback": "training.callbacks", "Trial": "trial"} | dict.fromkeys(("fit", "plan", "results", "run"), "api")


class _Package(ModuleType):
    """Imports the public names on first use, and keeps the `results` package from hiding the function."""

    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        platforms.refuse_windows()
        return getattr(importlib.import_module(f"orchestrator.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
sys.modules[f"{__name__}.errors"] = errors  # where programs find the SweepError that `run` raises
