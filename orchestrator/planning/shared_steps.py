"""What a plan saves by training shared steps once, and which small change would save more."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.core.history import History
from orchestrator.core.trajectory import Trajectory, steps_to_train
from orchestrator.search.sharing.lineages import lies_on
from orchestrator.search.stored_trials import is_done
from orchestrator.spec import lineage
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec
from orchestrator.training import durations, timing
from orchestrator.training.config import TrainingConfig

WORTH_SAYING = 0.8  # of the steps, at most, are left after a change that is suggested
MOST_TRIED = 500  # trials on which changes are tried


class Change(NamedTuple):
    advice: str
    section: str = ""
    values: dict[str, Any] | None = None


VOUCH = Change("set checkpoints.share: true, if the callbacks do not act on the duration or the schedule")


class SharedSteps:
    def __init__(self, spec: Spec, trials: Sequence[TrialSpec], history: History, stale: Container[str]) -> None:
        self.spec, self.trials, self.history = spec, trials, history
        self._points = defaultdict(list)
        self._scales: dict[str, Sequence[float]] = {}
        for record in history.trials.values():
            for point in record.checkpoints.values():
                if point.fork and point.fork["open"] and record.id not in stale:
                    self._points[point.fork["root"]].append(point)
                    self._scales[point.fork["root"]] = record.scale
        for trial in trials:
            if (stored := history.trials.get(trial.id)) and stored.scale:
                self._scales[trial.root or trial.id] = stored.scale

    def _scale(self, trial: TrialSpec) -> Sequence[float]:
        return self._scales.get(trial.root or trial.id, ())

    @cached_property
    def _paths(self) -> list[Trajectory]:
        return [trial.trajectory(self._scale(trial)) for trial in self.trials]

    @cached_property
    def counts(self) -> dict[str, int] | None:
        """For the whole spec, from an empty store and before any pruning. None where the lengths are not known."""
        if self.spec.searched or self.spec.settings.seeds.top or not all(map(_is_known, self.trials, self._paths)):
            return None
        return {"alone": int(sum(x.end for x in self._paths)), "shared": steps_to_train((x, 0) for x in self._paths)}

    @cached_property
    def left(self) -> int:
        """The steps that the store lacks, where `counts` are known."""
        starts = []
        for trial, path in zip(self.trials, self._paths, strict=True):
            record = self.history.trials.get(trial.id)
            if not (record and is_done(record, self.spec.settings)):
                own = [record.resume_point] if record and record.resume_point else []
                usable = [*own, *(x for x in self._points[path.root] if lies_on(x, path))]
                starts.append((path, max((x.step for x in usable), default=0)))
        return steps_to_train(starts)

    @property
    def share_left(self) -> float:
        """Of the steps that the unfinished trials would train alone."""
        if not self.counts:
            return 1.0 if (not self.spec.recipe.forks_at_any_step) else _share(self._paths)
        alone = 0.0
        for trial, path in zip(self.trials, self._paths, strict=True):
            record = self.history.trials.get(trial.id)
            if not (record and is_done(record, self.spec.settings)):
                alone += path.end - (record.resume_point.step if record and record.resume_point else 0)
        return min(self.left / alone, 1) if alone else 1.0

    def text(self) -> str | None:
        if counts := self.counts:
            alone, shared = counts["alone"], counts["shared"]
            text = f"Steps: {alone:,}"
            text += f" without sharing, and {shared:,} with it ({shared / alone:.0%})" if shared < alone else ""
            text += f", of which {self.left:,} are still to train" * (self.left < shared)
            return text + ", before any pruning" * self.spec.settings.scheduler.kind.judges
        if not self.spec.recipe.forks_at_any_step:
            last = max(self.spec.settings.branch.values(), default=0)
            starts = [replace(path, end=last) for path in self._paths]
            saved = last * len(starts) - steps_to_train((path, 0) for path in starts)
            return f"Steps: sharing saves {'at least ' * self.spec.searched}{saved:,}" if saved else None
        share = _share(self._paths)
        return f"Steps: about {share:.0%} of those without sharing" if share < 0.995 else None

    def hints(self) -> list[str]:
        if (not self.spec.recipe.forks_at_any_step) or not any(trial.root for trial in self.trials):
            return []
        changes = self._changes()
        if not changes or (best := self._share_after(changes)) > WORTH_SAYING * (now := self._share_after([])):
            return []
        for change in list(changes):  # what is left is all needed
            if (without := self._share_after(rest := [x for x in changes if x is not change])) <= best * 1.02:
                changes, best = rest, without
        advice = "; ".join(change.advice for change in changes)
        return [f"Trials could share their first steps, and train about {best / now:.0%} as many: {advice}."]

    def _changes(self) -> list[Change]:
        """Only of keys that are no axes. A share becomes the steps that it is in the shortest trial."""
        trials, axes = self.trials[:MOST_TRIED], self.spec.builder.axes
        if not any(key in timing.LATE_KEYS for trial in trials for key in trial.params):
            return []
        shortest = min(zip(trials, self._paths, strict=False), key=lambda item: item[1].length)
        config, length, found = _config(shortest[0]), shortest[1].length, []
        for section, name in (("optimizer", "warmup"), ("train", "eval_every")):
            written = getattr(getattr(config, section), name)
            if written.endswith("%") and f"{section}.{name}" not in axes:
                steps = max(int(durations.parse(written)[0] * length / 100), 1)
                advice = f"give {section}.{name} in steps, not as {written} of each run"
                found.append(Change(advice, section, {name: f"{steps} steps"}))
        if config.optimizer.schedule in ("cosine", "linear") and "optimizer.schedule" not in axes:
            if "train.duration" in axes and not config.optimizer.decay:
                found.append(Change("use optimizer.schedule: wsd", "optimizer", {"schedule": "wsd"}))
        return found + [VOUCH] * bool(config.train.callbacks and not self.spec.settings.checkpoints.share)

    def _share_after(self, changes: Sequence[Change]) -> float:
        paths = []
        for trial in itertools.islice(self.trials, MOST_TRIED):
            config = _config(trial)
            for change in (x for x in changes if x.values):
                section = getattr(config, change.section).model_copy(update=change.values)
                config = config.model_copy(update={change.section: section})
            root = self._vouched_root(trial) if VOUCH in changes else trial.root
            paths.append(replace(trial.recipe.trajectory(config, self._scale(trial), ()), root=root))
        return _share(paths)

    def _vouched_root(self, trial: TrialSpec) -> str:
        options = self.spec.settings.checkpoints.model_copy(update={"share": True})
        settings = self.spec.settings.model_copy(update={"checkpoints": options})
        return lineage.root(trial, settings)


def _config(trial: TrialSpec) -> TrainingConfig:
    assert isinstance(trial.config, TrainingConfig)
    return trial.config


def _share(paths: Sequence[Trajectory]) -> float:
    alone = sum(path.end for path in paths)
    return steps_to_train((path, 0) for path in paths) / alone if alone else 1.0


def _is_known(trial: TrialSpec, path: Trajectory) -> bool:
    """A checkpoint in `train.load` may hold a step of its own."""
    if not trial.recipe.forks_at_any_step:
        return False
    config = _config(trial)
    load = config.train.load
    if load.path and load.strategy != "never" and load.trainer is not False:
        if not any(Path(load.path).glob("*.safetensors")):
            return False
    return path.exact or bool(config.tokens_per_step() and "epoch" not in timing.units(config))
