"""Infers the classes of a task from its training labels, and maps each label to class indices."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.data.faults import Invalid, Place
from orchestrator.recipes.classify.config import Data
from orchestrator.recipes.classify.labels import Label, class_names, label_text, normalized

UNLABELLED_MARKERS = {
    *("-1", "-100", "-", "?", "unlabelled", "unlabeled"),
    *("unknown", "none", "null", "nan", "na", "n/a", "#n/a"),
}
TRUE_FLAGS = {"1", "true"}
FLAGS = {"0", "false", *TRUE_FLAGS}
# The labels are multi-hot vectors if more than this fraction of the rows are lists of flags of one length. The other
# rows are then invalid. A smaller fraction is enough if some list repeats a flag: `[0, 1]` could also be class indices,
# but `[0, 0, 1]` could not.
MULTI_HOT_SHARE = 0.9
MULTI_HOT_SHARE_WITH_REPEATS = 0.5
MAX_CLASSES_SHOWN = 30
MAX_LABEL_CHARACTERS_SHOWN = 80


def means_unlabelled(name: str) -> bool:
    """Tell whether data sets commonly use this label for a row that has none."""
    return name.lower() in UNLABELLED_MARKERS


@dataclass
class DistinctLabels:
    """The distinct labels of one split. Each has a code, so that a row needs only a number."""

    codes: dict[Label, int] = field(default_factory=dict)
    row_counts: Counter[Label] = field(default_factory=Counter)
    first_places: dict[Label, Place] = field(default_factory=dict)

    def add(self, label: Label, place: Place) -> int:
        """Count one row's label, and return its code."""
        self.row_counts[label] += 1
        if label not in self.codes:
            self.first_places[label] = place
            self.codes[label] = len(self.codes)
        return self.codes[label]

    @property
    def has_lists(self) -> bool:
        """Whether any row's label is a list."""
        return any(isinstance(label, tuple) for label in self.codes)


class ClassLookup:
    """Finds a class by its name or, where that leaves no doubt, by a spelling that differs in case or spaces."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}
        counts = Counter(map(normalized, names))
        self._loose = {normalized(name): index for name, index in self._exact.items() if counts[normalized(name)] == 1}

    def find(self, name: str, exactly: bool = False) -> int | None:
        """Return the index of the class of this name, or None if there is none."""
        if exactly or name in self._exact:
            return self._exact.get(name)
        return self._loose.get(normalized(name))


@dataclass
class Classes:
    """The classes that the data has. A new head has its outputs in this order.

    Attributes:
        is_multi_label: Whether a row may have several classes.
        is_declared: Whether the names come from `data.labels` or the files' metadata, and not from the rows.
        is_multi_hot: Whether a label is a list with a 0 or a 1 for each class.
    """

    names: list[str]
    is_multi_label: bool
    is_declared: bool
    is_multi_hot: bool

    def __post_init__(self) -> None:
        self._lookup = ClassLookup(self.names)

    def find(self, name: str) -> int | None:
        """Return the index of the class of this name. Only a declared class is also found by another spelling."""
        return self._lookup.find(name, exactly=not self.is_declared)

    def indices(self, label: Label) -> list[int] | None:
        """Return the indices of a label's classes, or None if it marks the row as unlabelled. Raises Invalid."""
        if self.is_multi_hot:
            if not _is_list_of_flags(label) or len(label) != len(self.names):
                raise Invalid(f"this row's label is not a list of {len(self.names)} zeros and ones, one for each class")
            return [index for index, flag in enumerate(label) if flag in TRUE_FLAGS]
        names = class_names(label)
        index_by_name = {name: self.find(name) for name in names}
        unknown = [name for name, index in index_by_name.items() if index is None]
        if not unknown:
            return sorted({index for index in index_by_name.values() if index is not None})
        if self.is_declared and all(map(means_unlabelled, names)):
            return None
        known = ", ".join(self.names[:MAX_CLASSES_SHOWN])
        fault = f"this row has the label {unknown[0][:MAX_LABEL_CHARACTERS_SHOWN]!r}, which is none of {known}"
        if means_unlabelled(unknown[0]):
            fault += ". If it means unlabelled, list the classes in data.labels"
        elif self._lookup.find(unknown[0]) is not None:
            fault += ". If it is another spelling of one of them, list the classes in data.labels"
        raise Invalid(fault)


def infer_classes(labels: DistinctLabels, declared: Sequence[str], data: Data, is_multi_label: bool) -> Classes:
    """Return the classes: those of `data.labels`, else those that the files declare, else the training labels."""
    given_names = [label_text(name) for name in data.labels or declared]
    vector_length = _multi_hot_length(labels)
    if vector_length:
        names = given_names or [str(index) for index in range(vector_length)]
        return Classes(names=names, is_multi_label=True, is_declared=bool(given_names), is_multi_hot=True)
    names = given_names or sorted_names(labels)
    return Classes(names=names, is_multi_label=is_multi_label, is_declared=bool(given_names), is_multi_hot=False)


def _is_list_of_flags(label: Label) -> bool:
    return isinstance(label, tuple) and FLAGS.issuperset(label)


def _multi_hot_length(labels: DistinctLabels) -> int | None:
    """Return the vectors' length if the labels are multi-hot vectors, and otherwise None."""
    flag_lists = [label for label in labels.codes if _is_list_of_flags(label) and len(label) > 1]
    if not flag_lists:
        return None
    rows_by_length: Counter[int] = Counter()
    for label in flag_lists:
        rows_by_length[len(label)] += labels.row_counts[label]
    [(length, rows)] = rows_by_length.most_common(1)
    has_repeated_flag = any(len(set(label)) < len(label) for label in flag_lists)
    needed_fraction = MULTI_HOT_SHARE_WITH_REPEATS if has_repeated_flag else MULTI_HOT_SHARE
    return length if rows > labels.row_counts.total() * needed_fraction else None


def sorted_names(labels: DistinctLabels) -> list[str]:
    """Return every class that the labels name, in numeric order if all are numbers, and otherwise alphabetically."""
    names = sorted({name for label in labels.codes for name in class_names(label)})
    with contextlib.suppress(ValueError):
        names = sorted(names, key=float)
    return names
