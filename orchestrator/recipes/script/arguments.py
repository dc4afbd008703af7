"""Turns a trial's params into a script's arguments or environment variables, in each of the argument styles."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

Style = Literal["equals", "space", "hydra", "hydra_append", "hydra_override", "json", "json_file", "env", "none"]
STYLES: tuple[str, ...] = get_args(Style)
# The styles that give each param words of its own, and what they put before its name.
OPTION_PREFIXES = {"equals": "--", "space": "--", "hydra": "", "hydra_append": "+", "hydra_override": "++"}
PARAMS_PLACEHOLDER = re.compile(r"\{params(?::(?P<style>\w+))?\}")
RESERVED_VARIABLE = re.compile(
    r"PATH|HOME|PYTHONPATH|LD_\w+|SWEEP_\w+|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
PLAIN_FOR_HYDRA = re.compile(r"[\w/:+.$%*@?|-]+", re.ASCII)
QUOTE_OR_END = re.compile(r"(?P<backslashes>\\*)(?P<quote>'|\Z)")
WANDB_EXPONENT_THRESHOLD = 1e21  # W&B's server writes whole numbers from this size on with an exponent


class Spelling(NamedTuple):
    """How names and values are written out, whatever the style."""

    flags: bool = False  # true is a bare `--name`, and false is left out
    python_constants: bool = False  # True, False and None, in place of JSON's words
    nulls: bool = False  # null params are passed too
    wandb: bool = False  # as W&B's agent writes them
    restores_dots: bool = False  # %2E in a name is a dot, see `protect_dots`


def styles_used(command: Sequence[str], default_style: str) -> set[str]:
    """Return the styles that the command's `{params}` placeholders ask for, or the default if it has none."""
    matches = [PARAMS_PLACEHOLDER.fullmatch(word) for word in command]
    styles = {match["style"] or default_style for match in matches if match}
    return styles or {default_style}


def protect_dots(name: str) -> str:
    """Escape the dots in a name of W&B's or Hydra's, which a spec would otherwise read as nesting.

    A dot becomes `%2E`. A `%` that would itself be read as such an escape becomes `%25`.
    """
    return re.sub(r"%(?=2E|25)", "%25", name).replace(".", "%2E")


def restore_dots(name: str) -> str:
    """Undo `protect_dots`."""
    return name.replace("%2E", ".").replace("%25", "%")


def _with_dots_in_keys(value: Any) -> Any:
    """Undo `protect_dots` in the keys of a mapping, at any depth."""
    if not isinstance(value, dict):
        return value
    return {restore_dots(name): _with_dots_in_keys(item) for name, item in value.items()}


def named(params: Mapping[str, Any], groups: Collection[str], spelling: Spelling) -> dict[str, Any]:
    """Return the params flattened, with each value under the dotted name that the script knows it by.

    A mapping whose dotted name is in `groups` stays one value. Null params are left out unless the spelling passes
    them.
    """
    keeps_nulls = spelling.wandb or spelling.nulls
    values = {name: value for name, value in _leaves(params, groups) if keeps_nulls or value is not None}
    if spelling.restores_dots:
        values = _with_dots_in_keys(values)
    return dict(sorted(values.items())) if spelling.wandb else values


