"""Checks the rows of both splits, and determines their task and classes. Nothing here imports torch."""

import dataclasses
import functools
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data import copies
from orchestrator.data.cells import Warn, structure, text_of
from orchestrator.data.faults import Faults, Invalid, Place
from orchestrator.data.tables import Cells, Row, Table
from orchestrator.recipes.classify import heads, label_doubts, labels, unused_columns
from orchestrator.recipes.classify.classes import Classes, DistinctLabels, infer_classes, means_unlabelled, sorted_names
from orchestrator.recipes.classify.config import Data, TaskKind
from orchestrator.recipes.classify.saved import SavedHead
from orchestrator.recipes.classify.splitting import UsableRows

TARGET_STRATA = 10  # the ranges of a regression's targets that folds are balanced over
UNUSABLE = -1  # the code of a row that cannot be used
PARSED_LABELS_KEPT = 4096
# The `data` keys that `read` depends on, besides those of the tables.
DECIDING_KEYS = {"text", "text_pair", "label", "labels", "task", "unlabelled", "ignore_columns", "skip_invalid"}

Texts = tuple[str, ...]  # a row's text, or its pair of texts
# This is given a table's split, and the texts of its rows while they are checked. It must take all of them.
TextConsumer = Callable[[str, Iterator[Texts]], None]


class _Unlabelled(Exception):
    """A row has one of the labels in `data.unlabelled`."""


def _advice_for_non_text(value: object) -> str:
    """Return the end of the error about a list or a mapping where text is wanted: what it seems to be."""
    if isinstance(value, list) and len(value) == 2 and all(isinstance(item, str) for item in value):
        return ". If these are pairs, save them as two columns, for data.text and data.text_pair"
    if isinstance(value, list) and value and isinstance(value[0], str | int):
        return ". These seem to be tokens. Save each row's text as one string"
    return ". Save the text to train on as a column of its own"


