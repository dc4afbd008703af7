"""Finds the model that a program has saved in its trial's folder, and stores what it saved at its end as weights."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from orchestrator.core.messages import FinalSave
from orchestrator.recipes.capture.listing import Listing, list_files
from orchestrator.recipes.capture.taps.model_files import STEP_FOLDER, is_model, may_be_weights
from orchestrator.trial.saver import Save
from orchestrator.trial.trial import Trial

LOG_SUFFIXES = (".log", ".out", ".err")


class OutputModels:
    """The models that this attempt has written into the trial's folder."""

    def __init__(self, folder: Path, without: Collection[Path] = ()) -> None:
        """Take note of what the folder holds already. The subfolders in `without` are never looked at."""
        self._folder = folder
        self._without = without
        self._before = list_files(folder, without)
        self._no_models: Listing = {}  # so that a file is read only once

    def _written(self) -> Listing:
        return dict(list_files(self._folder, self._without).items() - self._before.items())

    def find(self) -> list[str]:
        """Return the paths of the models."""
        written = self._written()
        models = [path for path, _ in written.items() - self._no_models.items() if is_model(path)]
        self._no_models = {path: stamp for path, stamp in written.items() if path not in models}
        return models

    def find_any(self) -> list[str]:
        """Return the paths of the models, or else of the files that may be one in a format that we do not know."""
        models = self.find()
        if models:
            return models
        files = [path for path in self._written() if not _is_log(path)]
        return [path for path in files if may_be_weights(path)] or files

    def copy_to(self, target: Path) -> None:
        """Copy the models, and what was written beside them such as a tokenizer, from their common folder down."""
        folders = {os.path.dirname(path) for path in self.find_any()}
        # Of a trainer's checkpoints only the latest is wanted, and none if the program has saved a model besides.
        step_folders = {folder for folder in folders if STEP_FOLDER.fullmatch(os.path.basename(folder))}
        folders = folders - step_folders or set(sorted(step_folders, key=os.path.getmtime)[-1:])
        root = os.path.commonpath(folders or [self._folder])
        for path in self._written():
            if os.path.dirname(path) in folders and not _is_log(path) and os.path.isfile(path):
                copy = target / os.path.relpath(path, root)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)


def _is_log(path: str) -> bool:
    return path.endswith(LOG_SUFFIXES) or "tfevents" in os.path.basename(path)


def store_final_weights(
    trial: Trial, copy: Save, *, is_only_save: bool, is_best_state: bool, is_last_state: bool = False
) -> None:
    """Store what the program has saved at its end. The driver finds the report that it belongs to.

    All ranks that act together call this, and `copy` fills a folder with the rank's files. `FinalSave` has the flags.
    """
    context = trial.context
    step = context.position.step
    name = f"{context.saver.new_name(step)}-weights"
    is_best_state = is_best_state or context.saver.has_restored_best
    context.tell(
        FinalSave(name=name, is_only_save=is_only_save, is_best_state=is_best_state, is_last_state=is_last_state)
    )
    if context.storage.keeps_weights:
        context.saver.save_weights(name, copy, step)
