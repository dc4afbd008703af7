"""Defines the keys of an entry under `train.evaluators`, and finds the files that they name."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from orchestrator.core import paths
from orchestrator.core.config import Section, Text, key
from orchestrator.core.findings import Finding
from orchestrator.core.paths import Locator, MissingPath, PathResolver
from orchestrator.data import tables
from orchestrator.training.durations import Interval

CHOICE_COLUMNS = ("question", "choices", "answer")
# A named list finds NAME.jsonl under `root` for each of its tasks.
TASK_LISTS = {
    "fast": ("arc_easy", "copa", "piqa"),
    "full": ("arc_challenge", "arc_easy", "boolq", "copa", "hellaswag", "openbookqa", "piqa", "sciq", "winogrande"),
}
_TASKS_KEY = re.compile(r"train\.evaluators\.[^.]+\.tasks")
_FILE_KEY = re.compile(r"train\.evaluators\.[^.]+\.(sources|tasks)\.[^.]+")


class Evaluator(Section):
    """The keys of one further evaluation of a language model."""

    type: Literal["lm", "choice"] = key(..., "The kind of evaluator.")
    sources: dict[str, Text] = key({}, "`lm`: labels mapped to text files, or to tables with a `text` column.")
    tasks: dict[str, Text] = key({}, "`choice`: names mapped to tables, or the name of a list.")
    root: Text | None = key(None, "`choice`: the folder that holds a named list's files.")
    shots: NonNegativeInt = key(0, "`choice`: solved rows to put before each question.")
    every: Interval | None = key(None, "By default with each evaluation. It always runs at the last step.")
    limit: PositiveInt | None = key(None, "The most examples: over all sources in order, or for each task.")
    lazy: bool = key(False, "Load the data at its first use, not at the start.")

    def metrics(self, name: str) -> list[str]:
        """Return the names of the metrics that this evaluator reports, given its own name in the spec."""
        if self.type == "lm":
            return [f"eval/{name}/{label}/{metric}" for label in self.sources for metric in ("loss", "perplexity")]
        metrics = ("accuracy", "accuracy_norm", "bits_per_byte")
        return [f"eval/{name}/{task}/{metric}" for task in self.tasks for metric in metrics]

    def check(self, prefix: str) -> Iterator[Finding]:
        """Yield a finding for each missing or misplaced key, and for each table that lacks a column.

        `prefix` is this evaluator's dotted key, such as `train.evaluators.wiki`.
        """
        if self.type == "lm":
            required_key = "sources"
            keys_of_other_type = {"tasks", "root", "shots"}
        else:
            required_key = "tasks"
            keys_of_other_type = {"sources"}
        if not getattr(self, required_key):
            yield Finding(
                key=prefix, message=f"{prefix}.{required_key} is required for an evaluator of type {self.type}."
            )
        for name in sorted(keys_of_other_type & self.model_fields_set):
            yield Finding(
                key=f"{prefix}.{name}", message=f"{prefix}.{name} does not apply to an evaluator of type {self.type}."
            )
        for name, path in self.tasks.items():
            yield from _check_columns(f"{prefix}.tasks.{name}", path, CHOICE_COLUMNS)
        for label, path in self.sources.items():
            if tables.suffix(path) in tables.SUFFIXES:
                yield from _check_columns(f"{prefix}.sources.{label}", path, ("text",))


def _check_columns(dotted_key: str, path: str, columns: Sequence[str]) -> Iterator[Finding]:
    for error in tables.missing_columns(path, columns):
        yield Finding(key=dotted_key, message=f"{dotted_key}: {error}")


def evaluator_path_keys(values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
    """Yield each of the evaluators' dotted keys that holds a path, with its resolver.

    The caller must run each resolver before it takes the next key. An evaluator's `tasks` may name one of TASK_LISTS,
    such as `fast`, and its resolver then adds a key to `values` for each task's file. The second loop finds those too.
    """
    for dotted_key in list(values):
        if _TASKS_KEY.fullmatch(dotted_key):
            yield dotted_key, functools.partial(_expand_task_list, values)
    for dotted_key in list(values):
        if _FILE_KEY.fullmatch(dotted_key):
            yield dotted_key, paths.data_file


def _expand_task_list(values: dict[str, Any], tasks_key: str, tasks: object, locator: Locator) -> object:
    """Resolve an evaluator's `tasks` if it names one of TASK_LISTS, and return the new value of `tasks_key`.

    This adds a key with each task's file to `values`, removes the evaluator's `root` from it, and returns an empty
    mapping. A value of `tasks` that is not a string is returned unchanged. Raise MissingPath if the list is unknown, or
    if its `root` is missing.
    """
    if not isinstance(tasks, str):
        return tasks
    root_key = tasks_key.removesuffix("tasks") + "root"
    if tasks not in TASK_LISTS or not isinstance(values.get(root_key), str):
        raise MissingPath(f"must map names to files, or be one of {', '.join(TASK_LISTS)} with a `root` folder")
    folder = locator.require(root_key, values.pop(root_key))
    for task in TASK_LISTS[tasks]:
        values[f"{tasks_key}.{task}"] = os.path.join(folder, f"{task}.jsonl")
    return {}
