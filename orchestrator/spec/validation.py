"""Runs pydantic, and words its errors with the file and line where each value was written."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.core.config import did_you_mean
from orchestrator.core.errors import Problem
from orchestrator.core.values import format_value, is_within, nest
from orchestrator.spec.axes import Setting
from orchestrator.spec.nodes import Origin

Model = TypeVar("Model", bound=BaseModel)

LIST_ERRORS = ("list_type", "tuple_type")
UNION_MEMBER = re.compile(r"\[|^constrained-|^(int|str|float)$")  # pydantic puts these into an error's location
RULE_BY_ERROR_TYPE = {
    "model_type": "must be a section of keys",
    "missing": "is too short",
    "string_type": "must be text",
}
OUR_WORDS = {"be a valid ": "be a ", "a integer": "a whole number", "tuple": "list", "dictionary": "mapping"}


@dataclass
class Context:
    """What is needed to say where a value was written, and to keep a secret value out of the message."""

    settings: Mapping[str, Setting]
    fallback: Origin  # the place for a key that is not written anywhere
    known: Collection[str] = ()  # the valid keys, from which one is offered for a misspelt key
    hidden: Collection[str] = ()  # keys whose values came from the environment
    varied: Collection[str] = ()  # keys that an axis sets
    broken: Collection[str] = ()  # keys whose mistake is already reported

    def problem(self, key: str, message: str) -> Problem:
        """Return a problem at the place where a key is written, or else the nearest section that holds it."""
        origin = self.origin_of(key)
        while origin is None and "." in key:
            key = key.rpartition(".")[0]
            origin = self.origin_of(key)
        return (origin or self.fallback).problem(message)

    def origin_of(self, key: str) -> Origin | None:
        """Return the place of a key, or else of the first written key that holds it or lies beneath it."""
        if key in self.settings:
            return self.settings[key].origin
        for name, setting in self.settings.items():
            if overlaps(name, key):
                return setting.origin
        return None


def overlaps(key: str, other: str) -> bool:
    """Tell whether two dotted keys are the same, or one lies beneath the other."""
    return is_within(key, other) or is_within(other, key)


def validate(model: type[Model], values: dict[str, Any], context: Context, problems: list[Problem]) -> Model | None:
    """Return the model for these dotted keys, and add any mistakes to `problems`.

    After a mistake it tries again without the wrong keys, so that later checks can add their own mistakes.
    It returns None if that fails too.
    """
    try:
        return model.model_validate(nest(values))
    except ValidationError as error:
        mistakes = list(_explain(error, context))
    for key, problem in mistakes:
        # A key whose mistake was reported earlier has been left out, so pydantic's complaint would only repeat that.
        if not any(is_within(broken_key, key) for broken_key in context.broken):
            problems.append(problem)

    wrong_keys = [key for key, _ in mistakes]
    valid = {key: value for key, value in values.items() if not any(overlaps(key, wrong) for wrong in wrong_keys)}
    with contextlib.suppress(ValidationError):
        return model.model_validate(nest(valid))
    return None


def _explain(error: ValidationError, context: Context) -> Iterator[tuple[str, Problem]]:
    """Yield each key that pydantic refused, with the problem in our words."""
    seen: set[str] = set()
    for details in error.errors(include_url=False):
        path = _path_in_spec(details, context)
        key = ".".join(path)
        if key in seen:  # each member of a union complains
            continue
        seen.add(key)
        if details["type"] == "extra_forbidden":
            written_keys = [name for name in context.settings if is_within(name, key)]
            for name in written_keys or [key]:
                yield name, context.problem(name, f"{name} is not a key.{did_you_mean(name, context.known)}")
        elif details["type"] == "missing" and not path[-1].isdecimal():  # a missing index means a list is too short
            # Of a missing section, such as `model`, ask for the key that matters: `model.name`.
            name = next((name for name in context.known if is_within(name, key) and name.endswith(".name")), key)
            yield key, context.problem(name, f"{name} is required.")
        else:
            yield key, context.problem(key, _describe_wrong_value(key, details, context))


def _path_in_spec(details: ErrorDetails, context: Context) -> list[str]:
    """Return the parts of the dotted key that an error is about, as the spec writes that key."""
    path = [str(part) for part in details["loc"] if not UNION_MEMBER.search(str(part))]
    was_wrapped_in_list = path[:2] == ["objective", "0"] and "objective" not in context.settings
    if was_wrapped_in_list:
        del path[1]
    return path


def _describe_wrong_value(key: str, details: ErrorDetails, context: Context) -> str:
    """Return a message that gives the key, its value and the rule that it breaks, and sometimes a way out."""
    value = details["input"]
    error_type = details["type"]
    rule = _rule(details)
    if isinstance(value, dict) and error_type == "value_error":  # the rule is about a whole section
        return f"{key} {rule}."

    hidden_keys = [name for name in context.hidden if overlaps(name, key)]
    shown = format_value(context.settings[hidden_keys[0]].value if hidden_keys else value)
    hint = ""
    if error_type in LIST_ERRORS and key in context.varied:
        hint = " Under `space` a bare list is a grid, so write {value: [a, b]} for one list, or a list of lists."
    elif isinstance(value, list) and error_type.endswith(("_type", "literal_error")) and key not in context.varied:
        hint = " To try each value, move the key under `space`."
    elif error_type == "literal_error" and isinstance(value, str) and not hidden_keys:
        allowed_values = re.findall(r"'([^']*)'", details["msg"])
        hint = did_you_mean(value, allowed_values)
    return f"{key} is {shown}, but {rule}.{hint}"


def _rule(details: ErrorDetails) -> str:
    """Return pydantic's message as a rule in a spec's terms, such as "must be a whole number"."""
    if details["type"] in RULE_BY_ERROR_TYPE:
        return RULE_BY_ERROR_TYPE[details["type"]]
    rule = re.sub(r"^\w+ should ", "must ", details["msg"]).removeprefix("Value error, ")
    rule = re.sub(r", unable to .*|, got a .*| after validation.*", "", rule)
    for pydantic_words, our_words in OUR_WORDS.items():
        rule = rule.replace(pydantic_words, our_words)
    return rule
