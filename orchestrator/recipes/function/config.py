"""Defines the keys of the recipe `function`."""

from collections.abc import Iterator

from orchestrator.core import usercode
from orchestrator.core.config import FreeMap, Text, Texts, key, section
from orchestrator.core.findings import Finding
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.recipes import placeholders
from orchestrator.recipes.capture.config import Metrics
from orchestrator.recipes.function.optuna.study_file import find_study_file

# Libraries that are known to survive `os.fork`, and the module that holds most of each one's import time.
SLOW_IMPORTS = {"transformers": "transformers.modeling_utils", "datasets": "datasets", "sklearn": "sklearn"}


class Config(RecipeConfig):
    """The keys of a trial that calls a Python function of the user's."""

    function: str = key(
        ..., "`train.py:main` or `package.module:main`. It takes `(params, trial)`, `(config)` or Optuna's trial."
    )
    params: FreeMap = key({}, "What the function is given. Axes are `params.NAME`.")
    code: Texts = key([], "Globs of further files whose content counts in a trial's id.")
    folder: Text | None = key(None, "Where the function runs. By default the folder that `sweep` runs in.")
    metrics: Metrics = section(Metrics)
    stop: dict[str, float] = key(
        {}, "As in Tune: the trial is complete when Ray's `report` reaches one of these values."
    )

    def check(self, workers: int, accelerator: str) -> Iterator[Finding]:
        study_file = find_study_file(self.function)
        if study_file:
            problem = usercode.find_problem(self.function) or study_file.find_problem()
        else:
            problem = usercode.find_problem(self.function, arguments=2)
        if problem:
            yield Finding(key="function", message=f"function: {problem}")
        if self.metrics.sources and "output" in self.metrics.sources:
            yield Finding(
                key="metrics.from", message="metrics.from: what a function prints is not read. Use `recipe: script`."
            )

    def outputs(self) -> Iterator[tuple[str, str]]:
        return placeholders.fixed_outputs(self.params, command=[])

    def preload(self) -> list[str]:
        slow_libraries = usercode.imported_libraries(self.function) & set(SLOW_IMPORTS)
        return [SLOW_IMPORTS[name] for name in sorted(slow_libraries)]
