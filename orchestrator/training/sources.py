"""The rows of `data.train` and `data.validation`: from a file, or from the hub through `datasets`."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.recipe import HubName
from orchestrator.data import tables
from orchestrator.training.config import Data
from orchestrator.trial import Trial


def revision(trial: Trial, kind: str, name: str, asked: str = "main") -> str:
    """The commit that the sweep pinned."""
    return trial.assignment.pins.get(HubName("", kind, name, asked).pin, asked)


class Source:
    """One split. It holds no Trial, so a Ray task can be given it. `identity` names its content."""

    def __init__(self, data: Data, split: str, trial: Trial) -> None:
        self.given: str | None = getattr(data, split)
        self.split = self.given or split
        self.file = self.given if self.given and os.path.isabs(self.given) else None
        self.hub = (
            None if self.file or not data.path else (data.path, revision(trial, "dataset", data.path, data.revision))
        )
        self.name = self.file or f"{data.path}:{self.split}"
        self.identity: Any = (
            [trial.assignment.inputs.get(f"data.{split}", self.file), tables.suffix(self.file)]
            if self.file
            else [self.hub, self.split]
        )

    def exists(self) -> bool:
        if self.given or not self.hub or self.split == "train":
            return bool(self.file or self.hub)
        import datasets

        return self.split in datasets.get_dataset_split_names(self.hub[0], revision=self.hub[1])

    @functools.cached_property
    def _dataset(self) -> Any:
        import datasets

        assert self.hub
        datasets.disable_progress_bars()
        options = {"data_files": self.split, "split": "train"} if "." in self.split else {"split": self.split}
        try:
            return datasets.load_dataset(self.hub[0], revision=self.hub[1], **options)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise TrialError(f"{self.name} cannot be loaded: {error}") from None

    def columns(self, wanted: Sequence[str] = ()) -> list[str]:
        return tables.columns(self.file, wanted) if self.file else list(self._dataset.column_names)

    def rows(self, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[tables.Row]:
        if self.file:
            yield from tables.rows(self.file, required, optional)
            return
        header = self.columns()
        places = tables.match_columns(self.name, header, required, optional)
        for number, item in enumerate(
            self._dataset.select_columns(list({header[x] for x in places.values()})), start=1
        ):
            yield number, {name: item[header[at]] for name, at in places.items()}

    def classes(self, column: str) -> list[str] | None:
        """The class names that the source declares for a column of indices."""
        header = self.columns([column])
        column = header[tables.match_columns(self.name, header, [column], [])[column]]
        return (
            tables.declared_classes(self.file, column)
            if self.file
            else getattr(self._dataset.features[column], "names", None)
        )
