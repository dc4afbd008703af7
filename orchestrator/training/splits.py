"""Opens `data.train`, `data.validation` and `data.test` as tables, from files or from the hub through `datasets`."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from orchestrator.core.config import as_list
from orchestrator.core.errors import TrialError
from orchestrator.core.recipe_config import HubName
from orchestrator.data import columnar, tables
from orchestrator.data.faults import Faults, Place
from orchestrator.data.folds import Fold
from orchestrator.data.streams import suffix
from orchestrator.training import row_counts
from orchestrator.training.sections.data import Data
from orchestrator.trial.trial import Trial

if TYPE_CHECKING:
    import datasets


def pinned_revision(trial: Trial, kind: str, name: str, revision: str) -> str:
    """Return the commit that a hub repository's revision stood for when the sweep first ran.

    `kind` is `model` or `dataset`. If the sweep has recorded no such commit, return `revision` unchanged.
    """
    repository = HubName(key="", kind=kind, name=name, revision=revision)
    return trial.context.task.pins.get(repository.pin, revision)


def held_out_fold(trial: Trial) -> Fold | None:
    """Return the fold that a trial holds out, or None if the spec has no folds."""
    if not trial.folds:
        return None
    assert trial.fold is not None
    return Fold(number=trial.fold, folds=trial.folds)


class Source:
    """The place that one split's rows come from. It holds no Trial, so it can be sent to a Ray task.

    Attributes:
        given: The value of the split's key, such as `data.train`.
        split: That value, or the split's own name if the spec gives none.
        files: The split's local files. There are none if it comes from the hub.
        hub: The name and the commit of its data set on the hub, if it comes from there.
        is_planned: Whether all its files were local at planning, so that `sweep plan` could already check them.
        identity: A value that names the content, for use in cache keys.
    """

    def __init__(self, data: Data, split: str, trial: Trial) -> None:
        key = f"data.{split}"
        task = trial.context.task
        self.given: str | list[str] | None = getattr(data, split)
        self.split = self.given or split
        self.files: list[str] = [name for name in as_list(self.given or []) if os.path.isabs(name)]

        input_file = task.files.get(key)
        self.is_planned = False
        if input_file:
            self.is_planned = all(shard.location.startswith("/") for shard in input_file.shards or [input_file])

        self.hub: tuple[str, str] | None = None
        if data.path and not self.files:
            self.hub = (data.path, pinned_revision(trial, "dataset", data.path, data.revision))

        self.identity: list[object]
        if self.files:
            self.identity = [task.file_identities.get(key, self.given), *(suffix(file) for file in self.files)]
        else:
            self.identity = [self.hub, self.split]

    def exists(self) -> bool:
        """Tell whether there is such a split. The hub is asked only about a validation split that the spec omits."""
        if not self.hub:
            return bool(self.files)
        if self.given or self.split == "train":
            return True
        import datasets

        path, commit = self.hub
        return self.split in datasets.get_dataset_split_names(path, revision=commit)

    def table(self) -> tables.Table:
        """Return the split's rows as a table."""
        if not self.hub:
            return tables.Files(self.files)
        path, commit = self.hub
        return _HubTable(path, commit, as_list(self.split))


def estimate_rows(table: tables.Table) -> int | None:
    """Return about how many rows a table has, or None if that cannot be told without reading them all."""
    if isinstance(table, _HubTable):
        return table.row_count()
    if not isinstance(table, tables.Files):
        return None
    return row_counts.sum_if_known(row_counts.estimate_rows(part) for part in table.parts)


class _HubTable:
    """A `tables.Table` with some parts of a data set on the hub. The parts are either splits, or files and globs."""

    def __init__(self, path: str, commit: str, parts: list[str]) -> None:
        self.name = f"{path}:{'+'.join(parts)}"
        self._path = path
        self._commit = commit
        self._parts = parts

    @functools.cached_property
    def _dataset(self) -> "datasets.Dataset":
        """The parts as one data set, which is downloaded at its first use."""
        import datasets

        datasets.disable_progress_bars()
        parts_are_files = any(character in part for part in self._parts for character in ".*/")
        try:
            if parts_are_files:
                return datasets.load_dataset(self._path, revision=self._commit, data_files=self._parts, split="train")
            return datasets.load_dataset(self._path, revision=self._commit, split="+".join(self._parts))
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise TrialError(f"{self.name} cannot be loaded: {error}") from None

    def row_count(self) -> int:
        """Return the number of rows, after downloading them if need be."""
        return len(self._dataset)

    def columns(self, wanted: Sequence[str] = ()) -> list[str]:
        return list(self._dataset.column_names)

    def rows(
        self, required: Sequence[str], optional: Sequence[str] = (), faults: Faults | None = None
    ) -> Iterator[tables.Row]:
        stored_names = self._stored_names(required, optional)
        selection = self._dataset.select_columns(list(set(stored_names.values()))).with_format("arrow")
        stored_rows = (row for batch in selection.iter(columnar.BATCH) for row in columnar.rows_of(batch))
        for number, row in enumerate(stored_rows, start=1):
            yield Place(self.name, number), {name: row[stored_name] for name, stored_name in stored_names.items()}

    def classes(self, column: str) -> dict[str, list[str]]:
        stored_name = self._stored_names([column], [])[column]
        class_names = columnar.declared(self._dataset.features.arrow_schema, stored_name)
        return {self.name: class_names} if class_names else {}

    def _stored_names(self, required: Sequence[str], optional: Sequence[str]) -> dict[str, str]:
        """Return the data set's own name for each of these columns that it has, which may be spelled otherwise."""
        header = self.columns()
        indices = tables.match_columns(self.name, header, required, optional)
        return {name: header[index] for name, index in indices.items()}
