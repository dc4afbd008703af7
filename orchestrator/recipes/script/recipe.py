"""Describes the recipe `script`."""

from collections.abc import Iterable, Iterator
from typing import Any

from orchestrator.core import paths
from orchestrator.core.findings import Finding
from orchestrator.core.paths import Locator, PathResolver
from orchestrator.recipes.recipe import KeyRoles, Recipe, Runner
from orchestrator.recipes.script import seeding
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.resolving import resolve_command, resolve_script


class ScriptRecipe(Recipe[Config]):
    """Runs any command, and reads the metrics from what it prints and from the libraries that it calls."""

    config_class = Config
    revision = 6
    keys = KeyRoles(neutral=("resources", "resume"), exact=("resume",))
    takes_params = True
    has_own_defaults = True
    launches_process = True
    saves_unasked = True
    missed_fork_warning = (
        "branch: a trial had no checkpoint that is known to be from step {step}, so the others train those steps too. "
        "The script must save into SWEEP_TRIAL_CHECKPOINT beside that report, and not report too fast."
    )
    starter = {
        "command": ["python", "train.py"],
        "params": {"lr": 0.001, "depth": 2},
        "objective": {"minimize": "loss"},
        "space": {"params.depth": [2, 4], "params.lr": {"loguniform": [0.0001, 0.1]}},
    }

    def runner(self) -> Runner[Config]:
        from orchestrator.recipes.script.run import run

        return run

    def how_to_pass_seed(self, config: Config, code: Iterable[bytes]) -> str | None:
        return seeding.how_to_pass_seed(config, code)

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield "script", resolve_script
        yield "code", paths.globs

    def resolve_paths(self, values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
        yield from super().resolve_paths(values, locator)
        yield from resolve_command(values, locator)
