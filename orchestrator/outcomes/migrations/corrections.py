"""Lists the fixes that came to a recipe after a stored trial ran."""

import importlib

from orchestrator.outcomes.migrations.correction import Correction
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe


def corrections_since(recipe: Recipe, revision: int) -> list[Correction]:
    """Return the fixes between a trial's revision of its recipe and the present one.

    A built-in recipe has a module of its name in this package, whose `ALL` holds one correction for each revision.
    Nothing is known of another package's fixes, so those are taken to affect every trial.
    """
    if revision >= recipe.revision:
        return []
    if recipe.name not in registry.BUILT_IN:
        return [Correction(f"the recipe {recipe.name} has gone from revision {revision} to {recipe.revision}")]
    module = importlib.import_module(f"{__package__}.{recipe.name}")
    return list(module.ALL[revision:])
