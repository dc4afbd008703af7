"""Describes the recipe `script`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.core import paths
from orchestrator.core.assignment import InputFile
from orchestrator.core.findings import Finding
from orchestrator.core.paths import Locator, PathResolver
from orchestrator.core.usercode import CONFIG_KEY
from orchestrator.recipes import placeholders
from orchestrator.recipes.recipe import KeyRoles, Recipe, Runner
from orchestrator.recipes.script import folds, params_file_readers, seeding
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.config_files import config_file
from orchestrator.recipes.script.resolving import resolve_command, resolve_config_file, resolve_script


class ScriptRecipe(Recipe[Config]):
    """Runs any command, and reads the metrics from what it prints and from the libraries that it calls."""

    config_class = Config
    revision = 11
    keys = KeyRoles(neutral=("resources", "resume"), exact=("resume",), structural=("resources", "config"))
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

    def check_inputs(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterable[Finding]:
        file = config_file.among(inputs, config.config)
        return file.check(config.params) if file else ()

    def outputs(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterator[tuple[str, str]]:
        yield from config.outputs()
        file = config_file.among(inputs, config.config)
        for folder in file.fixed_outputs(config.params) if file else ():
            yield CONFIG_KEY, folder

    def passes_params(self, config: Config) -> bool:
        return config.styles != {"none"} or bool(config.config) or config.wandb

    def fetches_params(self, config: Config, inputs: Mapping[str, InputFile]) -> bool:
        return params_file_readers.is_named_by_program(config, inputs)

    def how_to_pass_seed(self, config: Config, code: Iterable[bytes]) -> str | None:
        return seeding.how_to_pass_seed(config, code)

    def how_to_pass_fold(self, config: Config, inputs: Mapping[str, InputFile]) -> str | None:
        return folds.how_to_pass_fold(config, inputs, self.passes_params(config))

    def keys_that_need_folds(self, config: Config, inputs: Mapping[str, InputFile]) -> Iterable[str]:
        return placeholders.keys_that_need_folds(folds.placeholders_by_key(config, inputs))

    def path_keys(self, values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
        yield "script", resolve_script
        yield "code", paths.globs
        yield CONFIG_KEY, resolve_config_file

    def resolve_paths(self, values: dict[str, Any], locator: Locator) -> Iterator[Finding]:
        yield from super().resolve_paths(values, locator)
        yield from resolve_command(values, locator)