class Reading:
    """One split's table, which `scan` reads and checks. It holds a few numbers for each row, and no text.

    Attributes:
        declared: The class names that each file declares, by file.
        codes: For each row, its label's code in `labels` or, for regression, its target.
        digests: For each row, the digest of its texts.
        scanned: For each row, whether `scan` has yielded its texts.
        usable: For each row, whether it can be used. Unlike `scanned`, this also goes by the classes.
        indices: For each code, the head's outputs for its classes or None, once `assign_classes` has run.
    """

    def __init__(self, table: Table, data: Data, faults: Faults) -> None:
        """Prepare to read the table. Bad rows will go to `faults`."""
        self.table = table
        self._data = data
        self._faults = faults
        self._text_columns = data.text_columns
        self._unlabelled = {labels.label_text(name) for name in data.unlabelled or ()}
        is_regression = data.task == "regression"
        self.declared = {} if is_regression else table.classes(data.label)
        self.labels = DistinctLabels()
        self.codes: array[float] = array("d" if is_regression else "i")
        self.digests = array(copies.DIGEST_TYPE)
        self.scanned = numpy.zeros(0, bool)
        self.usable = numpy.zeros(0, bool)
        self.indices: list[list[int] | None] = []
        self._columns_without_text = set(self._text_columns)
        self._parse_plain_label = functools.lru_cache(PARSED_LABELS_KEPT, typed=True)(self._parse_label)

    def scan(self) -> Iterator[Texts]:
        """Check each row, and yield the texts of the sound ones. Raises TrialError if no row, or no text, is left."""
        is_sound = bytearray()
        for place, cells in self._rows(self._faults):
            try:
                texts = self._checked_texts(place, cells)
                code = self._label_code(place, cells[self._data.label])
            except Invalid as error:
                self._faults.invalid(place, error)
            except _Unlabelled:
                self._faults.leave_out(place, "this row has a label that data.unlabelled lists")
            else:
                self.codes.append(code)
                self.digests.append(copies.text_digest(texts))
                is_sound.append(True)
                yield texts
                continue
            self.codes.append(UNUSABLE)
            self.digests.append(0)
            is_sound.append(False)
        self.scanned = numpy.frombuffer(is_sound, bool)
        self.usable = self.scanned.copy()
        self._require_usable_rows()
        for column in self._text_columns:
            if column in self._columns_without_text:
                raise TrialError(f"{self.table.name}: the column {column} is empty in every row.")

    def _rows(self, faults: Faults) -> Iterator[Row]:
        return self.table.rows([*self._text_columns, self._data.label], faults=faults)

    def _reread_rows(self) -> Iterator[Row]:
        """Yield the rows again, without recording the faults of unparsable lines a second time."""
        return self._rows(Faults())

    def _texts_of(self, cells: Cells, warn: Warn) -> Texts:
        return tuple(text_of(cells[column], column, warn, _advice_for_non_text) for column in self._text_columns)

    def _checked_texts(self, place: Place, cells: Cells) -> Texts:
        """Return a row's texts, and warn of doubtful ones. Raises Invalid if a cell is no text."""
        warn = functools.partial(self._faults.warn, place)
        texts: list[str] = []
        has_text = False
        for column in self._text_columns:
            cell = cells[column]
            if isinstance(cell, str) and cell.startswith(("['", '["', "[{")) and structure(cell) != cell:
                warn(f"this row's {column} seems to be a list that was saved as text. It is read with its brackets")
            text = text_of(cell, column, warn, _advice_for_non_text)
            texts.append(text)
            if text.strip():
                has_text = True
                self._columns_without_text.discard(column)
        if not has_text:
            warn("this row has no text, so its label is learned for an empty one")
        return tuple(texts)

    def _label_code(self, place: Place, cell: object) -> float:
        """Return the code of a row's label or, for regression, its target. Raises Invalid or _Unlabelled."""
        data = self._data
        if data.task == "regression":
            if self._unlabelled and labels.label_text(cell) in self._unlabelled:
                raise _Unlabelled
            return labels.parse_target(cell, data.label)
        parse = self._parse_plain_label if isinstance(cell, str | int) else self._parse_label
        label = parse(cell, place.file)
        if label == "":
            self._faults.warn(place, f"this row's {data.label} is empty, which is read as no class")
        return self.labels.add(label, place)

    def _parse_label(self, cell: object, file: str) -> labels.Label:
        label = labels.parse_label(cell, self.declared.get(file, ()), self._data)
        if label and self._unlabelled.issuperset(labels.class_names(label)):
            raise _Unlabelled
        return label

    def _require_usable_rows(self) -> None:
        """Raise TrialError, with the reasons, if no row can be used."""
        if self.usable.any():
            return
        reasons = self._faults.settle()
        headline = f"{self.table.name} has no usable rows." if reasons else f"{self.table.name} has no rows."
        raise TrialError("\n".join([headline, *reasons]))

    def texts(self, rows: numpy.ndarray) -> Iterator[Texts]:
        """Read the table again, and yield the text or the pair of texts of each of these rows, in the table's order."""
        is_wanted = numpy.zeros(len(self.usable), bool)
        is_wanted[rows] = True
        for wanted, (_, cells) in zip(is_wanted, self._reread_rows(), strict=True):
            if wanted:
                yield self._texts_of(cells, warn=lambda _: None)

    def assign_classes(self, classes: Classes, outputs: Mapping[str, int]) -> None:
        """Find the head's outputs for each distinct label, and mark the rows whose label has none as unusable."""
        errors_by_code: dict[float, Invalid] = {}
        for label, code in self.labels.codes.items():
            try:
                indices = classes.indices(label)
            except Invalid as error:
                indices = None
                errors_by_code[code] = error
            if indices is not None:
                indices = sorted({outputs[classes.names[index]] for index in indices})
            self.indices.append(indices)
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
    """The checked tables of a trial, and the task and the head that they make."""

    readings: dict[str, Reading]  # by split
    task: TaskKind
    classes: list[str]  # in the order of the head's outputs. For regression, the name of the target's column
    outputs: dict[str, int]  # the head's output for each class, by the data's name for it
    keeps_head: bool
    warnings: list[str]

    def usable_rows(self) -> dict[str, UsableRows]:
        """Return the rows that each table has for the splits."""
        return {split: usable_rows(reading) for split, reading in self.readings.items()}

    def strata(self) -> dict[str, numpy.ndarray]:
        """Return for each row of each table a number for its class, its set of classes, or its range of targets."""
        codes = {split: numpy.asarray(reading.codes) for split, reading in self.readings.items()}
        if self.task == "regression":
            targets = numpy.concatenate([codes[split][reading.usable] for split, reading in self.readings.items()])
            limits = numpy.quantile(targets, numpy.arange(1, TARGET_STRATA) / TARGET_STRATA)
            # A target at a limit gets a number of its own, so that a very common one does not swallow a range.
            return {split: limits.searchsorted(own) + limits.searchsorted(own, "right") for split, own in codes.items()}
        numbers: dict[tuple[int, ...], int] = {}
        strata: dict[str, numpy.ndarray] = {}
        for split, reading in self.readings.items():
            by_code = [numbers.setdefault(tuple(indices or ()), len(numbers)) for indices in reading.indices]
            strata[split] = numpy.array(by_code)[codes[split]]
        return strata


def usable_rows(reading: Reading) -> UsableRows:
    """Return the rows that a table has for the splits."""
    return UsableRows(
        table_name=reading.table.name,
        numbers=numpy.flatnonzero(reading.usable),
        digests=numpy.asarray(reading.digests)[reading.usable],
    )


def discard_texts(_split: str, rows: Iterator[Texts]) -> None:
    """Take all of a table's texts, and do nothing with them."""
    for _ in rows:
        pass


def scan(
    tables: Mapping[str, Table], data: Data, faults: Faults, consume: TextConsumer = discard_texts
) -> dict[str, Reading]:
    """Read each split's table once, and hand the texts of its sound rows to `consume` meanwhile."""
    readings = {split: Reading(table, data, faults) for split, table in tables.items()}
    for split, reading in readings.items():
        consume(split, reading.scan())
    return readings


