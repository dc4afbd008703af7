"""Says which trials begin alike and so can share their first steps, and at which step each goes its own way.

A late key is one that has no effect until some step, such as the length of a cooldown. A lineage is a set of trials
that differ only in late keys, and its root is a digest of all their other keys. A turn is a step at which a late key
begins to act, and a trial's trajectory is its root with its turns.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from orchestrator.core.recipe_config import RecipeConfig
from orchestrator.core.trajectory import Trajectory, Turn
from orchestrator.core.values import digest, exact_json, is_within
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.settings import Settings

DIGEST_LENGTH = 20
# These only say where a trial runs, and the device that it gets is noted with each saved state.
PLACEMENT_KEYS = (
    "resources.accelerator",
    "resources.accelerator_type",
    "resources.memory",
    "resources.placement",
    "resources.reuse",
)


class LineageMember(Protocol):
    """The parts of a TrialSpec that decide its lineage."""

    recipe: Recipe
    config: RecipeConfig
    params: dict[str, Any]
    identity: dict[str, Any]
    neutral: dict[str, Any]

    @property
    def root(self) -> str: ...


def late_keys(trial: LineageMember, settings: Settings) -> tuple[str, ...]:
    """Return the keys in which the trials of one lineage may differ. There are none if the trial shares no steps."""
    # None is the default. An explicit True also vouches that the user's own code does not act on a late key early.
    share_steps = settings.checkpoints.share
    if share_steps is False or settings.scheduler.kind.mutates:
        return ()
    return (*trial.recipe.late_keys(trial.config, vouched=bool(share_steps)), *settings.branch)


def root(trial: LineageMember, settings: Settings) -> str:
    """Return a digest that is the same for all trials of a lineage, or an empty text if the trial shares no steps.

    It also covers most neutral keys, which the id leaves out. Such a key may still change rounding or dropout's draws,
    and shared steps must be exactly the same.
    """
    late = late_keys(trial, settings)
    if not late:
        return ""
    without_effect = (*trial.recipe.keys.exact, *PLACEMENT_KEYS)
    # `startswith` only spares most keys the slower test.
    early = {key: value for key, value in trial.identity.items() if not (key.startswith(late) and is_within(key, late))}
    early |= {key: value for key, value in trial.neutral.items() if not is_within(key, without_effect)}
    return digest(exact_json(early), DIGEST_LENGTH)


def trajectory(trial: LineageMember, settings: Settings, measured: Sequence[float]) -> Trajectory:
    """Return the step at which each late key begins to act, as the recipe knows it or else as `branch` says it.

    `measured` holds the steps in an epoch and the tokens in a step, or nothing if no trial has seen the data yet.
    """
    if trial.recipe.forks_at_any_step:
        recipe_trajectory = trial.recipe.trajectory(trial.config, measured, list(trial.params))
        return replace(recipe_trajectory, root=trial.root)
    turns: list[Turn] = []
    for branch_key, last_shared_step in settings.branch.items():
        values = {key: value for key, value in trial.identity.items() if is_within(key, branch_key)}
        turns.append(Turn(step=last_shared_step + 1, what=digest(exact_json(values), DIGEST_LENGTH)))
    # Spares are the steps at which a checkpoint is worth keeping, so that trials of a later run can start from it.
    spares = {step: f"branch {step}" for step in settings.branch.values() if step}
    return Trajectory(tuple(sorted(turns)), spares=spares, root=trial.root)
