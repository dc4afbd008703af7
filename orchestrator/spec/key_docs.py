"""Starter specs and the key reference, generated from the configuration classes. `make docs` runs this."""

import textwrap
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from orchestrator.core.config import OneOf, did_you_mean, keys_of
from orchestrator.core.errors import SpecError
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import flatten
from orchestrator.recipes import registry
from orchestrator.spec.settings import Common, Settings
from orchestrator.spec.writing import to_yaml
from orchestrator.training.config import TrainingConfig

STEERING_IN_STARTERS = [
    *("search.trials", "search.sampler", "search.learn_from", "scheduler.name", "resources.workers"),
    *("resources.accelerator", "limits.time", "limits.device_hours", "checkpoints.keep", "store"),
]


def _inline(value: Any) -> str:
    return to_yaml([value], flow=True).strip()[1:-1].replace("\n", " ")


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() else _inline(field.get_default(call_default_factory=True))


def _describe(field: FieldInfo) -> str:
    kinds = (field.annotation, *typing.get_args(field.annotation))
    options = [str(x) for kind in kinds if typing.get_origin(kind) is typing.Literal for x in typing.get_args(kind)]
    options += [name for item in field.metadata if isinstance(item, OneOf) for name in item.names]
    listing = f" One of {', '.join(f'`{option}`' for option in options)}." if len(options) > 1 else ""
    return (field.description or "") + listing


def starter(name: str) -> str:
    if name not in registry.names():
        raise SpecError(
            f"{name} is not a recipe. There are {', '.join(registry.names())}.{did_you_mean(name, registry.names())}"
        )
    recipe = registry.load(name)
    given = dict(recipe.starter)
    space, objective = given.pop("space"), given.pop("objective", None)
    flat, fields = flatten(given), dict(keys_of(recipe.config_class))
    lines = ["# Check this with `sweep plan FILE`, and then `sweep run FILE`.", f"recipe: {name}", ""]
    for key, field in fields.items():
        if key in flat or key in given:
            lines += [*_comment(_describe(field)), f"{key}: {_inline(flat.get(key, given.get(key)))}"]
    lines += [
        "",
        "# The metric to minimize or maximize.",
        f"objective: {_inline(objective or recipe.default_objective(flat))}",
    ]
    lines += ["", "# A list is a grid, whose cells are compared. Other forms are searched within each cell.", "space:"]
    lines += [f"  {key}: {_inline(axis)}" for key, axis in space.items()]
    lines += ["", "# Each cell's search learns from the others, so a grid costs less.", "search.share_cells: true"]
    steering = dict(keys_of(Settings)) | dict(keys_of(Common))
    others = [(key, steering[key]) for key in STEERING_IN_STARTERS]
    others += [(key, field) for key, field in fields.items() if key not in flat and key not in given]
    lines += ["", "# More keys, at their defaults."]
    lines += [f"{f'# {key}: {_default(field)}':<38}  # {_describe(field).replace('`', '')}" for key, field in others]
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 110, initial_indent="# ", subsequent_indent="# ")


def _all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """With the keys inside named entries, such as callbacks."""
    for key, field in keys_of(model, prefix):
        yield key, field
        entry = typing.get_args(field.annotation)[-1] if typing.get_origin(field.annotation) is dict else None
        if isinstance(entry, type) and issubclass(entry, BaseModel):
            yield from _all_keys(entry, f"{key}.NAME.")


def _table(title: str, rows: Iterable[tuple[str, str, str]]) -> str:
    lines = [f"| `{key}` | {default} | {meaning.replace('|', chr(92) + '|')} |" for key, default, meaning in rows]
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *lines, ""])


def _cell(field: FieldInfo) -> str:
    text = _default(field).replace("|", "\\|")
    return "" if text in ("null", "{}", "[]") else text if field.is_required() else f"`{text}`"


def _rows(fields: Iterable[tuple[str, FieldInfo]]) -> Iterator[tuple[str, str, str]]:
    return ((key, _cell(field), _describe(field)) for key, field in fields)


def markdown() -> str:
    general = [("name", "", _describe(Settings.model_fields["name"]))]
    for key, field in [*keys_of(Settings), *keys_of(Common)][1:]:
        general += _rows([(key, field), *(keys_of(Objective, "objective.") if key == "objective" else ())])
    fields = {name: dict(_all_keys(registry.load(name).config_class)) for name in registry.BUILT_IN}
    built_in = [name for name in registry.BUILT_IN if issubclass(registry.load(name).config_class, TrainingConfig)]
    shared = dict(_all_keys(TrainingConfig))
    trainer = []
    for key, field in shared.items():
        defaults = [_cell(fields[name][key]) for name in built_in]
        trainer.append((key, defaults[0] if len(set(defaults)) == 1 else " / ".join(defaults), _describe(field)))
    tables = [_table("Every spec", general), _table(f"Built-in recipes: {' / '.join(built_in)}", trainer)]
    said = {}
    for name in registry.BUILT_IN:
        own = [(key, x) for key, x in fields[name].items() if name not in built_in or key not in shared]
        said |= {key: x for key, x in own if key.startswith("pipeline.")}
        tables.append(_table(f"Recipe `{name}`", _rows((key, x) for key, x in own if key not in said)))
    tables.append(_table("Strategy `pipeline`", _rows(said.items())))
    intro = "# Keys\n\n`make docs` generates this page from the configuration classes. "
    intro += "[The spec](spec.md) explains `extends`, `space` and `where`,\n"
    intro += "and [Chains](chains.md) explains `needs`.\n"
    return "\n".join([intro, *tables])


if __name__ == "__main__":
    print(markdown(), end="")
