"""Tells whether a script is given its fold, and how to give it."""

import re
from collections.abc import Iterator, Mapping

from orchestrator.core.assignment import InputFile
from orchestrator.core.usercode import CONFIG_KEY
from orchestrator.recipes import placeholders
from orchestrator.recipes.script import params_file_readers
from orchestrator.recipes.script.config import Config
from orchestrator.recipes.script.config_files import config_file

FOLD_VARIABLE = re.compile(rb"SWEEP_TRIAL_FOLD\b")  # the names of two other variables begin like it


def placeholders_by_key(config: Config, inputs: Mapping[str, InputFile]) -> Iterator[tuple[str, set[str]]]:
    """Yield each key whose value is filled in, with the names of the placeholders in it."""
    yield "command", placeholders.names_in_words(config.command)
    yield "resume", placeholders.names_in_words(config.resume)
    yield from placeholders.by_param(config.params)
    file = config_file.among(inputs, config.config)
    if file:
        yield CONFIG_KEY, placeholders.names_in_params(file.untouched_texts(config.params))


def how_to_pass_fold(config: Config, inputs: Mapping[str, InputFile], passes_params: bool) -> str | None:
    """Return what to add to the spec for the script to get its fold, or None if it has a way to get it already."""
    keys = {key.partition(".")[0] for key, names in placeholders_by_key(config, inputs) if "fold" in names}
    if not keys.isdisjoint(("command", CONFIG_KEY)):
        return None
    if "params" in keys and (passes_params or params_file_readers.is_named_by_program(config, inputs)):
        return None
    if params_file_readers.is_named_by_program(config, inputs, FOLD_VARIABLE):
        return None
    if passes_params:
        return f'Put this line in the spec, naming the script\'s own option:\n  params.fold: "{placeholders.FOLD}"'
    return f'Add this item to `command`, naming the script\'s own option:\n  "--fold={placeholders.FOLD}"'
