"""Refuses labels that can be read in two ways, until a key says which is meant. Each refusal offers both readings."""

from collections import Counter
from collections.abc import Sequence

import numpy

from orchestrator.data.cells import structure
from orchestrator.data.faults import Place
from orchestrator.recipes.classify.classes import MAX_LABEL_CHARACTERS_SHOWN, Classes, DistinctLabels, means_unlabelled
from orchestrator.recipes.classify.config import Data
from orchestrator.recipes.classify.labels import SEPARATORS, class_names, normalized, parse_number
from orchestrator.recipes.classify.refusal import Refusal, yaml_list

# More whole numbers than this look like scores, if they have gaps or fewer rows each than MIN_ROWS_PER_CLASS.
MAX_PLAUSIBLE_NUMERIC_CLASSES = 10
MIN_ROWS_PER_CLASS = 5
MAX_ORDINAL_TARGETS = 3  # among so few distinct targets, as in -1, 0 and 1, a -1 is taken for a real value
UNLABELLED_TARGETS = (-1, -100, -999)


def refuse_doubtful_classes(classes: Classes, labels: DistinctLabels, data: Data) -> None:
    """Raise Refusal if classes that were taken from the rows may not be meant as classes."""
    if classes.is_declared or classes.is_multi_hot:
        return
    row_counts: Counter[str] = Counter()
    first_places: dict[str, Place] = {}
    for label, count in labels.row_counts.items():
        for name in set(class_names(label)):
            row_counts[name] += count
            first_places.setdefault(name, labels.first_places[label])

    if data.task is None and not classes.is_multi_label:
        doubt = _other_task_doubt(classes.names, row_counts.total())
        if doubt:
            raise Refusal(
                f"{first_places[classes.names[0]].file}: the column {data.label} looks like {doubt} "
                f"If it really holds {len(classes.names):,} classes, set `data.task: single_label`.",
                key="data.task",
            )
    _refuse_markers_and_variants(classes.names, row_counts, first_places, data)


def _refuse_markers_and_variants(
    names: Sequence[str], row_counts: Counter[str], first_places: dict[str, Place], data: Data
) -> None:
    """Raise Refusal if a class is a usual marker of unlabelled rows, or if two differ only in case or spaces.

    `data.labels` settles both at once, so the list that is offered first mends both.
    """
    spellings: dict[str, list[str]] = {}  # the commonest comes first, and else the one in lower case
    for name in sorted(names, key=lambda name: (-row_counts[name], not name.islower())):
        spellings.setdefault(normalized(name), []).append(name)
    merged = [name for name in names if name == spellings[normalized(name)][0]]
    markers = [name for name in merged if means_unlabelled(name)]
    # Beside a single other class, as in -1 and 1, a marker can only be a class.
    if data.unlabelled is not None or len(merged) - len(markers) < 2:
        markers = []
    likely_classes = [name for name in merged if name not in markers]

    doubts: list[str] = []
    if markers:
        marker = markers[0]
        doubts.append(
            f"{first_places[marker]}: the label {marker!r}, in {row_counts[marker]:,} of the rows, often means "
            f"unlabelled. To leave those rows out, set `data.labels: {yaml_list(likely_classes)}`. "
            f"If it really is a class, set `data.labels: {yaml_list(merged)}`."
        )
    variants = [group for group in spellings.values() if len(group) > 1]
    if variants:
        usual, rare, *_ = variants[0]
        as_one_class = f"To take them as one class, set `data.labels: {yaml_list(likely_classes)}`."
        if len(likely_classes) < 2:
            as_one_class = "There is no other class. Is data.label the right column?"
        doubts.append(
            f"{first_places[rare]}: the labels {usual!r} and {rare!r} differ only in case or spaces. "
            f"{as_one_class} If they really are two, set `data.labels: {yaml_list(names)}`."
        )
    if doubts:
        raise Refusal("\n".join(doubts), key="data.labels")


def _other_task_doubt(names: Sequence[str], rows: int) -> str | None:
    """Return what the classes of a single-label task look like, and how to read them so, or None for plain classes."""
    for name in names:
        if name.startswith("{") and isinstance(structure(name), dict):
            example = name[:MAX_LABEL_CHARACTERS_SHOWN]
            return f"mappings, such as {example}. Save the class as a column of its own, and name that in data.label."
    parts_by_name = {name: {part.strip() for part in SEPARATORS.split(name)} for name in names}
    lists = [name for name, parts in parts_by_name.items() if len(parts) > 1]
    known = set(names)
    lists_of_classes = [name for name in lists if parts_by_name[name] <= known]
    if not lists_of_classes and _look_like_scores(names, rows):
        return "scores. To predict them as numbers, set `data.task: regression`."
    # Names that merely have a comma in them bring more parts than there are names. Combinations bring fewer.
    are_combinations = len(set().union(*parts_by_name.values())) <= len(names)
    if lists_of_classes or (lists and are_combinations):
        example = (lists_of_classes or lists)[0]
        return f"lists, such as {example!r}. To give a row several classes, set `data.task: multi_label`."
    return None


def _look_like_scores(names: Sequence[str], rows: int) -> bool:
    """Tell whether the classes are all numbers, and either fractions or too many and too sparse to be class indices."""
    parsed = [parse_number(name) for name in names if not means_unlabelled(name)]
    numbers = [number for number in parsed if number is not None]
    if len(numbers) < len(parsed):
        return False
    if not all(number.is_integer() for number in numbers):
        return True
    if len(numbers) <= MAX_PLAUSIBLE_NUMERIC_CLASSES:
        return False
    has_gaps = max(numbers) - min(numbers) > len(numbers)
    return has_gaps or len(numbers) > rows / MIN_ROWS_PER_CLASS


def refuse_doubtful_targets(distinct_targets: numpy.ndarray, table_name: str, data: Data) -> None:
    """Raise Refusal if a regression's only negative target is one that often marks unlabelled rows, such as -1."""
    if data.unlabelled is not None or len(distinct_targets) <= MAX_ORDINAL_TARGETS:
        return
    negative_targets = distinct_targets[distinct_targets < 0]
    if len(negative_targets) == 1 and negative_targets[0] in UNLABELLED_TARGETS:
        marker = int(negative_targets[0])
        raise Refusal(
            f"{table_name}: {marker} is the only negative {data.label}, and often means unlabelled. To leave those "
            f"rows out, set `data.unlabelled: [{marker}]`. If it really is a target, set `data.unlabelled: []`.",
            key="data.unlabelled",
        )
