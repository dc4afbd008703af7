"""Defines the keys under `evaluate`, each of whose entries judges a trial's stored weights."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, PositiveInt, model_validator

from orchestrator.core.config import Section, Text, Texts, key, section
from orchestrator.core.evaluation import RESERVED_NAMES
from orchestrator.spec.axes import Setting

NAME = re.compile(r"[^\W_][\w-]{0,63}")


class Metrics(Section):
    """How a command's metrics are read."""

    patterns: Texts = key([], "Regular expressions for the command's printed lines. Their named groups are metrics.")


class Evaluation(Section):
    """One evaluation of stored weights. Its metrics are `NAME/...`."""

    command: Texts = key([], "A program that is given `{weights}`. Its metrics are read as those of a script.")
    function: Text | None = key(None, "`file.py:name`, called as `name(weights, params)`. It returns a mapping.")
    folder: Text | None = key(None, "Where it runs. By default as for a `script` or a `function`.")
    top: PositiveInt = key(1, "Evaluate this many of the best trials. For an objective or a constraint, all are.")
    metrics: Metrics = section(Metrics)

    @model_validator(mode="after")
    def _require_one_program(self) -> Self:
        if bool(self.command) == bool(self.function):
            raise ValueError("must have either a command or a function")
        if self.function and self.metrics.patterns:
            raise ValueError("has a function, whose printed lines are not read. Leave out metrics.patterns")
        return self

    @property
    def recipe_name(self) -> str:
        """The recipe that knows how to find and run its program."""
        return "script" if self.command else "function"


def _require_usable_names(evaluations: dict[str, Evaluation]) -> dict[str, Evaluation]:
    for name in evaluations:
        if name in RESERVED_NAMES:
            raise ValueError(f"cannot name an evaluation {name}, since trials have metrics {name}/... of their own")
        if not NAME.fullmatch(name):
            raise ValueError(
                f"cannot name an evaluation {name!r}. Use up to 64 letters, digits, dashes and underscores"
            )
    return evaluations


Evaluations = Annotated[dict[str, Evaluation], AfterValidator(_require_usable_names)]


def is_resolved_for_each_trial(dotted_key: str) -> bool:
    """Tell whether a key is an evaluation's command, whose references may name a trial's own keys."""
    return dotted_key.startswith("evaluate.") and dotted_key.endswith(".command")


def program_settings(name: str, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Return the keys of one evaluation's program, as its recipe names them."""
    prefix = f"evaluate.{name}."
    own = {key.removeprefix(prefix): setting for key, setting in settings.items() if key.startswith(prefix)}
    own.pop("top", None)
    if "command" in own:
        own["arguments.style"] = Setting("none", own["command"].origin)
    return own
