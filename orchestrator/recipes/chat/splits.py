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
KEYS = {"system", "prompt", "prompt_separator", "answer", "messages", "history", "text", "id", "parent_id"}
KEYS |= {"skip_invalid", "mask_prompt", "leaves_only"}
KEYS |= {"validation_fraction", "sample", "sample_splits", "split_seed", "train_on_validation"}  # all that shape them
FEWEST_UNCHAINED = 10


class Part(NamedTuple):
    """Whole trees of one reading. Their rows keep its order."""

    source: str  # the reading's split
    rows: numpy.ndarray
    is_example: numpy.ndarray  # for each of those rows


def _shuffled_roots(roots: numpy.ndarray, seed: int) -> numpy.ndarray:
    """The trees draw in the order of their first rows."""
    distinct, first = numpy.unique(roots, return_index=True)
    generator = random.Random(seed)  # of its methods, only `random` is fixed across versions
    draws = numpy.fromiter((generator.random() for _ in distinct), float, len(distinct))
    return distinct[first.argsort()][draws.argsort(kind="stable")]


def split(readings: Mapping[str, Reading], data: Data) -> dict[str, list[Part]]:
    roots = {name: trees.ancestors(reading.parents)[0] for name, reading in readings.items()}
    chosen = {name: _shuffled_roots(roots[name][x.usable], data.split_seed) for name, x in readings.items()}
    if "validation" not in chosen:
        whole = chosen["train"]
        held = max(math.ceil(round(len(whole) * data.validation_fraction, 6)), 1)
        chosen = {"train": whole[held:], "validation": whole[:held]}
        if held >= len(whole) and not data.train_on_validation:
            raise TrialError(
                f"data.validation_fraction leaves none of the {len(whole)} conversations of {readings['train'].name} "
                "to train on. Lower it, or name data.validation."
            )
    for name in set[str](data.sample_splits):
        fewest = 1 if data.parent_id else FEWEST_UNCHAINED
        chosen[name] = chosen[name][: max(round(len(chosen[name]) * data.sample), fewest)]
    parts = {}
    for name in NAMES:
        reading = readings.get(name, readings["train"])
        rows = numpy.flatnonzero(numpy.isin(roots[reading.split], chosen[name]) & reading.usable)
        inner = numpy.isin(rows, reading.parents[rows]) & data.leaves_only
        parts[name] = [Part(reading.split, rows, ~inner)]
    if data.train_on_validation:
        parts["train"] += parts["validation"]
    return parts
