"""Divides rows into the folds of a cross-validation.

The division never depends on a trial's seed, so that all configurations and seeds are scored on the same folds.
"""

import heapq
import itertools
import random
from typing import NamedTuple

import numpy

from orchestrator.core.errors import TrialError


class Fold(NamedTuple):
    """The fold that a trial holds out."""

    number: int  # from 0
    folds: int


class TooFewGroups(TrialError):
    """The data has fewer groups of rows than there are folds."""


def assign(
    groups: numpy.ndarray, folds: int, seed: int, noun: str, strata: numpy.ndarray | None = None
) -> numpy.ndarray:
    """Return each row's fold. No group is divided, and no fold is empty. Raises TooFewGroups.

    Args:
        groups: For each row, a number that it shares with the rows which must be in its fold.
        seed: The value of `data.split_seed`.
        noun: What the groups are called in the error, such as "distinct texts".
        strata: For each row, its class. Each class is spread evenly over the folds. A group has that of its first row.
    """
    group_of_row, first_rows = _numbered_by_first_row(groups)
    group_count = len(first_rows)
    if group_count < folds:
        raise TooFewGroups(
            f"folds is {folds}, but the number of {noun} is only {group_count:,}. Each fold needs one, so use fewer."
        )
    sizes = numpy.bincount(group_of_row)
    stratum_of_group = numpy.zeros(group_count, int)
    if strata is not None:
        stratum_of_group, _ = _numbered_by_first_row(strata[first_rows])
    generator = random.Random(seed)  # of its methods, only `random` is fixed across versions of Python
    draws = numpy.fromiter((generator.random() for _ in range(group_count)), float, group_count)
    order = numpy.lexsort((draws, -sizes, stratum_of_group))  # class by class, and the largest groups first

    fold_of_group = numpy.zeros(group_count, int)
    fold_sizes = [0] * folds
    stratum_starts = numpy.flatnonzero(numpy.diff(stratum_of_group[order], prepend=-1))
    for start, stop in itertools.pairwise([*stratum_starts, group_count]):
        members = order[start:stop]
        fold_of_group[members] = _deal(sizes[members].tolist(), fold_sizes)
    return fold_of_group[group_of_row]


def _numbered_by_first_row(values: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Number the distinct values in the order of their first rows. Return each row's number, and those first rows."""
    _, first_rows, distinct_of_row = numpy.unique(values, return_index=True, return_inverse=True)
    numbers = first_rows.argsort().argsort()
    return numbers[distinct_of_row], numpy.sort(first_rows)


def _deal(group_sizes: list[int], fold_sizes: list[int]) -> list[int]:
    """Return a fold for each group of one class, and add the groups' rows to `fold_sizes`.

    A group goes to the fold that has the fewest rows of that class, and among those to the one with the fewest in all.
    """
    queue = sorted((0, size, fold) for fold, size in enumerate(fold_sizes))
    chosen: list[int] = []
    for group_size in group_sizes:
        rows_of_class, _, fold = queue[0]
        fold_sizes[fold] += group_size
        heapq.heapreplace(queue, (rows_of_class + group_size, fold_sizes[fold], fold))
        chosen.append(fold)
    return chosen
