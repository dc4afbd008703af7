"""Reads the tables and the model's files of a stored `chat` trial again, to see whether a fix changes its score.

What is not on this machine, has changed since or cannot be read shows nothing, so the trial then stays fresh.
"""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import numpy
from tokenizers import Tokenizer

from orchestrator.core.errors import TrialError
from orchestrator.core.trial_record import TrialRecord
from orchestrator.data import tables
from orchestrator.data.faults import Faults
from orchestrator.outcomes.migrations import stored_files
from orchestrator.outcomes.migrations.correction import Evidence
from orchestrator.outcomes.migrations.stored_files import SplitFiles
from orchestrator.recipes.chat import conversations, saved_settings, splits, trees
from orchestrator.recipes.chat.recipe import cut_splits
from orchestrator.recipes.chat.sections import Data
from orchestrator.training import starting_point


def was_cut_differently(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the trial cut examples that are now kept whole, or are cut in another place."""
    data = record.config["data"]
    if data["padding_quantile"] not in (0, 1):
        return True
    evaluators = tuple(f"eval/{name}/" for name in record.config["train"]["evaluators"])
    if any(objective.metric.startswith(evaluators) for objective in evidence.objectives):
        return True
    cut = cut_splits(record)
    is_cut_alike = data.get("text") and cut == {"train"} and data["max_length"] != 512  # a whole text keeps its start
    return bool(cut) and not is_cut_alike


def scored_other_rows(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether copies of conversations change the rows that the trial trains on or scores."""
    files = stored_files.split_files(record, evidence)
    try:
        keys = Data.model_validate(record.config["data"]).model_dump_json(include=splits.DECIDING_KEYS)
    except ValueError:  # a key is hidden as a secret
        return False
    return bool(files) and _has_copies(files, keys)


@functools.cache
def _has_copies(files: SplitFiles, data_keys_json: str) -> bool:
    data = Data.model_validate_json(data_keys_json)
    readings = {name: conversations.read(table, data, name) for name, table in stored_files.tables_of(files).items()}
    if any(reading.has_failed for reading in readings.values()):
        return False
    if "validation" in readings:
        try:
            return any(turns.any() for turns in splits.split(readings, data).trained_turns.values())
        except TrialError:  # nothing is left to score
            return True
    train = readings["train"]
    roots = numpy.flatnonzero(train.usable & (train.parents == trees.NO_PARENT))
    return not numpy.array_equal(train.turn_digests.first_copies(roots), roots)


class _ModelFiles(NamedTuple):
    """What a model's small files say of its special tokens. Each token is given as its text."""

    start: str  # what the tokenizer puts before a text
    eos: str
    stops: list[str]  # the tokens at which the model's own settings stop
    chat_template: str


@functools.cache
def _read_model_files(folder: Path | None) -> _ModelFiles | None:
    """Read a model's files without transformers, whose import would slow every command on the sweep."""
    if folder is None or not (folder / "tokenizer.json").exists():
        return None
    settings = {}
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        with contextlib.suppress(TrialError):
            settings |= starting_point.read_settings(folder / name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoding = tokenizer.encode("a")
    stops = settings.get("eos_token_id")
    eos = settings.get("eos_token") or ""
    template_file = folder / "chat_template.jinja"
    return _ModelFiles(
        start="".join(encoding.tokens[: [*encoding.special_tokens_mask, 0].index(0)]),
        eos=eos["content"] if isinstance(eos, dict) else eos,
        stops=list(filter(None, map(tokenizer.id_to_token, [stops] if isinstance(stops, int) else stops or []))),
        chat_template=template_file.read_text() if template_file.exists() else str(settings.get("chat_template") or ""),
    )


def _used_markers(record: TrialRecord, model: _ModelFiles) -> bool:
    template = record.config["data"]["template"]
    return template == "markers" or (template == "auto" and not model.chat_template)


def began_with_other_tokens(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the trial's markers lacked the model's BOS, or its whole texts had that twice."""
    model = _read_model_files(stored_files.model_folder(record, evidence))
    data = record.config["data"]
    if model is None:
        return False
    if data.get("text"):
        return bool(model.start) and _any_begins(stored_files.split_files(record, evidence), data["text"], model.start)
    has_system_text = data["system"] or data["messages"]
    first_markers = [data["prompt_start"], *([data["system_start"]] if has_system_text else [])]
    return _used_markers(record, model) and not all(marker.startswith(model.start) for marker in first_markers)


@functools.cache
def _any_begins(files: SplitFiles, column: str, start: str) -> bool:
    texts = (text for table in stored_files.tables_of(files).values() for text in tables.texts(table, column, Faults()))
    return any(text.startswith(start) for text in texts)


def could_not_stop(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the trial's end of a turn, or its marker tokens, would now be trained where they were not."""
    if any("does not learn to stop" in text for text in record.warnings.values()):
        return True
    data = record.config["data"]
    if not record.config["lora"]["enabled"]:
        return False
    model = _read_model_files(stored_files.model_folder(record, evidence))
    if model is None:
        return False
    uses_markers = _used_markers(record, model)
    if uses_markers and data["add_marker_tokens"] and not record.config["lora"]["unfreeze"]:
        return True
    eos = data["tokenizer_kwargs"].get("eos_token", model.eos)
    written = eos if uses_markers or data.get("text") else model.chat_template.replace("eos_token", eos)
    return bool(written and model.stops) and not any(stop in written for stop in model.stops)


def loaded_other_adapter(record: TrialRecord, evidence: Evidence) -> bool:
    """Tell whether the trial ran a saved adapter at another scale than it was saved with."""
    path = evidence.file("train.load.path") if record.config["train"]["load"]["strategy"] != "never" else None
    try:
        folder = starting_point.find_latest(Path(path)) if path else None
        saved = saved_settings.read_adapter(folder) if folder else None
    except TrialError:
        return False
    if saved is None:
        return False
    lora = record.config["lora"]
    has_other_scale = (saved.alpha, saved.rslora, saved.dora) != (lora["alpha"], lora["rslora"], lora["dora"])
    return has_other_scale or bool(saved.alpha_pattern)