def read(
    tables: Mapping[str, Table],
    data: Data,
    head: SavedHead | None = None,
    may_have_head: bool = False,
    consume: TextConsumer = discard_texts,
) -> CheckedData:
    """Check each split's table, and determine the task and its classes. Raises TrialError if the data is unusable.

    Args:
        head: The trained head that the trial starts from.
        may_have_head: Whether there may be a head that is not at hand. Classes that training lacks then pass.
        consume: See `scan`.
    """
    warnings = unused_columns.check(tables["train"], data)
    faults = Faults(data.skip_invalid)
    readings = scan(tables, data, faults, consume)
    train = readings["train"]
    task = task_of(readings, data)
    if task == "regression":
        label_doubts.refuse_doubtful_targets(distinct_targets(readings), train.table.name, data)
        choice = choose_head(readings, data, head)
    else:
        classes = classes_of(readings, data)
        if not heads.knows_classes(head, classes.names):
            label_doubts.refuse_doubtful_classes(classes, train.labels, data)
        choice = choose_head(readings, data, head)
        if may_have_head:
            further_names = [name for name in _validation_only_classes(readings, data) if not means_unlabelled(name)]
            choice = heads.new_head([*classes.names, *further_names])
        _require_enough_classes(choice.classes, classes, train.table, faults, may_have_head)
        assign_classes(readings, data, choice)

    if task == "multi_label" and not data.task:
        warnings.append(
            f"{train.table.name} has lists of labels, so the task is multi_label, and eval/accuracy is the share of "
            "rows with every class right. Set data.task to multi_label to rank by eval/f1_micro by default."
        )
    if choice.warning:
        warnings.append(choice.warning)
    return CheckedData(
        readings=readings,
        task=task,
        classes=[data.label] if task == "regression" else choice.classes,
        outputs=choice.outputs,
        keeps_head=choice.is_kept,
        warnings=faults.settle() + warnings,
    )


def task_of(readings: Mapping[str, Reading], data: Data) -> TaskKind:
    """Return `data.task`, or else the task that the labels make."""
    has_lists = any(reading.labels.has_lists for reading in readings.values())
    return data.task or ("multi_label" if has_lists else "single_label")


def classes_of(readings: Mapping[str, Reading], data: Data) -> Classes:
    """Return the classes that the data has by itself, without regard to a saved head."""
    train = readings["train"]
    declared = list(dict.fromkeys(name for names in train.declared.values() for name in names))
    return infer_classes(train.labels, declared, data, is_multi_label=task_of(readings, data) == "multi_label")


def distinct_targets(readings: Mapping[str, Reading]) -> numpy.ndarray:
    """Return the targets of a regression in rising order, each once."""
    targets = [numpy.asarray(reading.codes)[reading.usable] for reading in readings.values()]
    return numpy.unique(numpy.concatenate(targets))


def choose_head(readings: Mapping[str, Reading], data: Data, head: SavedHead | None) -> heads.HeadChoice:
    """Return the saved head if it suits these tables, and otherwise a new one. Raises Refusal."""
    task = task_of(readings, data)
    if task != "regression":
        names = classes_of(readings, data).names
        return heads.choose_head(head, task, names, _validation_only_classes(readings, data), data)
    # One more target than the head has outputs is enough to show that the targets are not its classes.
    some_targets = distinct_targets(readings)[: len(head.classes) + 1] if head else []
    return heads.choose_head(head, task, [labels.label_text(float(target)) for target in some_targets], [], data)


def assign_classes(readings: Mapping[str, Reading], data: Data, choice: heads.HeadChoice) -> None:
    """Map every table's labels to the outputs of the chosen head."""
    classes = classes_of(readings, data)
    further_names = [name for name in _validation_only_classes(readings, data) if name in choice.outputs]
    classes = dataclasses.replace(classes, names=classes.names + further_names)
    for reading in readings.values():
        reading.assign_classes(classes, choice.outputs)


def _validation_only_classes(readings: Mapping[str, Reading], data: Data) -> list[str]:
    """Return the classes that only the validation rows have, unless the spec or the labels' form rules out any more."""
    classes = classes_of(readings, data)
    if "validation" not in readings or data.labels or classes.is_multi_hot:
        return []
    known = set(classes.names)
    return [name for name in sorted_names(readings["validation"].labels) if name not in known]


def _require_enough_classes(
    head_classes: list[str], classes: Classes, table: Table, faults: Faults, may_have_head: bool
) -> None:
    """Raise TrialError if the head would have nothing to tell apart."""
    min_classes = 1 if classes.is_multi_label or may_have_head else 2
    if len(head_classes) >= min_classes:
        return
    faults.settle()  # this raises if any rows were refused, which is the likelier cause
    what_it_has = f"only the class {classes.names[0]!r}" if classes.names else "no class"
    raise TrialError(f"{table.name} has {what_it_has}. Is data.label the right column?")
