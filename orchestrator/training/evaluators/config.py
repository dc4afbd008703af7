import os
import re
from collections.abc import Iterator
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


class Evaluator(Section):
    type: Literal["lm", "choice"] = key(..., "The kind of evaluator.")
    sources: dict[str, Text] = key({}, "`lm`: labels mapped to text files, or to tables with a `text` column.")
    tasks: dict[str, Text] = key({}, "`choice`: names mapped to tables, or the name of a list.")
    root: Text | None = key(None, "`choice`: the folder that holds a named list's files.")
    shots: NonNegativeInt = key(0, "`choice`: solved rows to put before each question.")
    every: Interval | None = key(None, "By default with each evaluation. It always runs at the last step.")
    limit: PositiveInt | None = key(None, "The most examples: over all sources in order, or for each task.")
    lazy: bool = key(False, "Load the data at its first use, not at the start.")

    def metrics(self, name: str) -> list[str]:
        if self.type == "lm":
            return [f"eval/{name}/{label}/{metric}" for label in self.sources for metric in ("loss", "perplexity")]
        kinds = ("accuracy", "accuracy_norm", "bits_per_byte")
        return [f"eval/{name}/{task}/{metric}" for task in self.tasks for metric in kinds]

    def check(self, where: str) -> Iterator[Finding]:
        needed, foreign = ("sources", {"tasks", "root", "shots"}) if self.type == "lm" else ("tasks", {"sources"})
        if not getattr(self, needed):
            yield Finding(where, f"{where}.{needed} is required for an evaluator of type {self.type}.")
        for name in sorted(foreign & self.model_fields_set):
            yield Finding(f"{where}.{name}", f"{where}.{name} does not apply to an evaluator of type {self.type}.")
        files: list[tuple[str, str, tuple[str, ...]]] = [
            (f"tasks.{name}", path, CHOICE_COLUMNS) for name, path in self.tasks.items()
        ]
        files += [
            (f"sources.{x}", path, ("text",))
            for x, path in self.sources.items()
            if tables.suffix(path) in tables.SUFFIXES
        ]
        for name, path, columns in files:
            for error in tables.missing_columns(path, columns):
                yield Finding(f"{where}.{name}", f"{where}.{name}: {error}")


def evaluator_path_keys(values: dict[str, Any]) -> Iterator[tuple[str, PathResolver]]:
    def named_list(name: str, value: Any, locator: Locator) -> Any:
        if not isinstance(value, str):
            return value
        root = name.removesuffix("tasks") + "root"
        if value not in TASK_LISTS or not isinstance(values.get(root), str):
            raise MissingPath(f"must map names to files, or be one of {', '.join(TASK_LISTS)} with a `root` folder")
        folder = locator.require(root, values.pop(root))
        values.update({f"{name}.{task}": os.path.join(folder, f"{task}.jsonl") for task in TASK_LISTS[value]})
        return {}

    for pattern, resolve in ((r"tasks", named_list), (r"(sources|tasks)\.[^.]+", paths.data_file)):
        for name in [name for name in values if name.startswith("train.evaluators.")]:
            if re.fullmatch(rf"train\.evaluators\.[^.]+\.{pattern}", name):
                yield name, resolve
