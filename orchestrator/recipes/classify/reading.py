"""Checks the rows of both splits, and determines their task and classes. Nothing here imports torch."""

import functools
from array import array
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data.cells import Warn, fold, structure, text_of
from orchestrator.data.faults import Faults, Invalid, Place
from orchestrator.data.tables import Cells, Row, Table
from orchestrator.recipes.classify import labels
from orchestrator.recipes.classify.classes import Classes, DistinctLabels, infer_classes
from orchestrator.recipes.classify.config import Data, TaskKind
from orchestrator.recipes.classify.label_warnings import label_warnings

UNUSABLE = -1  # the code of a row that cannot be used
# A user who has one of these columns may expect training to heed it.
NOTEWORTHY_COLUMNS = ("weight", "weights", "sample weight", "sample weights", "text pair", "split")
MAX_ORDINAL_TARGETS = 3  # among so few distinct targets, as in -1, 0 and 1, a -1 is taken for a real value


def _advice_for_non_text(value: object) -> str:
    """Return the end of the error about a list or a mapping where text is wanted: what it seems to be."""
    if isinstance(value, list) and len(value) == 2 and all(isinstance(item, str) for item in value):
        return ". If these are pairs, save them as two columns, for data.text and data.text_pair"
    if isinstance(value, list) and value and isinstance(value[0], str | int):
        return ". These seem to be tokens. Save each row's text as one string"
    return ". Save the text to train on as a column of its own"


class Reading:
    """One split's table, read and checked. It holds a number for each row, and no text.

    Attributes:
        declared: The class names that each file declares, by file.
        codes: For each row, its label's code in `labels` or, for regression, its target.
        usable: For each row, whether it can be used.
        indices: For each code, the indices of its classes or None, once `assign_classes` has run.
    """

    def __init__(self, table: Table, data: Data, faults: Faults) -> None:
        """Read the table. Bad rows go to `faults`. Raises TrialError if no row, or no text of a column, is left."""
        self.table = table
        self._data = data
        self._faults = faults
        self._text_columns = data.text_columns
        is_regression = data.task == "regression"
        self.declared = {} if is_regression else table.classes(data.label)
        self.labels = DistinctLabels()
        self.codes: array[float] = array("d" if is_regression else "i")
        self.indices: list[list[int] | None] = []
        self._columns_with_text: set[str] = set()
        usable = bytearray()
        for place, cells in self._rows(faults):
            try:
                self._check_texts(place, cells)
                code = self._label_code(place, cells[data.label])
            except Invalid as error:
                faults.invalid(place, error)
                self.codes.append(UNUSABLE)
                usable.append(False)
            else:
                self.codes.append(code)
                usable.append(True)
        self.usable = numpy.frombuffer(usable, bool)
        self._require_usable_rows()
        for column in self._text_columns:
            if column not in self._columns_with_text:
                raise TrialError(f"{table.name}: the column {column} is empty in every row.")

    def _rows(self, faults: Faults) -> Iterator[Row]:
        return self.table.rows([*self._text_columns, self._data.label], faults=faults)

    def _reread_rows(self) -> Iterator[Row]:
        """Yield the rows again, without recording the faults of unparsable lines a second time."""
        return self._rows(Faults())

    def _texts_of(self, cells: Cells, warn: Warn) -> list[str]:
        return [text_of(cells[column], column, warn, _advice_for_non_text) for column in self._text_columns]

    def _check_texts(self, place: Place, cells: Cells) -> None:
        """Warn of doubtful texts in a row, and note which columns have any. Raises Invalid if a cell is no text."""
        warn = functools.partial(self._faults.warn, place)
        for column in self._text_columns:
            cell = cells[column]
            if isinstance(cell, str) and cell.startswith(("['", '["', "[{")) and structure(cell) != cell:
                warn(f"this row's {column} seems to be a list that was saved as text. It is read with its brackets")
        texts = self._texts_of(cells, warn)
        filled_columns = [column for column, text in zip(self._text_columns, texts, strict=True) if text.strip()]
        if not filled_columns:
            warn("this row has no text, so its label is learned for an empty one")
        self._columns_with_text.update(filled_columns)

    def _label_code(self, place: Place, cell: object) -> float:
        """Return the code of a row's label or, for regression, its target. Raises Invalid."""
        data = self._data
        if data.task == "regression":
            return labels.parse_target(cell, data.label)
        label = labels.parse_label(cell, self.declared.get(place.file, ()), data)
        if label == "":
            self._faults.warn(place, f"this row's {data.label} is empty, which is read as no class")
        return self.labels.add(label, place)

    def _require_usable_rows(self) -> None:
        """Raise TrialError, with the reasons, if no row can be used."""
        if self.usable.any():
            return
        reasons = self._faults.settle()
        headline = f"{self.table.name} has no usable rows." if reasons else f"{self.table.name} has no rows."
        raise TrialError("\n".join([headline, *reasons]))

    def texts(self, rows: numpy.ndarray) -> Iterator[list[str]]:
        """Read the table again, and yield the text or the pair of texts of each of these rows, in the table's order."""
        is_wanted = numpy.zeros(len(self.usable), bool)
        is_wanted[rows] = True
        for wanted, (_, cells) in zip(is_wanted, self._reread_rows(), strict=True):
            if wanted:
                yield self._texts_of(cells, warn=lambda _: None)

    def assign_classes(self, classes: Classes) -> None:
        """Find the class indices of each distinct label, and mark the rows whose label has none as unusable."""
        errors_by_code: dict[float, Invalid] = {}
        for label, code in self.labels.codes.items():
            try:
                self.indices.append(classes.indices(label))
            except Invalid as error:
                self.indices.append(None)
                errors_by_code[code] = error
        if None in self.indices:
            self._reject_rows_without_classes(errors_by_code)
        self._require_usable_rows()

    def _reject_rows_without_classes(self, errors_by_code: Mapping[float, Invalid]) -> None:
        """Record each row whose label has no class indices: as invalid if it has an error, and else as unlabelled."""
        rejected_codes = {code for code, indices in enumerate(self.indices) if indices is None}
        for row, (place, cells) in enumerate(self._reread_rows()):
            code = self.codes[row]
            if code not in rejected_codes:
                continue
            self.usable[row] = False
            if code in errors_by_code:
                self._faults.invalid(place, errors_by_code[code])
            else:
                marker = labels.label_text(cells[self._data.label])
                self._faults.leave_out(place, f"this row is labelled {marker}, which is none of the declared classes")


