"""A recipe from another package, with no capabilities, no params and no files of the user's."""

import os

import pytest

from orchestrator.recipes import registry
from orchestrator.reporting.documents import trial_rows
from tests.support.piped import run_chain

PACKAGE = """
    import random

    from orchestrator.core.recipe_config import RecipeConfig
    from orchestrator.recipes.recipe import Recipe

    class Config(RecipeConfig):
        offset: float = 0.0
        metric: str = "loss"

    def train(config, trial):
        for step in (1, 2):
            trial.log({"rate": step / 8})
            trial.report({config.metric: config.offset + random.random() / step})

    class NoiseRecipe(Recipe):
        config_class = Config

        def runner(self):
            return train
"""


@pytest.fixture(autouse=True)
def installed(folder, monkeypatch):
    folder.write("site/noise_recipe.py", PACKAGE)
    folder.write("site/noise-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: noise\nVersion: 1\n")
    folder.write("site/noise-1.dist-info/entry_points.txt", "[sweep.recipes]\nnoise = noise_recipe:NoiseRecipe\n")
    monkeypatch.syspath_prepend(folder.folder / "site")
    monkeypatch.setenv("PYTHONPATH", str(folder.folder / "site"), prepend=os.pathsep)
    spec = {"recipe": "noise", "objective": {"minimize": "loss"}, "space": {"offset": [1.0, 2.0]}, "tracking": False}
    folder.write("sweep.yaml", spec)
    yield
    registry.load.cache_clear()


def test_it_gives_the_same_score_on_a_warm_worker_and_under_debug(folder):
    outcome, groups = run_chain(folder.folder, "sweep.yaml")
    assert groups == 1
    assert [trial["state"] for trial in trial_rows(outcome.results)] == ["completed", "completed"]
    second = trial_rows(outcome.results)[1]
    done = folder.sweep("debug", "sweep.yaml", "--trial", second["id"])
    assert f"Score: loss = {second['score']:.6g}" in done.out
    assert done.err.count("logged rate=") == 2  # it prints no progress of its own
    assert "from the recipe" in done.err


def test_a_first_report_without_the_objective_fails_it_under_debug(folder):
    done = folder.sweep("debug", "sweep.yaml", "metric=los", status=1)
    assert "Did you mean los?" in done.err
    assert done.err.count("REPORT") == 1
