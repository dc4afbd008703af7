"""Takes the model that a function has saved once, at its end and into its trial's folder, for its weights."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.core.errors import NoObjective
from orchestrator.core.evaluation import NO_WEIGHTS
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
        self._is_resumed = trial.context.resume.source is not None
        self._has_offered_weights = False  # in this attempt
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
        is_settled = self._has_offered_weights or self._is_resumed or self._first_report_with_model is not None
        if is_settled or started < self._next_look:
            return
        if self._models and self._models.find():
            self._first_report_with_model = self._context.position.reports - 1
        seconds = time.monotonic() - started
        if seconds > QUICK_LOOK:
            self._next_look = started + seconds / LOOKING_SHARE

    def store(self) -> None:
        """Once the function has returned, store its model if that goes with its score."""
        context = self._context
        if context.reporter.stopped or self._has_offered_weights:
            return
        is_scored_by_weights = not context.judging.objectives
        if self._models and (self._models.find_any() if is_scored_by_weights else self._is_saved_at_end(self._models)):
            with context.alone():
                store_final_weights(
                    self._trial,
                    self._models.copy_to,
                    is_only_save=True,
                    is_best_state=observed.is_back_at_best,
                    is_last_state=observed.has_stepped and not observed.is_back_at_best,
                )
        elif is_scored_by_weights and not self._is_resumed:  # an earlier attempt may have given its reports some
            raise NoObjective(NO_WEIGHTS)

    def _is_saved_at_end(self, models: OutputModels) -> bool:
        """Tell whether the folder has a model, and had none before the last report."""
        first = self._first_report_with_model
        has_saved_earlier = first is not None and first < self._context.position.reports - 1
        return not self._is_resumed and not has_saved_earlier and bool(models.find())