class CheckedData(NamedTuple):
    """The checked tables of a trial, and the task that they make."""

    readings: dict[str, Reading]  # by split
    task: TaskKind
    classes: list[str]  # for regression, the name of the target's column
    warnings: list[str]


def read(tables: Mapping[str, Table], data: Data) -> CheckedData:
    """Check each split's table, and determine the task and its classes. Raises TrialError if the data is unusable."""
    faults = Faults(data.skip_invalid)
    readings = {split: Reading(table, data, faults) for split, table in tables.items()}
    train = readings["train"]
    warnings = list(_unused_column_warnings(train.table, data))
    if data.task == "regression":
        warnings += _unlabelled_target_warnings(train, data)
        return CheckedData(
            readings=readings, task="regression", classes=[data.label], warnings=faults.settle() + warnings
        )

    is_multi_label = data.task == "multi_label" or any(reading.labels.has_lists for reading in readings.values())
    declared = list(dict.fromkeys(name for names in train.declared.values() for name in names))
    classes = infer_classes(train.labels, declared, data, is_multi_label)
    min_classes = 1 if is_multi_label else 2
    if len(classes.names) < min_classes:
        faults.settle()  # this raises if any rows were refused, which is the likelier cause
        what_it_has = f"only the class {classes.names[0]!r}" if classes.names else "no class"
        raise TrialError(f"{train.table.name} has {what_it_has}. Is data.label the right column?")
    for reading in readings.values():
        reading.assign_classes(classes)
    if is_multi_label and not data.task:
        warnings.append(
            f"{train.table.name} has lists of labels, so the task is multi_label, and eval/accuracy is the share of "
            "rows with every class right. Set data.task to multi_label to rank by eval/f1_micro by default."
        )
    warnings += label_warnings(classes, train.labels, data)
    return CheckedData(
        readings=readings,
        task="multi_label" if is_multi_label else "single_label",
        classes=classes.names,
        warnings=faults.settle() + warnings,
    )


def _unused_column_warnings(table: Table, data: Data) -> Iterator[str]:
    """Yield a warning if the table has columns, such as sample weights, that one might expect training to use."""
    used_columns = [*data.text_columns, data.label]
    noteworthy = set(NOTEWORTHY_COLUMNS) - set(map(fold, used_columns))
    unused = [name for name in table.columns(used_columns) if fold(name) in noteworthy]
    if unused:
        yield f"{table.name} has columns that training does not use: {', '.join(unused)}."


def _unlabelled_target_warnings(train: Reading, data: Data) -> Iterator[str]:
    """Yield a warning if -1 is the only negative target of a regression, since it often marks unlabelled rows."""
    distinct_targets = numpy.unique(numpy.asarray(train.codes)[train.usable])
    negative_targets = distinct_targets[distinct_targets < 0].tolist()
    if negative_targets == [-1] and len(distinct_targets) > MAX_ORDINAL_TARGETS:
        yield f"{train.table.name}: -1 is the only negative {data.label}. It is learned, not left out."
