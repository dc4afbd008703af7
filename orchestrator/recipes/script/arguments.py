"""Spells a trial's params in each argument style."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

Style = Literal["equals", "space", "hydra", "hydra_append", "hydra_override", "json", "json_file", "env", "none"]
STYLES: tuple[str, ...] = get_args(Style)
PREFIXES = {"equals": "--", "space": "--", "hydra": "", "hydra_append": "+", "hydra_override": "++"}
PLACE = re.compile(r"\{params(?::(\w+))?\}")
TAKEN = re.compile(r"PATH|HOME|PYTHONPATH|LD_\w+|SWEEP_\w+|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
PLAIN_FOR_HYDRA = re.compile(r"[\w/:+.$%*@?|-]+", re.ASCII)


class Spelling(NamedTuple):
    flags: bool = False
    python: bool = False  # True, False and None
    nulls: bool = False
    wandb: bool = False
    dots: bool = False  # whether %2E in a name is a dot


def styles(command: Sequence[str], default: str) -> set[str]:
    return {found[1] or default for word in command if (found := PLACE.fullmatch(word))} or {default}


def protect_dots(name: str) -> str:
    """A spec reads a dot as nesting. This is how a name of W&B's or Hydra's keeps one that means none."""
    return re.sub(r"%(?=2E|25)", "%25", name).replace(".", "%2E")


def _restore_dots(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name.replace("%2E", ".").replace("%25", "%"): _restore_dots(item) for name, item in value.items()}


def named(params: Mapping[str, Any], groups: Collection[str], spelling: Spelling) -> dict[str, Any]:
    """Each value under the name that the script knows it by."""

    def leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            if isinstance(value, dict) and value and prefix + name not in groups:
                yield from leaves(value, f"{prefix}{name}.")
            elif spelling.wandb or spelling.nulls or value is not None:
                yield prefix + name, value

    values = dict(leaves(params, ""))
    values = _restore_dots(values) if spelling.dots else values
    return dict(sorted(values.items())) if spelling.wandb else values


def as_the_agent_has_them(value: Any) -> Any:
    """W&B's server sends its agent JSON, in which a whole number below 1e21 has no fraction."""
    if isinstance(value, dict):
        return {name: as_the_agent_has_them(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(as_the_agent_has_them, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e21 else value


def without_nulls(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: without_nulls(x) if isinstance(x, dict) else x for name, x in params.items() if x is not None}


def text(value: Any, spelling: Spelling | None = None) -> str:
    if spelling and spelling.python and _holds_a_constant(value):
        return repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _holds_a_constant(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_a_constant, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, bool)


def spell_for_hydra(value: Any) -> str:
    """Quoted where Hydra would read the text as a number, a list or a sweep of its own."""
    if isinstance(value, list):
        return f"[{','.join(map(spell_for_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spell_for_hydra(item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return text(value)
    try:
        float(value)
    except ValueError:
        if PLAIN_FOR_HYDRA.fullmatch(value) and value.lower() not in ("true", "false", "null"):
            return value
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and "\\'"), value) + "'"


def words(values: Mapping[str, Any], style: str, spelling: Spelling) -> Iterator[str]:
    """For the styles that give each param words of its own."""
    for name, value in values.items():
        option = PREFIXES[style] + name
        if spelling.flags and isinstance(value, bool) and style in ("equals", "space"):
            yield from [option] if value else []
        elif spelling.wandb:
            yield from [option, str(value)] if style == "space" else [f"{option}={value}"]
        elif style == "space":
            yield from [option, *(text(x, spelling) for x in (value if isinstance(value, list) else [value]))]
        else:
            yield f"{option}={text(value, spelling) if style == 'equals' else spell_for_hydra(value)}"


def fill(command: Sequence[str], values: Mapping[str, Any], file: Path, default: str, spelling: Spelling) -> list[str]:
    """The command with the params in their place, or else at its end. `file` holds them as JSON."""
    filled = []
    for word in command if any(map(PLACE.fullmatch, command)) else [*command, "{params}"]:
        if not (place := PLACE.fullmatch(word)):
            filled.append(word)
        elif (style := place[1] or default) in PREFIXES:
            filled += words(values, style, spelling)
        elif style in ("json", "json_file"):
            filled.append(file.read_text() if style == "json" else str(file))
    return filled


def variable(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII).upper()


def clashes(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The params that the style `env` cannot pass, and why."""
    first: dict[str, str] = {}
    for name in values:
        if TAKEN.fullmatch(variable(name)):
            yield name, f"would replace the variable {variable(name)}. Rename it, or use another style."
        elif first.setdefault(variable(name), name) != name:
            yield name, f"and params.{first[variable(name)]} would both be the variable {variable(name)}. Rename one."
