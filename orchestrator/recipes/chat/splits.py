"""Chooses the examples of each split, so that no conversation is both trained on and scored."""

import math
import random
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data import copies, folds
from orchestrator.recipes.chat import trees
from orchestrator.recipes.chat.conversations import Reading
from orchestrator.recipes.chat.sections import Data

NAMES = ("train", "validation")
# All the `data` keys that decide which rows are in which split.
DECIDING_KEYS = {
    *("system", "prompt", "prompt_separator", "answer", "messages", "history", "text", "id", "parent_id"),
    *("skip_invalid", "mask_prompt", "leaves_only", "ignore_columns"),
    *("validation_fraction", "sample", "sample_splits", "split_seed", "train_on_validation"),
}
MIN_SAMPLED_ROWS = 10  # `data.sample` keeps at least so many rows, if the rows have no parents


class Part(NamedTuple):
    """Some whole trees of one table."""

    source: str  # the split whose table holds them
    rows: numpy.ndarray  # their rows' numbers, in rising order
    is_example: numpy.ndarray  # for each of those rows, whether an example ends with it


class Division(NamedTuple):
    """The rows of some splits."""

    parts: dict[str, list[Part]]  # by split
    trained_turns: dict[str, numpy.ndarray]  # for each turn of a table that is only scored, whether training has it too
    warnings: list[str]


def split(readings: Mapping[str, Reading], data: Data) -> Division:
    """Return the rows of each split. Without a validation table, some trees of the training table are held out.

    A tree is never divided, and neither are its copies. Raises TrialError if nothing is left to train on or to score.
    """
    roots_by_table = {name: trees.roots_of(reading.parents) for name, reading in readings.items()}
    can_be_example = {name: _can_be_example(reading, data) for name, reading in readings.items()}
    trained_turns: dict[str, numpy.ndarray] = {}
    warnings: list[str] = []
    if "validation" not in readings:
        roots_by_table["train"] = conversation_numbers([readings["train"]])
    elif not data.train_on_validation:
        validation = readings["validation"]
        examples = numpy.flatnonzero(can_be_example["validation"])
        trained_turns["validation"], overlapping = _find_trained(validation, examples, [readings["train"]])
        warnings = copies.describe_overlap(len(overlapping), len(examples), validation.name)
        can_be_example["validation"][overlapping] = False

    chosen_roots: dict[str, numpy.ndarray] = {}
    for name, reading in readings.items():
        roots = roots_by_table[name]
        has_an_example = numpy.isin(roots, roots[can_be_example[name]])
        chosen_roots[name] = _shuffled_distinct(roots[reading.usable & has_an_example], data.split_seed)
    if "validation" not in chosen_roots:
        chosen_roots = _hold_out(chosen_roots["train"], data, readings["train"].name)
    chosen_roots = _sample(chosen_roots, data)

    parts: dict[str, list[Part]] = {}
    for name in NAMES:
        reading = readings.get(name, readings["train"])
        is_in_chosen_tree = numpy.isin(roots_by_table[reading.split], chosen_roots[name])
        rows = numpy.flatnonzero(is_in_chosen_tree & reading.usable)
        parts[name] = [Part(source=reading.split, rows=rows, is_example=can_be_example[reading.split][rows])]
    if data.train_on_validation:
        parts["train"] += parts["validation"]
    return Division(parts=parts, trained_turns=trained_turns, warnings=warnings)


def split_by_fold(readings: Mapping[str, Reading], data: Data, fold: folds.Fold) -> Division:
    """Return the rows of each split, where one fold of both tables together is held out. Raises TooFewGroups."""
    conversation_of_row = conversation_numbers(readings.values())
    can_be_example = numpy.concatenate([_can_be_example(reading, data) for reading in readings.values()])
    conversation_of_example = conversation_of_row[can_be_example]
    fold_of_example = folds.assign(conversation_of_example, fold.folds, data.split_seed, "distinct conversations")
    shuffled = _shuffled_distinct(conversation_of_example, data.split_seed)
    is_held_out = numpy.isin(shuffled, conversation_of_example[fold_of_example == fold.number])
    chosen = _sample({"train": shuffled[~is_held_out], "validation": shuffled[is_held_out]}, data)

    parts: dict[str, list[Part]] = {name: [] for name in NAMES}
    first_row = 0
    for reading in readings.values():
        own_rows = slice(first_row, first_row + len(reading.usable))
        first_row = own_rows.stop
        for name in NAMES:
            rows = numpy.flatnonzero(numpy.isin(conversation_of_row[own_rows], chosen[name]) & reading.usable)
            parts[name].append(Part(source=reading.split, rows=rows, is_example=can_be_example[own_rows][rows]))
    return Division(parts=parts, trained_turns={}, warnings=[])


