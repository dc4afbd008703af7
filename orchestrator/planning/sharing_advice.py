"""Finds small changes to a built-in recipe's spec that would let its trials share more steps.

As a noun, "share" means a fraction here. A "late" key acts only from some step on, such as the duration of a run, so
trials that differ only in such keys can train their first steps once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.core.trajectory import Trajectory
from orchestrator.planning.shared_steps import SharedSteps, share_trained, training_config
from orchestrator.spec import lineage
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.training import durations, timing
from orchestrator.training.config import TrainingConfig

MAX_SHARE_TO_ADVISE = 0.8  # changes are only suggested if they leave at most this fraction of the steps
NEEDLESS_CHANGE_FACTOR = 1.02  # a change is dropped if the steps grow by at most this factor without it
MAX_TRIALS_TRIED = 500
KEYS_THAT_MAY_BE_SHARES = (("optimizer", "warmup"), ("train", "eval_every"))  # each as its section and its name


class Change(NamedTuple):
    """An edit of the spec, with the advice that asks for it."""

    advice: str
    section: str = ""  # of a trial's config
    values: Mapping[str, str] | None = None  # to set in that section


SHARE_DESPITE_CALLBACKS = Change(
    advice="set checkpoints.share: true, if the callbacks do not act on the duration or the schedule"
)


class SharingAdvisor:
    """Tries changes on a plan's first trials, and counts the steps that would be left."""

    def __init__(self, spec: Spec, steps: SharedSteps) -> None:
        self._spec = spec
        self._steps = steps
        self._trials = steps.trials[:MAX_TRIALS_TRIED]

    def hints(self) -> list[str]:
        """Return one hint with the changes that together save many steps, or nothing if there are no such changes."""
        if not self._spec.recipe.forks_at_any_step or not any(trial.root for trial in self._steps.trials):
            return []
        changes = self._possible_changes()
        if not changes:
            return []
        fraction_with_changes = self._share_after(changes)
        fraction_now = self._share_after([])
        if fraction_with_changes > MAX_SHARE_TO_ADVISE * fraction_now:
            return []

        # Drop each change that adds next to nothing, so that the advice is as short as it can be.
        for change in list(changes):
            other_changes = [other for other in changes if other is not change]
            fraction_without_it = self._share_after(other_changes)
            if fraction_without_it <= fraction_with_changes * NEEDLESS_CHANGE_FACTOR:
                changes = other_changes
                fraction_with_changes = fraction_without_it
        advice = "; ".join(change.advice for change in changes)
        ratio = fraction_with_changes / fraction_now
        return [f"Trials could share their first steps, and train about {ratio:.0%} as many: {advice}."]

    def _possible_changes(self) -> list[Change]:
        """Return the changes that might let the trials share more steps, or none unless they differ in a late key.

        No change touches a key that is an axis of the sweep.
        """
        if not any(key in timing.LATE_KEYS for trial in self._trials for key in trial.params):
            return []
        paths = self._steps.paths
        shortest = min(range(len(self._trials)), key=lambda index: paths[index].length)
        config = training_config(self._trials[shortest])
        changes = self._shares_as_steps(config, paths[shortest].length)
        if self._decay_depends_on_duration(config):
            changes.append(
                Change(advice="use optimizer.schedule: wsd", section="optimizer", values={"schedule": "wsd"})
            )
        if config.train.callbacks and not self._spec.settings.checkpoints.share:
            changes.append(SHARE_DESPITE_CALLBACKS)
        return changes

    def _shares_as_steps(self, config: TrainingConfig, run_steps: int) -> list[Change]:
        """Return changes that give the warmup and the evaluation interval in steps, where they are percentages.

        A percentage means other steps in runs of other lengths, so those runs stop being alike early. The steps are
        worked out for a run of `run_steps`.
        """
        changes = []
        for section, name in KEYS_THAT_MAY_BE_SHARES:
            written = getattr(getattr(config, section), name)
            if written.endswith("%") and f"{section}.{name}" not in self._spec.builder.axes:
                percent, _ = durations.parse(written)
                steps = max(int(percent * run_steps / 100), 1)
                advice = f"give {section}.{name} in steps, not as {written} of each run"
                changes.append(Change(advice=advice, section=section, values={name: f"{steps} steps"}))
        return changes

    def _decay_depends_on_duration(self, config: TrainingConfig) -> bool:
        """Tell whether the duration is an axis, while the learning rate of all trials decays over their whole run."""
        axes = self._spec.builder.axes
        decays_throughout = config.optimizer.schedule in ("cosine", "linear") and not config.optimizer.decay
        return decays_throughout and "train.duration" in axes and "optimizer.schedule" not in axes

    def _share_after(self, changes: Sequence[Change]) -> float:
        """Return the fraction of their steps that the trials would train after these changes."""
        return share_trained([self._path_after(trial, changes) for trial in self._trials])

    def _path_after(self, trial: TrialSpec, changes: Sequence[Change]) -> Trajectory:
        """Return the trajectory that the trial would have after these changes."""
        config = training_config(trial)
        for change in changes:
            if change.values:
                section = getattr(config, change.section).model_copy(update=change.values)
                config = config.model_copy(update={change.section: section})
        # `varied` only decides which checkpoints are kept for later runs, which has no effect on the count of steps.
        path = trial.recipe.trajectory(config, measured=self._steps.scale(trial), varied=())
        # Only trajectories with the same root (a digest of all that acts from the first step) share steps, and the
        # recipe leaves it unset.
        root = self._root_if_sharing_is_forced(trial) if SHARE_DESPITE_CALLBACKS in changes else trial.root
        return replace(path, root=root)

    def _root_if_sharing_is_forced(self, trial: TrialSpec) -> str:
        """Return the root that the trial would have under `checkpoints.share: true`."""
        options = self._spec.settings.checkpoints.model_copy(update={"share": True})
        settings = self._spec.settings.model_copy(update={"checkpoints": options})
        return lineage.root(trial, settings)
