"""Generates starter specs and the key reference from the configuration classes. `make docs` runs this."""

import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from orchestrator.core.config import OneOf, did_you_mean, keys_of
from orchestrator.core.errors import SpecError
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.values import flatten
from orchestrator.recipes import registry
from orchestrator.recipes.recipe import Recipe
from orchestrator.spec.settings import Common, Settings
from orchestrator.spec.writing import to_yaml
from orchestrator.training.config import TrainingConfig

# The keys beside the recipe's own that a starter shows, commented out.
GENERAL_STARTER_KEYS = ("resources.workers", "limits.time", "limits.device_hours", "checkpoints.keep", "store")
MAX_STARTER_LINES = 30  # the recipe's other keys are shown only if all of them fit
DESCRIPTION_COLUMN = 38
REFERENCE_INTRO = """# Keys

`make docs` generates this page from the configuration classes. \
[The spec](spec.md) explains `extends`, `space` and `where`,
and [Chains](chains.md) explains `needs`.
"""


class _Row(NamedTuple):
    """One key in a table of the reference."""

    key: str
    default: str
    meaning: str


def starter(name: str) -> str:
    """Return a commented spec for a recipe, as `sweep init` prints it."""
    if not registry.exists(name):
        names = registry.names()
        raise SpecError(f"{name} is not a recipe. There are {', '.join(names)}.{did_you_mean(name, names)}")
    recipe = registry.load(name)
    sections = {key: value for key, value in recipe.starter.items() if key not in ("space", "objective", "proxy")}
    dotted = flatten(sections)
    given = sections | dotted  # a key that holds a mapping, such as `params`, is found only among the sections

    lines = ["# Check this with `sweep plan FILE`, and then `sweep run FILE`.", f"recipe: {name}"]
    recipe_defaults = []
    for key, field in keys_of(recipe.config_class):
        if key in given:
            lines.append(_described(f"{key}: {_inline_yaml(given[key])}", _describe(field)))
        elif field.is_required():
            lines.append(_described(f"{key}:", f"Required. {_describe(field)}"))
        else:
            recipe_defaults.append(_commented_key(key, field))
    lines += _objective_lines(recipe.starter.get("objective") or recipe.default_objective(dotted))
    lines += _space_lines(recipe.starter.get("space", {}))
    lines += _saving_lines(recipe)

    general_fields = dict(keys_of(Settings)) | dict(keys_of(Common))
    lines += ["", "# More keys, at their defaults. `sweep schema` and docs/keys.md have them all."]
    lines += [_commented_key(key, general_fields[key]) for key in GENERAL_STARTER_KEYS]
    if len(lines) + len(recipe_defaults) <= MAX_STARTER_LINES:
        lines += recipe_defaults
    return "\n".join(lines) + "\n"


def _saving_lines(recipe: Recipe) -> list[str]:
    """Return a starter's lines for the keys that make its search cheaper."""
    lines = [_described("search.share_cells: true", "Each cell's search learns from the others, so a grid costs less.")]
    about_proxy = "Search on cheaper versions of the trial, and confirm the best at full size."
    if "proxy" in recipe.starter:
        lines.append(_described(f"proxy: {_inline_yaml(recipe.starter['proxy'])}", about_proxy))
    elif recipe.takes_params:
        lines.append(_described("# proxy: {params.epochs: 2}", about_proxy))
    about_tolerance = "The search stops once more would gain less than this. By default the noise of a score."
    return [*lines, _described("# search.tolerance: 1%", about_tolerance)]


def _objective_lines(objective: object) -> list[str]:
    """Return a starter's lines for its objective, or for an example if the recipe has none."""
    if objective:
        line = f"objective: {_inline_yaml(objective)}"
    else:
        line = "objective: {minimize: loss}  # name a metric that the recipe reports"
    return ["", "# The metric to minimize or maximize.", line]


def _space_lines(space: Mapping[str, Any]) -> list[str]:
    """Return a starter's lines for its space, or for a commented example if the recipe has none."""
    axes = [f"  {key}: {_inline_yaml(axis)}" for key, axis in space.items()]
    explanation = "# A list is a grid, whose cells are compared. Other forms are searched within each cell."
    return ["", explanation, "space:", *(axes or ["  # KEY: [a, b]"])]


def _commented_key(key: str, field: FieldInfo) -> str:
    """Return a comment line that sets a key to its default, followed by its description."""
    return _described(f"# {key}: {_default(field)}", _describe(field))


def _described(assignment: str, description: str) -> str:
    """Return a starter's line, with a description as its comment if there is one."""
    description = description.replace("`", "").strip()
    return f"{assignment:<{DESCRIPTION_COLUMN}}  # {description}" if description else assignment


