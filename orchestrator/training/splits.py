"""The rows of `data.train` and `data.validation`: from files, or from the hub through `datasets`."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.core.config import as_list
from orchestrator.core.errors import TrialError
from orchestrator.core.recipe_config import HubName
from orchestrator.data import columnar, tables
from orchestrator.data.faults import Faults, Place
from orchestrator.data.streams import suffix
from orchestrator.training.config import Data
from orchestrator.trial.trial import Trial


def revision(trial: Trial, kind: str, name: str, asked: str = "main") -> str:
    """The commit that the sweep pinned."""
    return trial.context.task.pins.get(HubName("", kind, name, asked).pin, asked)


class Source:
    """One split. It holds no Trial, so a Ray task can be given it. `identity` names its content."""

    def __init__(self, data: Data, split: str, trial: Trial) -> None:
        self.given: str | list[str] | None = getattr(data, split)
        self.split = self.given or split
        self.files: list[str] = [name for name in as_list(self.given or []) if os.path.isabs(name)]
        found = trial.context.task.files.get(f"data.{split}")
        # Whether `sweep plan` could read it.
        self.is_planned = bool(found and all(x.location.startswith("/") for x in found.shards or [found]))
        self.hub = None
        if data.path and not self.files:
            self.hub = data.path, revision(trial, "dataset", data.path, data.revision)
        self.identity: Any = [self.hub, self.split]
        if self.files:
            self.identity = [
                trial.context.task.file_identities.get(f"data.{split}", self.given),
                *map(suffix, self.files),
            ]

    def exists(self) -> bool:
        if self.given or not self.hub or self.split == "train":
            return bool(self.files or self.hub)
        import datasets

        return self.split in datasets.get_dataset_split_names(self.hub[0], revision=self.hub[1])

    def table(self) -> tables.Table:
        return _HubSplit(*self.hub, as_list(self.split)) if self.hub else tables.Files(self.files)


class _HubSplit:
    def __init__(self, path: str, commit: str, parts: list[str]) -> None:
        """`parts` are splits, or else files and globs."""
        self.path, self.commit, self.parts, self.name = path, commit, parts, f"{path}:{'+'.join(parts)}"

    @functools.cached_property
    def _dataset(self) -> Any:
        import datasets

        datasets.disable_progress_bars()
        options: dict[str, Any] = {"split": "+".join(self.parts)}
        if any(mark in part for part in self.parts for mark in ".*/"):
            options = {"data_files": self.parts, "split": "train"}
        try:
            return datasets.load_dataset(self.path, revision=self.commit, **options)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise TrialError(f"{self.name} cannot be loaded: {error}") from None

    def columns(self, wanted: Sequence[str] = ()) -> list[str]:
        return list(self._dataset.column_names)

    def rows(
        self, required: Sequence[str], optional: Sequence[str] = (), faults: Faults | None = None
    ) -> Iterator[tables.Row]:
        header = self.columns()
        places = tables.match_columns(self.name, header, required, optional)
        chosen = self._dataset.select_columns(list({header[at] for at in places.values()})).with_format("arrow")
        items = (item for batch in chosen.iter(columnar.BATCH) for item in columnar.rows_of(batch))
        for number, item in enumerate(items, start=1):
            yield Place(self.name, number), {name: item[header[at]] for name, at in places.items()}

    def classes(self, column: str) -> dict[str, list[str]]:
        header = self.columns()
        column = header[tables.match_columns(self.name, header, [column], [])[column]]
        return {self.name: names} if (names := columnar.declared(self._dataset.features.arrow_schema, column)) else {}