def choose_test_rows(readings: Mapping[str, Reading], data: Data) -> Division:
    """Return the split `test`, without the examples that another table has. Raises TrialError if none is left."""
    test = readings["test"]
    others = [reading for reading in readings.values() if reading is not test]
    can_be_example = _can_be_example(test, data)
    examples = numpy.flatnonzero(can_be_example)
    trained_turns, overlapping = _find_trained(test, examples, others)
    warnings = copies.describe_test_overlap(len(overlapping), len(examples), test.name)
    can_be_example[overlapping] = False
    rows = numpy.flatnonzero(test.usable)
    part = Part(source="test", rows=rows, is_example=can_be_example[rows])
    return Division(parts={"test": [part]}, trained_turns={"test": trained_turns}, warnings=warnings)


def _find_trained(
    scored: Reading, examples: numpy.ndarray, trained: Iterable[Reading]
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return for each turn of a table whether the trained ones have it, and those of `examples` that end with such."""
    trained_digests = numpy.concatenate([reading.turn_digests.of_turns_in(reading.usable) for reading in trained])
    trained_turns = numpy.isin(scored.turn_digests.digests, trained_digests)
    return trained_turns, examples[trained_turns[scored.turn_digests.starts[examples + 1] - 1]]


def _sample(shuffled_roots: dict[str, numpy.ndarray], data: Data) -> dict[str, numpy.ndarray]:
    """Return the trees of each split that `data.sample` keeps."""
    min_trees = 1 if data.parent_id else MIN_SAMPLED_ROWS
    kept = dict(shuffled_roots)
    for name in set(data.sample_splits):
        roots = shuffled_roots[name]
        kept[name] = roots[: max(round(len(roots) * data.sample), min_trees)]
    return kept


def _can_be_example(reading: Reading, data: Data) -> numpy.ndarray:
    """Return for each row whether an example would end with it."""
    if not data.leaves_only:
        return reading.usable.copy()
    has_child = numpy.isin(numpy.arange(len(reading.usable)), reading.parents[reading.usable])
    return reading.usable & ~has_child


def conversation_numbers(readings: Collection[Reading]) -> numpy.ndarray:
    """Return for each row of these tables, laid end to end, the number of its root or of that root's first copy."""
    roots: list[numpy.ndarray] = []  # numbered through all tables
    usable_roots: list[numpy.ndarray] = []  # numbered within each
    first_row = 0
    for reading in readings:
        own_roots = trees.roots_of(reading.parents)
        roots.append(first_row + own_roots)
        usable_roots.append(numpy.unique(own_roots[reading.usable]))
        first_row += len(own_roots)
    tables = list(zip((reading.turn_digests for reading in readings), usable_roots, strict=True))
    root_digests = numpy.concatenate([digests.of_rows(own) for digests, own in tables])
    beginnings = numpy.concatenate([digests.of_beginnings(own, root_digests) for digests, own in tables])

    root_of_row = numpy.concatenate(roots)
    is_usable = numpy.concatenate([reading.usable for reading in readings])
    all_usable_roots = numpy.unique(root_of_row[is_usable])
    first_copies = numpy.arange(len(root_of_row))
    first_copies[all_usable_roots] = all_usable_roots[copies.first_copies(beginnings)]
    return first_copies[root_of_row]


def shared_columns(parts: Iterable[Part], readings: Mapping[str, Reading]) -> list[str]:
    """Return the columns that the tables of all these parts have."""
    first, *others = (readings[part.source].columns for part in parts)
    return [name for name in first if all(name in columns for columns in others)]


def _shuffled_distinct(roots: numpy.ndarray, seed: int) -> numpy.ndarray:
    """Return each root once, in random order. The trees draw their random numbers in the order of their first rows.

    `roots` holds, for each row, the number of the row that its tree begins with.
    """
    distinct, first_rows = numpy.unique(roots, return_index=True)
    in_file_order = distinct[first_rows.argsort()]
    generator = random.Random(seed)  # of its methods, only `random` is fixed across versions of Python
    draws = numpy.fromiter((generator.random() for _ in in_file_order), float, len(in_file_order))
    return in_file_order[draws.argsort(kind="stable")]


def _hold_out(roots: numpy.ndarray, data: Data, table_name: str) -> dict[str, numpy.ndarray]:
    """Divide the shuffled trees of the training table between the two splits, by `data.validation_fraction`."""
    fractional_count = round(len(roots) * data.validation_fraction, 6)  # so that float error does not round 7.0 up to 8
    held_out = max(math.ceil(fractional_count), 1)
    if held_out >= len(roots) and not data.train_on_validation:
        raise TrialError(
            f"data.validation_fraction leaves none of the {len(roots)} distinct conversations of {table_name} "
            "to train on. Lower it, or name data.validation."
        )
    return {"train": roots[held_out:], "validation": roots[:held_out]}
