"""Chooses the training and the validation examples, without ever dividing a conversation tree."""

import math
import random
from collections.abc import Mapping
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import trees
from orchestrator.recipes.chat.conversations import Reading
from orchestrator.recipes.chat.sections import Data

NAMES = ("train", "validation")
# All the `data` keys that decide which rows are in which split.
DECIDING_KEYS = {
    *("system", "prompt", "prompt_separator", "answer", "messages", "history", "text", "id", "parent_id"),
    *("skip_invalid", "mask_prompt", "leaves_only"),
    *("validation_fraction", "sample", "sample_splits", "split_seed", "train_on_validation"),
}
MIN_SAMPLED_ROWS = 10  # `data.sample` keeps at least so many rows, if the rows have no parents


class Part(NamedTuple):
    """Some whole trees of one table."""

    source: str  # the split whose table holds them
    rows: numpy.ndarray  # their rows' numbers, in rising order
    is_example: numpy.ndarray  # for each of those rows, whether an example ends with it


def split(readings: Mapping[str, Reading], data: Data) -> dict[str, list[Part]]:
    """Return the rows of each split. Without a validation table, some trees of the training table are held out.

    Raises TrialError if that leaves nothing to train on.
    """
    roots_by_table = {name: trees.roots_of(reading.parents) for name, reading in readings.items()}
    chosen_roots = {
        name: _shuffled_distinct(roots_by_table[name][reading.usable], data.split_seed)
        for name, reading in readings.items()
    }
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
        is_example = ~numpy.isin(rows, reading.parents[rows]) if data.leaves_only else numpy.ones(len(rows), bool)
        parts[name] = [Part(source=reading.split, rows=rows, is_example=is_example)]
    if data.train_on_validation:
        parts["train"] += parts["validation"]
    return parts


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
            f"data.validation_fraction leaves none of the {len(roots)} conversations of {table_name} "
            "to train on. Lower it, or name data.validation."
        )
    return {"train": roots[held_out:], "validation": roots[:held_out]}
