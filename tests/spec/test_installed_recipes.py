"""A recipe from another package is loaded, checked and described, though it defines nothing but its keys."""

import importlib.metadata
import sys

import jsonschema
import pytest
import yaml

from orchestrator.recipes import registry
from orchestrator.spec import key_docs
from orchestrator.spec.loading import load
from orchestrator.spec.schema import schema

PACKAGE = """
from pathlib import Path

from orchestrator.core.config import Section, key
from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.recipes.recipe import KeyRoles, Recipe


class Split(Section):
    below: "Split | None" = None


class ForestConfig(RecipeConfig):
    trees: int = key(..., "How many trees.\\nMore are slower.")
    model: str = "extra"
    folder: Path = Path("forests")
    options: dict[str, int | None] = key({}, "Passed to the library.")
    split: Split | None = None


class Forest(Recipe):
    config_class = ForestConfig
    keys = KeyRoles(nullable=("options",))
"""
HEAD = "recipe: forest\nobjective: {maximize: accuracy}\n"


@pytest.fixture
def forest(folder, monkeypatch):
    folder.write("site/forest_recipe.py", PACKAGE)
    folder.write("site/forest-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: forest\nVersion: 1\n")
    folder.write("site/forest-1.dist-info/entry_points.txt", "[sweep.recipes]\nforest = forest_recipe:Forest\n")
    monkeypatch.syspath_prepend(folder.folder / "site")
    yield
    sys.modules.pop("forest_recipe", None)
    registry.load.cache_clear()


def test_it_is_planned(forest, specs):
    assert specs.params("space: {trees: [1, 2]}", head=HEAD) == [{"trees": 1}, {"trees": 2}]
    assert load("sweep.yaml").cells[0].first.code_root == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recipe: forest\ntrees: 1", "objective is required for the recipe forest"),
        ("recipe: forrest", "'script' or 'forest'. Did you mean forest?"),
        (HEAD, "trees is required."),
        (HEAD + "trees: 1\nparams: {depth: 2}", "params.depth is not a key."),
        (HEAD + "trees: 1\nbranch: {trees: 5}", "which the recipe forest lacks"),
    ],
)
def test_its_mistakes_are_named(forest, specs, text, message):
    [error] = specs.errors(text, head="")
    assert message in error


def test_it_says_where_null_is_a_value_whichever_layer_names_it(forest, specs, folder, monkeypatch):
    monkeypatch.setenv("RECIPE", "forest")
    folder.write("base.yaml", "options: {depth: null}\ntrees: 1\nmodel: null\nobjective: {maximize: accuracy}")
    for override in ("recipe=forest", "recipe=${env:RECIPE}"):
        config = load({"name": "trees", "extends": "base.yaml"}, [override]).cells[0].first.config
        assert (config.options, config.model) == ({"depth": None}, "extra")


def test_its_starter_needs_only_the_required_keys(forest, specs):
    starter = key_docs.starter("forest")
    assert "# folder: forests\n" in starter
    [error] = specs.errors(starter, head="")
    assert "trees is required" in error
    assert specs.plan(starter, "trees=3", head="").total == 1


def test_the_schema_has_it_beside_the_built_in_recipes(forest):
    validator = jsonschema.Draft202012Validator(schema())
    validator.validate(yaml.safe_load(HEAD + "trees: 3\nmodel: random\noptions.depth: 2\nsplit: {below: {}}"))
    validator.validate({"recipe": "gpt", "model.width": 64, "model": {"depth": "${model.width}"}})
    assert not validator.is_valid({"recipe": "forrest"})
    assert not validator.is_valid({"model": {"widht": 1}})


def test_the_key_reference_leaves_it_out(forest):
    assert "forest" not in key_docs.markdown()


def test_a_built_in_recipe_is_planned_without_looking_for_others(specs, monkeypatch):
    entry_points = importlib.metadata.entry_points

    def refuse_our_group(**selection):
        assert selection.get("group") != registry.ENTRY_POINT_GROUP
        return entry_points(**selection)

    monkeypatch.setattr(importlib.metadata, "entry_points", refuse_our_group)
    assert specs.plan("params: {lr: null}\nspace: {params.lr: [1, 2]}").total == 2
