"""Pretends that a later release has fixed the recipe `function`."""

from orchestrator.outcomes.migrations import function
from orchestrator.recipes.function.recipe import FunctionRecipe


def add_correction(monkeypatch, correction):
    monkeypatch.setattr(function, "ALL", (*function.ALL, correction))
    monkeypatch.setattr(FunctionRecipe, "revision", FunctionRecipe.revision + 1)