def _leaves(tree: Mapping[str, Any], groups: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each leaf. An empty mapping and a group count as leaves."""
    for name, value in tree.items():
        dotted_name = prefix + name
        if isinstance(value, dict) and value and dotted_name not in groups:
            yield from _leaves(value, groups, prefix=f"{dotted_name}.")
        else:
            yield dotted_name, value


def whole_floats_as_ints(value: Any) -> Any:
    """Return the value with each whole float, such as 3.0, turned into an int, at any depth of mappings and lists.

    W&B's server writes 3.0 as `3`, so a script that was written for W&B's agent expects an int. A number that is large
    enough for the server to write it with an exponent stays a float.
    """
    if isinstance(value, dict):
        return {name: whole_floats_as_ints(item) for name, item in value.items()}
    if isinstance(value, list):
        return [whole_floats_as_ints(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < WANDB_EXPONENT_THRESHOLD:
        return int(value)
    return value


def without_nulls(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the params without the keys whose value is null, at any depth of mappings."""
    return {
        name: without_nulls(value) if isinstance(value, dict) else value
        for name, value in params.items()
        if value is not None
    }


def value_text(value: Any, spelling: Spelling | None = None) -> str:
    """Return a value as one argument: a string as it is, and anything else as compact JSON or in Python's spelling."""
    if spelling and spelling.python_constants and _holds_bool_or_none(value):
        return repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _holds_bool_or_none(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_holds_bool_or_none(item) for item in value.values())
    if isinstance(value, list):
        return any(_holds_bool_or_none(item) for item in value)
    return value is None or isinstance(value, bool)


def spell_for_hydra(value: Any) -> str:
    """Return a value in the grammar of Hydra's overrides."""
    if isinstance(value, list):
        return "[" + ",".join(spell_for_hydra(item) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spell_for_hydra(item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return value_text(value)
    if _needs_hydra_quotes(value):
        return "'" + QUOTE_OR_END.sub(_escape_for_hydra, value) + "'"
    return value


def _needs_hydra_quotes(text: str) -> bool:
    """Tell whether Hydra would read the bare text as a number, a constant, a list or a sweep of its own."""
    try:
        float(text)
    except ValueError:
        return not PLAIN_FOR_HYDRA.fullmatch(text) or text.lower() in ("true", "false", "null")
    return True


def _escape_for_hydra(match: re.Match[str]) -> str:
    """Escape a quote, and double the backslashes before it or at the end. Hydra leaves all others as they are."""
    escaped_quote = "\\'" if match["quote"] else ""
    return match["backslashes"] * 2 + escaped_quote


def option_words(values: Mapping[str, Any], style: str, spelling: Spelling) -> list[str]:
    """Return the arguments for all values, in one of the styles that give each param words of its own."""
    words: list[str] = []
    for name, value in values.items():
        words += _words_for_option(OPTION_PREFIXES[style] + name, value, style, spelling)
    return words


def _words_for_option(option: str, value: Any, style: str, spelling: Spelling) -> list[str]:
    """Return the arguments for one param. `option` is its name with the style's prefix, such as `--lr`."""
    if spelling.flags and isinstance(value, bool) and style in ("equals", "space"):
        return [option] if value else []
    if spelling.wandb:
        return [option, str(value)] if style == "space" else [f"{option}={value}"]
    if style == "space":
        items = value if isinstance(value, list) else [value]
        return [option, *(value_text(item, spelling) for item in items)]
    if style == "equals":
        return [f"{option}={value_text(value, spelling)}"]
    return [f"{option}={spell_for_hydra(value)}"]


def insert_params(
    command: Sequence[str], values: Mapping[str, Any], params_file: Path, default_style: str, spelling: Spelling
) -> list[str]:
    """Return the command with the params at its `{params}` placeholders, or else at its end.

    `params_file` holds the params as JSON. The styles `env` and `none` add no words.
    """
    if not any(PARAMS_PLACEHOLDER.fullmatch(word) for word in command):
        command = [*command, "{params}"]
    words: list[str] = []
    for word in command:
        placeholder = PARAMS_PLACEHOLDER.fullmatch(word)
        if not placeholder:
            words.append(word)
            continue
        style = placeholder["style"] or default_style
        if style in OPTION_PREFIXES:
            words += option_words(values, style, spelling)
        elif style == "json":
            words.append(json.dumps(values) if spelling.wandb else params_file.read_text())
        elif style == "json_file":
            words.append(str(params_file))
    return words


def variable_name(param_name: str) -> str:
    """Return the environment variable that holds a param in the style `env`."""
    return re.sub(r"\W", "_", param_name, flags=re.ASCII).upper()


def variable_clashes(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each param that the style `env` cannot pass, with a reason that continues "params.NAME ..."."""
    param_by_variable: dict[str, str] = {}
    for name in values:
        variable = variable_name(name)
        if RESERVED_VARIABLE.fullmatch(variable):
            yield name, f"would replace the variable {variable}. Rename it, or use another style."
        elif variable in param_by_variable:
            yield name, f"and params.{param_by_variable[variable]} would both be the variable {variable}. Rename one."
        else:
            param_by_variable[variable] = name
