"""Chooses the training and the validation examples, so that no conversation is both trained on and scored."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.data import copies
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
    """The rows of both splits."""

    parts: dict[str, list[Part]]  # by split
    trained_turns: numpy.ndarray  # for each turn of the validation table, whether training has it too
    warnings: list[str]


def split(readings: Mapping[str, Reading], data: Data) -> Division:
    """Return the rows of each split. Without a validation table, some trees of the training table are held out.

    A tree is never divided, and neither are its copies. Raises TrialError if nothing is left to train on or to score.
    """
    roots_by_table = {name: trees.roots_of(reading.parents) for name, reading in readings.items()}
    can_be_example = {name: _can_be_example(reading, data) for name, reading in readings.items()}
    trained_turns = numpy.zeros(0, bool)
    warnings: list[str] = []
    if "validation" not in readings:
        roots_by_table["train"] = _joined_with_copies(roots_by_table["train"], readings["train"])
    elif not data.train_on_validation:
        train = readings["train"]
        validation = readings["validation"]
        trained_turns = numpy.isin(validation.turn_digests.digests, train.turn_digests.of_turns_in(train.usable))
        examples = numpy.flatnonzero(can_be_example["validation"])
        overlapping = examples[trained_turns[validation.turn_digests.starts[examples + 1] - 1]]
        warnings = copies.describe_overlap(len(overlapping), len(examples), validation.name)
        can_be_example["validation"][overlapping] = False

    chosen_roots: dict[str, numpy.ndarray] = {}
    for name, reading in readings.items():
        roots = roots_by_table[name]
        has_an_example = numpy.isin(roots, roots[can_be_example[name]])
        chosen_roots[name] = _shuffled_distinct(roots[reading.usable & has_an_example], data.split_seed)
    if "validation" not in chosen_roots:
        chosen_roots = _hold_out(chosen_roots["train"], data, readings["train"].name)
    min_trees = 1 if data.parent_id else MIN_SAMPLED_ROWS
    for sampled_split in set(data.sample_splits):
        roots = chosen_roots[sampled_split]
        kept_trees = max(round(len(roots) * data.sample), min_trees)
        chosen_roots[sampled_split] = roots[:kept_trees]

    parts: dict[str, list[Part]] = {}
    for name in NAMES:
        reading = readings.get(name, readings["train"])
        is_in_chosen_tree = numpy.isin(roots_by_table[reading.split], chosen_roots[name])
        rows = numpy.flatnonzero(is_in_chosen_tree & reading.usable)
        parts[name] = [Part(source=reading.split, rows=rows, is_example=can_be_example[reading.split][rows])]
    if data.train_on_validation:
        parts["train"] += parts["validation"]
    return Division(parts=parts, trained_turns=trained_turns, warnings=warnings)


def _can_be_example(reading: Reading, data: Data) -> numpy.ndarray:
    """Return for each row whether an example would end with it."""
    if not data.leaves_only:
        return reading.usable.copy()
    has_child = numpy.isin(numpy.arange(len(reading.usable)), reading.parents[reading.usable])
    return reading.usable & ~has_child


def _joined_with_copies(roots: numpy.ndarray, reading: Reading) -> numpy.ndarray:
    """Return each row's root, with the first of a root's copies in its place."""
    usable_roots = numpy.unique(roots[reading.usable])
    first_copies = numpy.arange(len(roots))
    first_copies[usable_roots] = reading.turn_digests.first_copies(usable_roots)
    return first_copies[roots]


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
