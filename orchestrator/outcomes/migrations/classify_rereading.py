"""Reads the tables and the saved model of a stored `classify` trial again, to see whether a fix changes its score.

What is not on this machine, has changed since or cannot be read shows nothing, so the trial then stays fresh.
"""

import functools
from pathlib import Path

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.core.trial_record import TrialRecord
from orchestrator.data.faults import Faults
from orchestrator.outcomes.migrations import stored_files
from orchestrator.outcomes.migrations.correction import Evidence
from orchestrator.outcomes.migrations.stored_files import SplitFiles
from orchestrator.recipes.classify import heads, reading, saved, splitting
from orchestrator.recipes.classify.classes import ClassLookup, sorted_names
from orchestrator.recipes.classify.config import FALLBACK_MAX_LENGTH, Config, Data
from orchestrator.training import starting_point

MAX_SPECIAL_TOKENS = 4  # around a pair of texts
READINGS_KEPT = 8


def scored_other_rows(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether keeping the copies of a text on one side changes the rows that the trial trains on or scores."""
    files = stored_files.split_files(record, evidence)
    config = _config(record)
    if not files or not config:
        return False
    split_keys = {*reading.DECIDING_KEYS, "validation_fraction", "sample", "split_seed"}
    return _copies_change_splits(files, config.data.model_dump_json(include=split_keys))


@functools.cache
def _copies_change_splits(files: SplitFiles, data_keys_json: str) -> bool:
    data = Data.model_validate_json(data_keys_json)
    readings = _readings(files, data)
    if not readings:
        return False
    rows = {split: reading.usable_rows(source) for split, source in readings.items()}
    # If no two digests are equal, the splits are those that were made without regard to copies.
    without_copies: dict[str, splitting.UsableRows] = {}
    first_digest = 0
    for split, usable in rows.items():
        without_copies[split] = usable._replace(digests=first_digest + numpy.arange(len(usable.numbers)))
        first_digest += len(usable.numbers)
    try:
        before = splitting.choose_rows(without_copies, data).rows
        now = splitting.choose_rows(rows, data).rows
    except TrialError:  # nothing is left to score
        return True
    return not all(numpy.array_equal(before[split].numbers, now[split].numbers) for split in now)


def skipped_other_spellings(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the trial left out rows whose label is a declared class in another letter case or spacing."""
    config = _config(record)
    readings = _readings(stored_files.split_files(record, evidence), config.data) if config else None
    if not config or not readings or config.data.task == "regression":
        return False
    classes = reading.classes_of(readings, config.data)
    if not classes.is_declared or classes.is_multi_hot:
        return False
    lookup = ClassLookup(classes.names)
    names = [name for source in readings.values() for name in sorted_names(source.labels)]
    return any(lookup.find(name) != lookup.find(name, exactly=True) for name in names)


def started_from_other_model(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the trial lost a head that is now kept, or ran a loaded model with another class order or length."""
    config = _config(record)
    if not config:
        return False
    load = config.train.load
    load_path = evidence.file(saved.LOAD_KEY) if load.strategy != "never" else None
    try:
        load_folder = starting_point.find_latest(Path(load_path)) if load_path else None
        is_load_unknown = load.path and not load_path and record.inputs.get(saved.LOAD_KEY) not in (None, "absent")
        if is_load_unknown:
            return False
        head = saved.head_to_load(load_folder, config) if load_folder else _head_of_model(record, evidence, config)
        saved_length = saved.inputs_to_load(load_folder).max_length if load_folder else None
    except TrialError:
        return False
    files = stored_files.split_files(record, evidence)
    readings = _readings(files, config.data) if head or saved_length else None
    if not readings:
        return False
    if head and _head_differs(head, readings, config.data):
        return True
    if load_folder is None or saved_length is None or config.data.max_length:
        return False
    is_shorter = saved_length < _usual_max_length(load_folder)
    return is_shorter and _may_exceed(files, tuple(config.data.text_columns), saved_length)


def _head_differs(head: saved.SavedHead, readings: dict[str, reading.Reading], data: Data) -> bool:
    """Tell whether the trial would now start with another head, or read a loaded one's outputs in another order."""
    try:
        choice = reading.choose_head(readings, data, head)
    except TrialError:  # the head was dropped or misread in silence, where the spec must now say what is meant
        return True
    if head.key == saved.NAME_KEY:
        return choice.is_kept
    if data.task == "regression":
        return False
    return choice.outputs != heads.new_head(reading.classes_of(readings, data).names).outputs


def _head_of_model(record: TrialRecord, evidence: Evidence, config: Config) -> saved.SavedHead | None:
    """Return the head of `model.name`. A hub model shows it only if its config is in this machine's cache."""
    if not saved.uses_head_of_model(config):
        return None
    folder = evidence.file(saved.NAME_KEY)
    if folder:
        return saved.head_in_export(Path(folder), saved.NAME_KEY, config)
    hub_folder = stored_files.model_folder(record, evidence)
    if hub_folder is None:
        return None
    return saved.head_in_config(starting_point.read_settings(hub_folder / "config.json"), None, saved.NAME_KEY, config)


def _usual_max_length(folder: Path) -> int:
    """Return the length that the model in this folder has when no key sets one, as far as the folder shows."""
    config_file = folder / "config.json"
    settings = starting_point.read_settings(config_file) if config_file.exists() else {}
    return int(min(settings.get("max_position_embeddings", FALLBACK_MAX_LENGTH), FALLBACK_MAX_LENGTH))


@functools.cache
def _may_exceed(files: SplitFiles, text_columns: tuple[str, ...], max_length: int) -> bool:
    """Tell whether any row has enough bytes for more than so many tokens. No tokenizer is at hand to count them."""
    for table in stored_files.tables_of(files).values():
        for _, cells in table.rows(text_columns, faults=Faults()):
            size = sum(len(str(cell).encode(errors="replace")) for cell in cells.values())
            if size + MAX_SPECIAL_TOKENS > max_length:
                return True
    return False


def _config(record: TrialRecord) -> Config | None:
    """Return the trial's keys about its model and its data, or None if one of them is hidden as a secret."""
    train = record.config.get("train", {})
    values = {
        "model": record.config.get("model", {}),
        "data": record.config.get("data", {}),
        "train": {name: train[name] for name in ("duration", "load") if name in train},
    }
    try:
        return Config.model_validate(values)
    except ValueError:
        return None


def _readings(files: SplitFiles, data: Data) -> dict[str, reading.Reading] | None:
    """Return the tables as they are read with the data's own classes, or None if no trial can have trained on them."""
    return _read(files, data.model_dump_json(include=reading.DECIDING_KEYS)) if files else None


@functools.lru_cache(READINGS_KEPT)
def _read(files: SplitFiles, data_keys_json: str) -> dict[str, reading.Reading] | None:
    data = Data.model_validate_json(data_keys_json)
    try:
        readings = reading.scan(stored_files.tables_of(files), data, Faults(skip=True))
        if data.task == "regression":
            return readings
        classes = reading.classes_of(readings, data)
        reading.assign_classes(readings, data, heads.new_head(classes.names))
    except TrialError:
        return None
    return readings if classes.is_multi_label or len(classes.names) > 1 else None
