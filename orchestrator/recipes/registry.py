"""Finds a recipe by its name: a built-in one, or one that another package adds through an entry point."""

import functools
import pkgutil
from typing import TYPE_CHECKING

from orchestrator.core.errors import SpecError

if TYPE_CHECKING:  # every command imports this module for its help text, so the slower imports wait until they are used
    from importlib.metadata import EntryPoints

    from orchestrator.recipes.recipe import Recipe

ENTRY_POINT_GROUP = "sweep.recipes"
BUILT_IN = {
    "gpt": "orchestrator.recipes.gpt.recipe:GptRecipe",
    "classify": "orchestrator.recipes.classify.recipe:ClassifyRecipe",
    "chat": "orchestrator.recipes.chat.recipe:ChatRecipe",
    "function": "orchestrator.recipes.function.recipe:FunctionRecipe",
    "script": "orchestrator.recipes.script.recipe:ScriptRecipe",
}


def names() -> list[str]:
    """Return the names of all recipes, with the built-in ones first."""
    installed = _entry_points().names
    return [*BUILT_IN, *sorted(installed - BUILT_IN.keys())]


def exists(name: object) -> bool:
    """Tell whether a recipe has this name. Installed packages are searched only if no built-in recipe has it."""
    return isinstance(name, str) and (name in BUILT_IN or name in names())


@functools.cache
def load(name: str) -> "Recipe":
    """Return the recipe of this name. Raises SpecError if there is none, or if its package cannot provide it."""
    recipe_class = pkgutil.resolve_name(BUILT_IN[name]) if name in BUILT_IN else _installed_class(name)
    recipe: Recipe = recipe_class(name)
    return recipe


def load_stored(name: str) -> "Recipe":
    """Return the recipe that a stored sweep names. If its package is not installed, return one with all defaults.

    So the results of a sweep can be read on a machine that could not run it.
    """
    from orchestrator.recipes.recipe import Recipe

    return load(name) if exists(name) else Recipe(name)


def _entry_points() -> "EntryPoints":
    """Return the entry points by which installed packages offer recipes."""
    import importlib.metadata

    return importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)


def _installed_class(name: str) -> "type[Recipe]":
    """Import the class that an installed package offers under this name."""
    from orchestrator.recipes.recipe import Recipe

    entry_points = _entry_points().select(name=name)
    targets = sorted({entry_point.value for entry_point in entry_points})
    if not targets:
        raise SpecError(f"No package that is installed here provides the recipe {name}. Install it on every node.")
    if len(targets) > 1:
        raise SpecError(f"Several packages provide the recipe {name}: {' and '.join(targets)}. Uninstall all but one.")
    try:
        loaded = entry_points[name].load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise SpecError(f"The recipe {name} cannot be loaded from {targets[0]}. {cause}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, Recipe)):
        raise SpecError(f"The recipe {name} is {targets[0]}, which must be a subclass of orchestrator.Recipe.")
    return loaded
