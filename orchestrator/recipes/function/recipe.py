"""Describes the recipe `function`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from orchestrator.core import paths
from orchestrator.core.assignment import InputFile
from orchestrator.core.paths import PathResolver
from orchestrator.recipes import placeholders
from orchestrator.recipes.function.config import Config
from orchestrator.recipes.recipe import KeyRoles, Recipe, Runner


class FunctionRecipe(Recipe[Config]):
    """Calls a Python function of the user's in the worker's own process."""

    config_class = Config
    revision = 6
    takes_params = True
    keys = KeyRoles(neutral=("resources", "folder"))  # what it reads from its folder is recorded as it runs
    starter = {
        "function": "train.py:main",
        "params": {"lr": 0.001, "depth": 2},
        "objective": {"minimize": "loss"},
        "space": {"params.depth": [2, 4], "params.lr": {"loguniform": [0.0001, 0.1]}},
    }

    def runner(self) -> Runner[Config]:
        from orchestrator.recipes.function.attempt import run_attempt

        return run_attempt

    def user_code_loader(self) -> Callable[[Config], object]:
        from orchestrator.recipes.function.run import load_for_worker

        return load_for_worker

    def how_to_pass_fold(self, config: Config, inputs: Mapping[str, InputFile]) -> None:
        """Return None, since only a run shows whether the function reads its fold. See `folds.py`."""

    def keys_that_need_folds(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterable[str]:
        return placeholders.keys_that_need_folds(placeholders.by_param(config.params))

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield "function", paths.python_name
        yield "code", paths.globs
        yield "folder", paths.working_folder
