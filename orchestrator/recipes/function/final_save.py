"""Takes the model that a function has saved once, at its end and into its trial's folder, for its weights."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.recipes.capture.final_model import OutputModels, store_final_weights
from orchestrator.recipes.capture.taps.best_state import observed
from orchestrator.trial.trial import Trial

LOOKING_SHARE = 0.02  # the most of a trial's time that goes to listing a folder with many files
QUICK_LOOK = 0.002  # a listing that takes fewer seconds is made at every report


@contextlib.contextmanager
def keeping_final_model(trial: Trial) -> Iterator[None]:
    """Watch the function that runs in the block, and store its model if it ends well. Only rank 0 acts."""
    observed.reset()
    if trial.rank > 0:
        yield
        return
    watch = _FolderWatch(trial)
    trial.context.reporter.on_report = watch.on_report
    yield
    watch.store()


class _FolderWatch:
    """Follows on rank 0 how many reports a function makes before a model appears in the trial's folder."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._context = trial.context
        self._has_offered_weights = trial.context.resume.source is not None
        self._first_report_with_model: int | None = None  # its place among the trial's reports
        self._next_look = 0.0
        # The folder is watched only once the function asks for it, since asking shows that it keeps files of its own.
        self._models: OutputModels | None = None
        workspace = trial.context.workspace
        workspace.on_outputs = self._watch
        if workspace.were_outputs_asked_for:
            self._watch(workspace.outputs)

    def _watch(self, folder: Path) -> None:
        self._models = OutputModels(folder)

    def on_report(self, offers_weights: bool) -> None:
        """Look for a model, unless the function gives its weights to its reports."""
        self._has_offered_weights |= offers_weights
        started = time.monotonic()
        if self._has_offered_weights or self._first_report_with_model is not None or started < self._next_look:
            return
        if self._models and self._models.find():
            self._first_report_with_model = self._context.position.reports - 1
        seconds = time.monotonic() - started
        if seconds > QUICK_LOOK:
            self._next_look = started + seconds / LOOKING_SHARE

    def store(self) -> None:
        """Once the function has returned, store its model, unless it has saved before its last report."""
        context = self._context
        if context.reporter.stopped or self._has_offered_weights:
            return
        first = self._first_report_with_model
        has_saved_earlier = first is not None and first < context.position.reports - 1
        if not has_saved_earlier and self._models and self._models.find():
            with context.alone():
                store_final_weights(
                    self._trial,
                    self._models.copy_to,
                    is_only_save=True,
                    is_best_state=observed.is_back_at_best,
                    is_last_state=observed.has_stepped and not observed.is_back_at_best,
                )
