"""Warns of classes that were taken from the rows, and that the user may not have meant as classes."""

from collections import Counter
from collections.abc import Iterator, Sequence

from orchestrator.data.cells import structure
from orchestrator.data.faults import Place
from orchestrator.recipes.classify.classes import MAX_LABEL_CHARACTERS_SHOWN, Classes, DistinctLabels, means_unlabelled
from orchestrator.recipes.classify.config import Data
from orchestrator.recipes.classify.labels import SEPARATORS, class_names, parse_number

MAX_SPELLING_WARNINGS = 3
# More whole numbers than this look like scores, if they have gaps or fewer rows each than MIN_ROWS_PER_CLASS.
MAX_PLAUSIBLE_NUMERIC_CLASSES = 10
MIN_ROWS_PER_CLASS = 5


def label_warnings(classes: Classes, labels: DistinctLabels, data: Data) -> Iterator[str]:
    """Yield warnings about markers of unlabelled rows, near-duplicate classes, and labels that suggest another task."""
    if classes.is_declared or classes.is_multi_hot:
        return
    row_counts: Counter[str] = Counter()
    first_places: dict[str, Place] = {}
    for label, count in labels.row_counts.items():
        for name in set(class_names(label)):
            row_counts[name] += count
            first_places.setdefault(name, labels.first_places[label])

    for name in filter(means_unlabelled, classes.names):
        yield (
            f"{first_places[name]}: the label {name!r}, in {row_counts[name]:,} rows, is learned as a class. If it "
            "means unlabelled, list the real classes in data.labels, and those rows are left out."
        )
    commonest_first = sorted(classes.names, key=lambda name: -row_counts[name])
    for usual, rare, *_ in _spelling_variants(commonest_first)[:MAX_SPELLING_WARNINGS]:
        yield (
            f"{first_places[rare]}: the labels {usual!r} and {rare!r} differ only in case or spaces, and are learned "
            "as two classes. Spell them alike, or list both in data.labels."
        )
    if data.task is None and not classes.is_multi_label:
        warning = _other_task_warning(classes.names, row_counts.total(), data.label)
        if warning:
            yield f"{first_places[classes.names[0]].file}: {warning}"


def _spelling_variants(names: Sequence[str]) -> list[list[str]]:
    """Return each group of names that differ only in letter case or white space, in the given order."""
    groups: dict[str, list[str]] = {}
    for name in names:
        normalized = "".join(name.casefold().split())
        groups.setdefault(normalized, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _other_task_warning(names: Sequence[str], rows: int, column: str) -> str | None:
    """Return a warning if the classes of a single-label task look like mappings, lists or scores."""
    for name in names:
        if name.startswith("{") and isinstance(structure(name), dict):
            example = name[:MAX_LABEL_CHARACTERS_SHOWN]
            return f"the column {column} looks like mappings, such as {example}, but each is learned as a class."
    advice = f"is learned as {len(names):,} classes. If so, set data.task to"
    known = set(names)
    for name in names:
        parts = SEPARATORS.split(name)
        if len(parts) > 1 and all(part.strip() in known for part in parts):
            return f"the column {column} looks like lists, such as {name!r}, but {advice} multi_label."
    if _look_like_scores(names, rows):
        return f"the column {column} looks like scores, but {advice} regression."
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
