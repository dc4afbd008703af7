"""Counts the steps that a plan saves by training shared steps once.

Trials with the same "root" begin alike. A trial's trajectory, or "path", tells up to which step it stays like another.
A "fork point" is a stored checkpoint that other trials may start from. As a noun, "share" means a fraction.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypedDict

from orchestrator.core.history import History
from orchestrator.core.records import Checkpoint
from orchestrator.core.trajectory import Trajectory, steps_to_train
from orchestrator.search.sharing.lineages import lies_on
from orchestrator.search.stored_trials import is_done
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.training import timing
from orchestrator.training.config import TrainingConfig

NEGLIGIBLE_SAVING = 0.995  # a greater fraction of the steps would be shown as 100%


class StepCounts(TypedDict):
    """The steps of all trials together."""

    alone: int  # if each trial trained all its own
    shared: int  # if each shared step is trained once


class _UnfinishedTrial(NamedTuple):
    path: Trajectory
    own_step: int  # of the checkpoint that it would resume from, or zero


class SharedSteps:
    """The steps that the trials of a plan need, with and without sharing."""

    def __init__(self, spec: Spec, trials: Sequence[TrialSpec], history: History, stale: Container[str]) -> None:
        self.trials = trials
        self._spec = spec
        self._history = history
        self._fork_points: dict[str, list[Checkpoint]] = defaultdict(list)  # by root
        self._scales: dict[str, Sequence[float]] = {}  # by root, or by id for a trial that shares nothing
        for record in history.trials.values():
            for point in record.checkpoints.values():
                if point.fork and point.fork["open"] and record.id not in stale:
                    self._fork_points[point.fork["root"]].append(point)
                    self._scales[point.fork["root"]] = record.scale
        for trial in trials:
            stored = history.trials.get(trial.id)
            if stored and stored.scale:
                self._scales[trial.root or trial.id] = stored.scale

    def scale(self, trial: TrialSpec) -> Sequence[float]:
        """Return the steps in an epoch and the tokens in a step, or () if they have not been measured.

        The measurement of any trial with the same root serves.
        """
        return self._scales.get(trial.root or trial.id, ())

    @cached_property
    def paths(self) -> list[Trajectory]:
        """The trajectory of each trial."""
        return [trial.trajectory(self.scale(trial)) for trial in self.trials]

    @cached_property
    def counts(self) -> StepCounts | None:
        """The steps of the whole spec, from an empty store and before any pruning.

        They are None unless all trials and their lengths are known before the run.
        """
        all_trials_are_listed = not self._spec.searched and not self._spec.replicates.repeats_only_the_best
        if not all_trials_are_listed or not all(map(_has_known_steps, self.trials, self.paths)):
            return None
        return StepCounts(alone=int(sum(path.end for path in self.paths)), shared=_steps_from_nothing(self.paths))

    def _unfinished_trials(self) -> Iterator[_UnfinishedTrial]:
        for trial, path in zip(self.trials, self.paths, strict=True):
            record = self._history.trials.get(trial.id)
            if record and is_done(record, self._spec.settings):
                continue
            resume_point = record.resume_point if record else None
            yield _UnfinishedTrial(path=path, own_step=resume_point.step if resume_point else 0)

    @cached_property
    def left(self) -> int:
        """The steps that are still to train, given the stored checkpoints. This needs `counts` to be known."""
        starts = []
        for path, own_step in self._unfinished_trials():
            fork_steps = [point.step for point in self._fork_points[path.root] if lies_on(point, path)]
            starts.append((path, max([own_step, *fork_steps])))
        return steps_to_train(starts)

    @property
    def share_left(self) -> float:
        """The steps still to train, as a fraction of those that the unfinished trials would train alone.

        Where the steps cannot be counted exactly, the fraction for all listed trials from their start is used instead.
        """
        if not self.counts:
            return share_trained(self.paths) if self._spec.recipe.forks_at_any_step else 1.0
        steps_alone = sum(path.end - own_step for path, own_step in self._unfinished_trials())
        return min(self.left / steps_alone, 1) if steps_alone else 1.0

    def text(self) -> str | None:
        """Return a line for people about the steps, or None if there is nothing to say."""
        if self.counts:
            return self._counts_text(self.counts)
        if not self._spec.recipe.forks_at_any_step:
            return self._branch_text()
        share = share_trained(self.paths)
        return f"Steps: about {share:.0%} of those without sharing" if share < NEGLIGIBLE_SAVING else None

    def _counts_text(self, counts: StepCounts) -> str:
        alone = counts["alone"]
        shared = counts["shared"]
        text = f"Steps: {alone:,}"
        if shared < alone:
            text += f" without sharing, and {shared:,} with it ({shared / alone:.0%})"
        if self.left < shared:
            text += f", of which {self.left:,} are still to train"
        if self._spec.settings.scheduler.kind.judges:
            text += ", before any pruning"
        return text

    def _branch_text(self) -> str | None:
        """Return a line about the steps that the spec's `branch` key saves, or None if it saves none.

        No step after the last one in `branch` is shared, so the trials are cut off there, whatever their length.
        """
        last_branch_step = max(self._spec.settings.branch.values(), default=0)
        beginnings = [replace(path, end=last_branch_step) for path in self.paths]
        saved = last_branch_step * len(beginnings) - _steps_from_nothing(beginnings)
        if not saved:
            return None
        qualifier = "at least " if self._spec.searched else ""
        return f"Steps: sharing saves {qualifier}{saved:,}"


def training_config(trial: TrialSpec) -> TrainingConfig:
    """Return the config of a trial whose recipe forks at any step. Only the built-in trainer does."""
    assert isinstance(trial.config, TrainingConfig)
    return trial.config


def share_trained(paths: Sequence[Trajectory]) -> float:
    """Return the steps that these trials train with sharing, as a fraction of those that they would train alone."""
    steps_alone = sum(path.end for path in paths)
    return _steps_from_nothing(paths) / steps_alone if steps_alone else 1.0


def _steps_from_nothing(paths: Sequence[Trajectory]) -> int:
    return steps_to_train((path, 0) for path in paths)


def _has_known_steps(trial: TrialSpec, path: Trajectory) -> bool:
    """Tell whether the trial's first and last step are known before it runs."""
    if not trial.recipe.forks_at_any_step:
        return False
    config = training_config(trial)
    if _may_load_a_step(config):
        return False
    follows_from_config = bool(config.tokens_per_step()) and "epoch" not in timing.units(config)
    return path.exact or follows_from_config


def _may_load_a_step(config: TrainingConfig) -> bool:
    """Tell whether `train.load` may give the trial a step to start from. A folder of bare weights does not."""
    load = config.train.load
    if not load.path or load.strategy == "never" or load.trainer is False:
        return False
    return not any(Path(load.path).glob("*.safetensors"))
