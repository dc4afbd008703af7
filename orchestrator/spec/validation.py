"""Runs pydantic, and words its errors with the file and line where each value was written."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem
from orchestrator.core.values import format_value, is_within, nest
from orchestrator.spec.axes import Setting
from orchestrator.spec.reading import Origin

Model = TypeVar("Model", bound=BaseModel)
LIST_ERRORS = ("list_type", "tuple_type")


@dataclass
class Context:
    """What is needed to say where a value came from, and to keep a secret one unsaid."""

    settings: Mapping[str, Setting]
    fallback: Origin
    known: Collection[str]
    hidden: Collection[str] = ()
    varied: Collection[str] = ()
    broken: Collection[str] = ()

    def written(self, key: str) -> str | None:
        """The key of the spec that holds this one, or else the first that lies beneath it."""
        if key in self.settings:
            return key
        return next((name for name in self.settings if is_within(name, key) or is_within(key, name)), None)

    def problem(self, key: str, message: str) -> Problem:
        while not (name := self.written(key)) and "." in key:
            key = key.rpartition(".")[0]
        return (self.settings[name].origin if name else self.fallback).problem(message)


def validate(model: type[Model], values: dict[str, Any], context: Context, problems: list[Problem]) -> Model | None:
    """After a mistake it tries again without the wrong keys, so that later checks can add theirs."""
    try:
        return model.model_validate(nest(values))
    except ValidationError as error:
        found = list(_explain(error, context))
    problems += [problem for key, problem in found if not any(is_within(name, key) for name in context.broken)]
    wrong = [key for key, _ in found]
    rest = {
        key: value for key, value in values.items() if not any(is_within(key, x) or is_within(x, key) for x in wrong)
    }
    with contextlib.suppress(ValidationError):
        return model.model_validate(nest(rest))
    return None


def _explain(error: ValidationError, context: Context) -> Iterator[tuple[str, Problem]]:
    seen = set()
    for item in error.errors(include_url=False):
        path = [str(part) for part in item["loc"] if not re.search(r"\[|^constrained-|^(int|str|float)$", str(part))]
        if path[:2] == ["objective", "0"] and "objective" not in context.settings:
            del path[1]
        key = ".".join(path)
        if key in seen:  # each member of a union complains
            continue
        seen.add(key)
        if item["type"] == "extra_forbidden":
            for name in [name for name in context.settings if is_within(name, key)] or [key]:
                yield name, context.problem(name, f"{name} is not a key.{did_you_mean(name, context.known)}")
        elif item["type"] == "missing" and not path[-1].isdecimal():
            for name in [name for name in context.known if is_within(name, key) and name.endswith(".name")][:1] or [
                key
            ]:
                yield key, context.problem(name, f"{name} is required.")
        else:
            yield key, context.problem(key, _describe(key, item, context))


def _describe(key: str, item: Any, context: Context) -> str:
    value, kind = item["input"], item["type"]
    rule = re.sub(r"^(Value error, |\w+ should )", lambda found: "" if "," in found[0] else "must ", item["msg"])
    rule = re.sub(r", unable to .*|, got a .*| after validation.*", "", rule).replace("be a valid ", "be a ")
    rule = {"model_type": "must be a section of keys", "missing": "is too short", "string_type": "must be text"}.get(
        kind, rule.replace("a integer", "a whole number").replace("tuple", "list").replace("dictionary", "mapping")
    )
    if isinstance(value, dict) and kind == "value_error":
        return f"{key} {rule}."
    hidden = [name for name in context.hidden if is_within(name, key) or is_within(key, name)]
    shown = format_value(context.settings[hidden[0]].value if hidden else value)
    hint = ""
    if kind in LIST_ERRORS and key in context.varied:
        hint = " Under `space` a bare list is a grid, so write {value: [a, b]} for one list, or a list of lists."
    elif isinstance(value, list) and kind.endswith(("_type", "literal_error")) and key not in context.varied:
        hint = " To try each value, move the key under `space`."
    elif kind == "literal_error" and isinstance(value, str) and not hidden:
        hint = did_you_mean(value, re.findall(r"'([^']*)'", item["msg"]))
    return f"{key} is {shown}, but {rule}.{hint}"
