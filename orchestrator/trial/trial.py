"""Defines what your own function, or a recipe, sees of the sweep."""

import os
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from orchestrator.core.records import Warned
from orchestrator.trial.context import TrialContext
from orchestrator.trial.saver import Save

if TYPE_CHECKING:
    import torch

Built = TypeVar("Built")


class Trial:
    """One trial, on one of its workers.

    Attributes:
        id: The trial's id.
        seed: Python, NumPy and torch have been seeded with it.
        folds: The spec's number of `folds`, or None.
        rank, world_size: This worker's place in the group. `torch.distributed` is initialised.
        device: This worker's `torch.device`.
        context: What the built-in recipes and the worker need besides. It is internal, and may change in any release.
    """

    def __init__(self, context: TrialContext, device: "torch.device") -> None:
        self.id = context.id
        self.seed = context.task.seed
        self.folds = context.task.folds
        self.rank = context.ranks.rank
        self.world_size = context.ranks.size
        self.device = device
        self.context = context

    @property
    def fold(self) -> int | None:
        """Under `folds`, the one to hold out, from 0. Otherwise it is None."""
        return self.context.ask_for_fold()

    @property
    def folder(self) -> Path:
        """The trial's own folder for outputs. It is kept in the store, and is there again after a resume."""
        return self.context.workspace.outputs

    @property
    def checkpoint(self) -> Path | None:
        """A folder to continue from, filled by an earlier `save`. Only read from it."""
        return self.context.saver.resume_folder()

    def report(
        self,
        metrics: Mapping[str, object],
        step: int | None = None,
        save: Save | None = None,
        *,
        export: Save | None = None,
        progress: float | None = None,
        due: bool | None = None,
        last: bool = False,
    ) -> None:
        """Record an evaluation. Every rank calls this, and rank 0's metrics count.

        When the trial is stopped or paused, this raises a BaseException.

        Args:
            step: By default one more than the last.
            save: Writes a checkpoint into the folder that it is given. It is called only when one is wanted, on
                every rank with a folder of its own, and the folders are merged.
            export: Writes the weights that outlive the trial, where those differ from what `save` writes.
            progress: What schedulers compare trials at. By default the step.
            due: Whether to write a checkpoint to resume from. By default, so often that saving takes
                about 2% of the time.
            last: No report will follow, so stopping the trial here would save nothing.
        """
        self.context.reporter.report(metrics, step, save=save, export=export, progress=progress, due=due, last=last)

    def heartbeat(self, step: int, save: Save | None = None, *, due: bool | None = None) -> None:
        """Save if that is due, and let a stop take effect. It is cheap, and every rank calls it between reports."""
        self.context.reporter.heartbeat(step, save=save, due=due)

    def log(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        """Record rank 0's metrics without waiting for a decision. They do not count towards the score.

        Args:
            step: The step to record the metrics at. By default it is the last report's step, raised if need be so that
                it is past every default step that one of these metrics has had. Steps that you gave do not affect it.
        """
        self.context.reporter.log(metrics, step)

    def log_artifact(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Copy a file or a folder to the store, and from there to the trial's MLflow run, by default under its name."""
        self.context.log_artifact(path, name)

    def cached(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Return the object that this worker keeps under `key` for later trials, built if need be.

        `build` draws from a fixed seed of its own, so a trial gives the same result on a new worker and a used one.
        What the last two trials have not asked for is let go once it takes a GiB. An object that your function changes
        is built again for the next trial. A recipe must not change it.
        """
        return self.context.cached(key, build)

    def shared(self, key: str, build: Callable[[Path], None]) -> Path:
        """Return the folder that the store keeps under `key` for all its sweeps, built if need be. Only read from it.

        The first trial that asks for a key calls `build` with an empty folder to fill, and the others wait for that.
        For your own function, it is built again when the code of `build` changes, or a file or a value it uses.
        """
        return self.context.shared(key, build)

    def warn(self, message: str, topic: str = "") -> None:
        """Show this once in the sweep's own output. Of several with one `topic`, only the first is shown."""
        self.context.tell(Warned(id=self.id, text=message, topic=topic))

    def cancel(self, reason: str) -> None:
        """End the trial as cancelled, with the score that it has. Every rank calls this, and it does not return."""
        self.context.reporter.cancel(reason)
