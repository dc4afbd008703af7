"""Writes the config file of a script for an export, with the values of the exported trial."""

import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usercode import CONFIG_KEY
from orchestrator.recipes.placeholders import fold_values
from orchestrator.recipes.script.config_files.config_file import REDACTED, ConfigFile
from orchestrator.store.sweeps import SweepStore

OUTPUT_FOLDER = "trial"  # stands for the trial's own folder, so that a run of the file overwrites nothing in the store


class ExportedConfig(NamedTuple):
    """What a trial's config file adds to its export."""

    files: dict[str, str]  # the text of each, by its path in the export
    notes: list[str]


def exported_config(
    store: SweepStore, record: TrialRecord, settings: Mapping[str, Any], taken_names: Collection[str]
) -> ExportedConfig:
    """Return the trial's config file with its params laid over it, or nothing if it has no such file.

    Args:
        settings: The stored keys of the trial, as they were at its score.
        taken_names: The export's other files. If one has the config file's name, that goes into a folder.
    """
    if not settings.get("command") or not settings.get(CONFIG_KEY):
        return ExportedConfig(files={}, notes=[])
    folder = store.trial_folder(record.id, CONFIG_KEY)
    name = os.path.basename(settings[CONFIG_KEY])
    stored_names = store.files.list(folder)
    if name not in stored_names:  # the file has been renamed, or its path came from the environment
        name = min(stored_names, default=name)
    stored = store.files.read(f"{folder}/{name}")
    if stored is None:
        note = f"The export lacks {settings[CONFIG_KEY]}, which was not stored, since it may hold a secret."
        return ExportedConfig(files={}, notes=[note])
    text = stored.decode()
    trial_values = {
        "id": record.id,
        "seed": str(record.seed),
        "folder": OUTPUT_FOLDER,
        "checkpoint": f"{OUTPUT_FOLDER}/checkpoint",
        **fold_values(record.fold, settings.get("folds")),
    }
    filled = ConfigFile(name, text).for_trial(settings.get("params", {}), trial_values)
    path = f"{CONFIG_KEY}/{name}" if name in taken_names else name
    notes = [f"{path} has {REDACTED} in place of each secret."] if REDACTED in text else []
    return ExportedConfig(files={path: filled}, notes=notes)
