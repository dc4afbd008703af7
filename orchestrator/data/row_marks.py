"""Notices an unused column by which a table itself says that some of its rows must not be trained on."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.data.cells import display_text, fold
from orchestrator.data.faults import Place
from orchestrator.data.tables import Cells


class Mark(NamedTuple):
    """A kind of column that sets some rows apart from those to train on."""

    columns: tuple[str, ...]  # its usual names, folded
    to_train_on: tuple[str, ...]  # its values, in lower case
    set_apart: tuple[str, ...]
    advice: str


SPLIT = Mark(
    columns=("split",),
    to_train_on=("train", "training"),
    set_apart=("test", "testing", "validation", "valid", "val", "dev", "eval", "holdout"),
    advice="Save the splits as files of their own, for data.train and data.validation",
)
BAD_ANSWER = Mark(  # as in data for KTO
    columns=("label", "kto tag"),
    to_train_on=("true",),
    set_apart=("false",),
    advice="If it marks bad answers, save only the good ones",
)


class RowMarks:
    """Watches a table's unused columns for marks.

    Attributes:
        columns: The columns that may hold marks, each with its kind.
    """

    def __init__(self, unused_columns: Iterable[str], kinds: Iterable[Mark]) -> None:
        self.columns = {name: kind for kind in kinds for name in unused_columns if fold(name) in kind.columns}
        self._with_training_rows: set[str] = set()
        self._first_set_apart: dict[str, str] = {}

    def see(self, place: Place, cells: Cells) -> None:
        """Take note of one row."""
        for name, kind in self.columns.items():
            value = display_text(cells.get(name)).strip().lower()
            if value in kind.to_train_on:
                self._with_training_rows.add(name)
            elif value in kind.set_apart and name not in self._first_set_apart:
                self._first_set_apart[name] = f"{place}: this row's {name} is {value}"

    def refusals(self) -> Iterator[str]:
        """Yield an error's text for each column that has marked rows of both kinds so far."""
        for name, first_row in self._first_set_apart.items():
            if name in self._with_training_rows:
                yield (
                    f"{first_row}, but it would be trained on. {self.columns[name].advice}. "
                    f"To ignore the column, set `data.ignore_columns: {json.dumps([name], ensure_ascii=False)}`."
                )
