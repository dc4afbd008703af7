"""What a trial runs. Each recipe is a package with a `config` module, free of torch, and a `run` module."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.core.recipe import RecipeConfig

NAMES = ("gpt", "classify", "chat", "function", "script")


def load(name: str) -> "type[RecipeConfig]":
    config: type[RecipeConfig] = importlib.import_module(f"orchestrator.recipes.{name}.config").Config
    return config
