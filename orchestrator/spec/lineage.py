"""Which trials begin alike, and the trajectory of each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.core.trajectory import Trajectory, Turn
from orchestrator.core.values import digest, spelled, within

if TYPE_CHECKING:
    from orchestrator.spec.settings import Settings
    from orchestrator.spec.trials import TrialSpec

# They say where a trial runs, and the device that it gets is noted with each state.
PLACING = tuple(f"resources.{name}" for name in ("accelerator", "accelerator_type", "memory", "placement", "reuse"))


def late_keys(trial: "TrialSpec", settings: "Settings") -> tuple[str, ...]:
    """Those that may differ between trials of one lineage. Empty where the trial shares nothing."""
    if settings.checkpoints.share is False or settings.scheduler.kind.mutates:
        return ()
    return (*trial.config.late_keys(vouched=bool(settings.checkpoints.share)), *settings.branch)


def root(trial: "TrialSpec", settings: "Settings") -> str:
    """It covers more than the id does: the workers, for one, change the rounding and dropout's draws."""
    if not (late := late_keys(trial, settings)):
        return ""
    idle = (*trial.config.harmless, *PLACING)
    values = {key: x for key, x in trial.identity.items() if not (key.startswith(late) and within(key, late))}
    values |= {key: x for key, x in trial.neutral.items() if not within(key, idle)}
    return digest(spelled(values), 20)


def trajectory(trial: "TrialSpec", settings: "Settings", measured: Sequence[float]) -> Trajectory:
    if not trial.config.own_code:
        return replace(trial.config.trajectory(measured, list(trial.params)), root=trial.root)
    turns = (
        Turn(step + 1, digest(spelled({key: x for key, x in trial.identity.items() if within(key, name)}), 20))
        for name, step in settings.branch.items()
    )
    spares = {step: f"branch {step}" for step in settings.branch.values() if step}
    return Trajectory(tuple(sorted(turns)), spares=spares, root=trial.root)
