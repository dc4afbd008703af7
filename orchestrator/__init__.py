"""Hyperparameter sweeps written in YAML, run on warm Ray Train worker groups."""

import importlib
from typing import TYPE_CHECKING

from orchestrator.core import platforms
from orchestrator.core.errors import SpecError, SweepError

if TYPE_CHECKING:
    from orchestrator.api import fit, plan, results, run
    from orchestrator.core.recipe_config import RecipeConfig
    from orchestrator.recipes.prior import Prior
    from orchestrator.recipes.recipe import Recipe
    from orchestrator.training.callbacks import Callback
    from orchestrator.trial.trial import Trial

__all__ = [
    "Callback",
    "Prior",
    "Recipe",
    "RecipeConfig",
    "SpecError",
    "SweepError",
    "Trial",
    "fit",
    "plan",
    "results",
    "run",
]
__version__ = "0.2.0"

_MODULE_OF = {
    "fit": "orchestrator.api",
    "plan": "orchestrator.api",
    "results": "orchestrator.api",
    "run": "orchestrator.api",
    "Callback": "orchestrator.training.callbacks",
    "Prior": "orchestrator.recipes.prior",
    "Recipe": "orchestrator.recipes.recipe",
    "RecipeConfig": "orchestrator.core.recipe_config",
    "Trial": "orchestrator.trial.trial",
}


def __getattr__(name: str) -> object:
    """Import a public name when it is first used, so that `import orchestrator` stays quick."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    platforms.refuse_windows()
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
