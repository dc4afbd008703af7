"""Which trials begin alike, and the trajectory of each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.core.trajectory import Trajectory, Turn
from orchestrator.core.values import digest, exact_json, is_within

if TYPE_CHECKING:
    from orchestrator.spec.settings import Settings
    from orchestrator.spec.trials import TrialSpec

# They say where a trial runs, and the device that it gets is noted with each state.
PLACING = tuple(f"resources.{name}" for name in ("accelerator", "accelerator_type", "memory", "placement", "reuse"))


def late_keys(trial: "TrialSpec", settings: "Settings") -> tuple[str, ...]:
    """Those that may differ between trials of one lineage. Empty where the trial shares nothing."""
    if settings.checkpoints.share is False or settings.scheduler.kind.mutates:
        return ()
    return (*trial.recipe.late_keys(trial.config, vouched=bool(settings.checkpoints.share)), *settings.branch)


def root(trial: "TrialSpec", settings: "Settings") -> str:
    """It covers more than the id does: the workers, for one, change the rounding and dropout's draws."""
    if not (late := late_keys(trial, settings)):
        return ""
    idle = (*trial.recipe.keys.exact, *PLACING)
    values = {key: x for key, x in trial.identity.items() if not (key.startswith(late) and is_within(key, late))}
    values |= {key: x for key, x in trial.neutral.items() if not is_within(key, idle)}
    return digest(exact_json(values), 20)


def trajectory(trial: "TrialSpec", settings: "Settings", measured: Sequence[float]) -> Trajectory:
    if trial.recipe.forks_at_any_step:
        return replace(trial.recipe.trajectory(trial.config, measured, list(trial.params)), root=trial.root)
    turns = (
        Turn(step + 1, digest(exact_json({key: x for key, x in trial.identity.items() if is_within(key, name)}), 20))
        for name, step in settings.branch.items()
    )
    spares = {step: f"branch {step}" for step in settings.branch.values() if step}
    return Trajectory(tuple(sorted(turns)), spares=spares, root=trial.root)
