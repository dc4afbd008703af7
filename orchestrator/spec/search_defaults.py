"""Decides how a search is run where the spec leaves out `scheduler` or `search.trials`."""

from collections.abc import Mapping
from typing import Any

from orchestrator.core.records import Run
from orchestrator.core.stored_axes import dimensions
from orchestrator.core.values import is_within
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.axes import Space
from orchestrator.spec.methods import Scheduler
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import is_searched, walk
from orchestrator.training.timing import LATE_KEYS


def with_default_scheduler(settings: Settings, space: Space, recipe: Recipe) -> Settings:
    """Return the settings with `scheduler: none` in place of the default `auto`, wherever that does not fit."""
    if settings.scheduler.is_written or (_suits_auto(settings) and _searches_an_early_key(settings, space, recipe)):
        return settings
    return settings.model_copy(update={"scheduler": Scheduler(name="none")})


def _suits_auto(settings: Settings) -> bool:
    """Tell whether `auto` can run this search.

    It ranks trials by one objective that they report while they train. A sampler class hears of a trial only once that
    has ended, so it would learn nothing from the trials that `auto` pauses, and might wait for them for ever.
    """
    objectives = settings.objective
    is_sampler_named = settings.search.kind is not None
    return len(objectives) == 1 and not objectives[0].is_evaluated and is_sampler_named


def _searches_an_early_key(settings: Settings, space: Space, recipe: Recipe) -> bool:
    """Tell whether a searched axis acts from the first step. Without one, trials begin alike and cannot be screened."""
    late_keys = (*settings.branch, *(LATE_KEYS if recipe.forks_at_any_step else ()))
    return any(is_searched(entry.axis) and not is_within(entry.key, late_keys) for entry in walk(space))


def continues_earlier_search(latest_run: Run, written: Mapping[str, Any]) -> bool:
    """Tell whether a spec goes on with a search that an earlier release began, whose defaults then still hold.

    They hold until `search` or `scheduler` is edited. `written` is the spec in the form in which a run stores it.
    """
    if latest_run.steering:
        return False
    has_searched = any(not axis.makes_cells for axis in dimensions(latest_run.spec.get("space", {})))
    return has_searched and all(latest_run.spec.get(name) == written.get(name) for name in ("search", "scheduler"))


def with_earlier_defaults(settings: Settings) -> Settings:
    """Return the settings as earlier releases completed them: with a fixed number of trials, and no scheduler."""
    search = settings.search.model_copy(update={"trials": settings.search.nominal_trials})
    scheduler = settings.scheduler if settings.scheduler.is_written else Scheduler(name="none")
    return settings.model_copy(update={"search": search, "scheduler": scheduler})