def _inline_yaml(value: object) -> str:
    """Return a value as YAML on one line. A path, an enum or the like is written as JSON would have it."""
    in_brackets = to_yaml([to_jsonable_python(value, fallback=str)], flow=True).strip()
    return in_brackets[1:-1].replace("\n", " ")


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() else _inline_yaml(field.get_default(call_default_factory=True))


def _describe(field: FieldInfo) -> str:
    """Return a key's description on one line, with its allowed values if it takes one of several names."""
    options: list[str] = []
    for annotation in (field.annotation, *typing.get_args(field.annotation)):
        if typing.get_origin(annotation) is typing.Literal:
            options += map(str, typing.get_args(annotation))
    for marker in field.metadata:
        if isinstance(marker, OneOf):
            options += marker.names
    description = " ".join((field.description or "").splitlines())
    if len(options) > 1:
        description += f" One of {', '.join(f'`{option}`' for option in options)}."
    return description.strip()


def markdown() -> str:
    """Return the page docs/keys.md. It covers only the built-in recipes, whatever else is installed."""
    config_classes = {name: registry.load(name).config_class for name in registry.BUILT_IN}
    fields = {name: dict(_all_keys(config_class)) for name, config_class in config_classes.items()}
    trainer_recipes = [name for name in config_classes if issubclass(config_classes[name], TrainingConfig)]
    trainer_fields = dict(_all_keys(TrainingConfig))

    trainer_rows = [
        _shared_row(key, field, [fields[name][key] for name in trainer_recipes])
        for key, field in trainer_fields.items()
    ]
    tables = [
        _table("Every spec", _general_rows()),
        _table(f"Built-in recipes: {' / '.join(trainer_recipes)}", trainer_rows),
    ]
    pipeline_rows: dict[str, _Row] = {}  # several recipes have these keys, and they get one table
    for name, recipe_fields in fields.items():
        rows: list[_Row] = []
        for key, field in recipe_fields.items():
            if name in trainer_recipes and key in trainer_fields:
                continue
            if key.startswith("pipeline."):
                pipeline_rows[key] = _row(key, field)
            else:
                rows.append(_row(key, field))
        tables.append(_table(f"Recipe `{name}`", rows))
    tables.append(_table("Strategy `pipeline`", pipeline_rows.values()))
    return "\n".join([REFERENCE_INTRO, *tables])


def _general_rows() -> Iterator[_Row]:
    """Yield the rows for the keys that every spec has."""
    for key, field in [*keys_of(Settings), *keys_of(Common)]:
        row = _row(key, field)
        yield row._replace(default="") if key == "name" else row  # loading fills the name in, so it is not required
        if key == "objective":
            for objective_key, objective_field in keys_of(Objective, "objective."):
                yield _row(objective_key, objective_field)


def _all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every dotted key of a class with its field, and the keys inside named entries such as callbacks."""
    for key, field in keys_of(model, prefix):
        yield key, field
        if typing.get_origin(field.annotation) is dict:
            entry_type = typing.get_args(field.annotation)[-1]
            if isinstance(entry_type, type) and issubclass(entry_type, BaseModel):
                yield from _all_keys(entry_type, f"{key}.NAME.")


def _row(key: str, field: FieldInfo) -> _Row:
    return _Row(key=key, default=_default_cell(field), meaning=_describe(field))


def _shared_row(key: str, field: FieldInfo, recipe_fields: list[FieldInfo]) -> _Row:
    """Return the row of a key that several recipes have, given its field in each of them.

    If the recipes' defaults differ, the row lists all of them, in the order of `recipe_fields`.
    """
    defaults = [_default_cell(recipe_field) for recipe_field in recipe_fields]
    default = defaults[0] if len(set(defaults)) == 1 else " / ".join(defaults)
    return _Row(key=key, default=default, meaning=_describe(field))


def _default_cell(field: FieldInfo) -> str:
    """Return a key's default as a table shows it. An empty default is left blank."""
    default = _default(field)
    if field.is_required():
        return default
    return "" if default in ("null", "{}", "[]") else f"`{default}`"


def _table(title: str, rows: Iterable[_Row]) -> str:
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    lines += [f"| `{row.key}` | {_escape_bars(row.default)} | {_escape_bars(row.meaning)} |" for row in rows]
    return "\n".join(lines) + "\n"


def _escape_bars(text: str) -> str:
    return text.replace("|", "\\|")


if __name__ == "__main__":
    print(markdown(), end="")
