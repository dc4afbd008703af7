"""Fills in placeholders such as `{trial.folder}`, whose values only the worker knows."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.core.values import flatten

if TYPE_CHECKING:
    from orchestrator.trial.trial import Trial

PLACEHOLDER = re.compile(r"\{trial\.(\w+)\}")
FOLD = "{trial.fold}"
OF_FOLDS = frozenset({"fold", "folds"})  # only a trial under `folds` has these
WHOLE_NUMBERS = frozenset({"seed", *OF_FOLDS})
OUTPUT_NAME = re.compile(
    r"(?:.*[._-])?(?:out|output|save|log|logging|ckpt|checkpoint|work|result|run|default_root)s?[._-]?(?:dir|folder)"
    r"|(?:.*[._-])?(?:out|output|save)[._-]?path|out|output",
    re.IGNORECASE,
)
NO_FIXED_FOLDER = re.compile(r"\{|^-|^/dev/")  # a placeholder, the next option, or a device
LOOKS_LIKE_A_PATH = re.compile(r"[/.]|^out")


def trial_values(trial: "Trial") -> dict[str, str]:
    """Return the text for each placeholder that any recipe fills in, by the name that follows `trial.`."""
    task = trial.context.task
    return {"id": trial.id, "seed": str(trial.seed), "folder": str(trial.folder)} | fold_values(task.fold, task.folds)


def fold_values(fold: int | None, folds: int | None) -> dict[str, str]:
    """Return the texts for `{trial.fold}` and `{trial.folds}`, or nothing for a trial without folds."""
    return {} if fold is None else {"fold": str(fold), "folds": str(folds)}


def params_for(trial: "Trial", params: dict[str, Any]) -> dict[str, Any]:
    """Return a function's own copy of the params, with their placeholders filled in."""
    own_params = copy.deepcopy(params)
    return fill_params(own_params, trial_values(trial)) if is_in(own_params) else own_params


def names_in_words(words: Iterable[str]) -> set[str]:
    """Return the names of the placeholders in the words of a command."""
    return {name for word in words for name in PLACEHOLDER.findall(word)}


def names_in_params(value: object) -> set[str]:
    """Return the names of the placeholders that are filled in within a param, or within anything nested in it."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return {name for item in items for name in names_in_params(item)}
    return names_in_words([value]) if isinstance(value, str) and is_in(value) else set()


def by_param(params: dict[str, Any]) -> Iterator[tuple[str, set[str]]]:
    """Yield the spec key of each param that has placeholders, with their names."""
    for name, value in flatten(params).items() if is_in(params) else ():
        yield f"params.{name}", names_in_params(value)


def keys_that_need_folds(names_by_key: Iterable[tuple[str, set[str]]]) -> list[str]:
    """Return those of the keys that hold a placeholder which only a trial under `folds` has."""
    return [key for key, names in names_by_key if names & OF_FOLDS]


def fill_text(text: str, replacements: Mapping[str, str]) -> str:
    """Return the text with its placeholders replaced. Unknown ones stay as they are."""
    return PLACEHOLDER.sub(lambda match: replacements.get(match[1], match[0]), text)


def is_in(value: object) -> bool:
    """Tell whether a param, or anything nested in it, has a placeholder to fill in.

    Only the first word of a string is looked at. So a path or a name counts, while a sentence that mentions a
    placeholder later on, such as a prompt, does not.
    """
    if isinstance(value, dict):
        return any(is_in(item) for item in value.values())
    if isinstance(value, list):
        return any(is_in(item) for item in value)
    if not isinstance(value, str) or not value.strip():
        return False
    first_word = value.split(maxsplit=1)[0]
    return PLACEHOLDER.search(first_word) is not None


def fill_params(value: Any, replacements: Mapping[str, str]) -> Any:
    """Return a copy of the params with their placeholders replaced. A bare seed or fold becomes an integer."""
    if isinstance(value, dict):
        return {name: fill_params(item, replacements) for name, item in value.items()}
    if isinstance(value, list):
        return [fill_params(item, replacements) for item in value]
    bare = PLACEHOLDER.fullmatch(value) if isinstance(value, str) else None
    if bare and bare[1] in WHOLE_NUMBERS and bare[1] in replacements:
        return int(replacements[bare[1]])
    return fill_text(value, replacements) if is_in(value) else value


def fixed_outputs(params: dict[str, Any], command: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the spec key and the path of each output folder that has no placeholder, so that all trials write to it.

    Output folders are recognized by the name of their param or option, such as `output_dir`.
    """
    for name, value in flatten(params).items():
        if is_fixed_output(name, value):
            yield f"params.{name}", value
    for name, value in _options(command):
        if is_fixed_output(name, value):
            yield "command", value


def _options(command: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each `name=value` and each `--name value` in a command."""
    for word, next_word in zip(command, [*command[1:], ""], strict=False):
        option, equals_sign, value = word.partition("=")
        name = option.lstrip("-+")
        if equals_sign:
            yield name, value
        elif word.startswith("--"):
            yield name, next_word


def is_fixed_output(name: str, value: object) -> bool:
    """Tell whether a param or an option seems, by its name, to be an output folder, and is the same for all trials."""
    if not isinstance(value, str) or not value:
        return False
    if not OUTPUT_NAME.fullmatch(name) or NO_FIXED_FOLDER.search(value):
        return False
    is_vague_name = name in ("out", "output")
    return not is_vague_name or LOOKS_LIKE_A_PATH.search(value) is not None
