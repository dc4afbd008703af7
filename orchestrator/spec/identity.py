"""Decides what a trial's id is a digest of: everything that changes its result, and nothing else.

Any change to what enters the identity renames stored trials. tests/spec/pinned_ids.yaml guards against that.

A key "counts" if it is among the values that are hashed into the id. A neutral key is one that the recipe declares not
to change the result, such as `resources.cpus`. Replicates are the trials of one configuration under different seeds.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.core.assignment import InputFile
from orchestrator.core.values import canonical_json, digest, exact_json, is_within
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.axes import Axis, Choice, Setting, Space
from orchestrator.spec.methods import SEARCH_RUNS
from orchestrator.spec.settings import Settings
from orchestrator.spec.space import walk

NO_DEFAULT = object()


class Identity(NamedTuple):
    """A trial's id and group, and its dotted keys sorted by whether they count in those."""

    id: str
    group: str  # the same for all replicates of a configuration
    counted: dict[str, Any]  # what the id is a digest of
    neutral: dict[str, Any]  # the keys that the trial sets but that do not change its result


def identify(
    values: Mapping[str, Any],
    *,
    recipe: Recipe,
    defaults: Mapping[str, Any],
    inputs: Mapping[str, InputFile],
    varied: Collection[str],
    inactive: Collection[str],
    hidden: Collection[str],
    salt: str | None,
) -> Identity:
    """Return the identity of a trial.

    Args:
        values: The validated values of the dotted keys that the spec sets.
        defaults: The recipe's defaults. A key at its default counts as if it were left out.
        inputs: The files that keys name. They count by their content, and not by their path.
        varied: The keys that an axis sets. Even a neutral key counts then, or all its values would give one id.
        inactive: The keys and sections that have no effect in this trial.
        hidden: The keys whose values came from the environment.
        salt: What else decides the result, from `population_salt`.
    """
    neutral_sections = recipe.keys.neutral
    always_counted = (*varied, *recipe.keys.never_neutral)
    counted: dict[str, Any] = {"recipe": recipe.name}
    neutral: dict[str, Any] = {}
    for key, value in values.items():
        if value == defaults.get(key, NO_DEFAULT) or key in ("resources.price", "resources.priority"):
            continue
        if value == recipe.keys.uncounted_values.get(key, NO_DEFAULT):
            continue
        is_empty_section = value == {} and not key.startswith("params.")
        is_secret_variable = key in hidden and key.startswith("resources.env.")  # such as a token, which is renewed
        if is_empty_section or is_secret_variable or (inactive and is_within(key, inactive)):
            continue
        if is_within(key, neutral_sections) and not is_within(key, always_counted):
            neutral[key] = value
        else:
            counted[key] = value
    for key, file in inputs.items():
        if not is_within(key, inactive):
            counted[key] = file.identity
    if salt is not None:
        counted["population"] = salt

    trial_id = digest(counted)
    group = trial_id
    # As an axis, each seed or fold is a configuration of its own.
    replicate_keys = [key for key in ("seed", "fold") if key in counted and key not in varied]
    if replicate_keys:
        group = digest({key: value for key, value in counted.items() if key not in replicate_keys})
    return Identity(id=trial_id, group=group, counted=counted, neutral=neutral)


def population_salt(settings: Settings, space: Space, place: int) -> str | None:
    """Return a digest of what decides a trial's result beside its own keys, or None if nothing else does.

    A replayed trial depends on the changes that it will be given. A PBT trial depends on its whole population, and so
    on the search, the scheduler, the objective, the axes and its own `place` in that population.
    """
    scheduler = settings.scheduler
    if scheduler.name == "replay":
        return digest(exact_json(scheduler.model_dump(exclude_defaults=True)))
    if not scheduler.kind.mutates:
        return None

    # Hash these three sections, but without `objective.target`, `search.learn_from` and `search.share_cells`.
    steering = settings.model_dump(include={"scheduler", "objective", "search"}, exclude_defaults=True)
    for objective in steering.get("objective", ()):
        objective.pop("target", None)
    search = steering.get("search", {})
    left_out = ["learn_from", "share_cells"]
    if settings.search.trials == SEARCH_RUNS:  # the size of a population for which none is written
        left_out.append("trials")
    for name in left_out:
        was_set = search.pop(name, None)
        if was_set and not search:  # an emptied section must hash as if it had never been written
            del steering["search"]
    axes = sorted((path, key, _axis_text(axis)) for path, key, axis in walk(space))
    return digest([steering, axes, place])


def _axis_text(axis: Axis) -> str:
    """Return the text of an axis that `population_salt` hashes.

    The options 1 and 1.0 of a choice are merged into one, since the ids of stored PBT trials were computed that way.
    """
    if isinstance(axis, Choice):
        distinct: dict[str, Setting] = {}
        for option in axis.options:
            distinct.setdefault(canonical_json(option.value), option)
        axis = replace(axis, options=list(distinct.values()))
    return str(axis)
