"""Packs examples of different lengths into shared rows, and estimates the work that a batch of some shape takes."""

import math
from typing import NamedTuple

import numpy

# Rows are tried at about these multiples of the longest example. Wider rows waste less, but attention costs more.
WIDTH_MULTIPLES = (1, 1.15, 1.3, 1.6, 2)
SLACK = 1.02  # rows need a little more room than an even spread of the tokens, since examples are never cut


class Packing(NamedTuple):
    """An arrangement of examples in rows of equal width."""

    starts: list[int]  # the index of each example's first token, in the flattened rows
    rows: int
    width: int


def batch_cost(rows: int, width: int, hidden_size: int) -> float:
    """Return the work for a batch of this shape, in units of one token's work without attention.

    Attention adds to each token's work in proportion to the row's whole width, even where that is masked.
    """
    return rows * width * (1 + width / (3 * hidden_size))


def cheapest_packing(lengths: numpy.ndarray, max_width: int, hidden_size: int) -> Packing:
    """Try several widths for examples of these lengths, and return the packing with the least work.

    The result may have one row for each example. No row is wider than `max_width`, unless an example is.
    """
    longest = int(lengths.max())
    total = int(lengths.sum())
    # The first try keeps the width of the longest example. The others spread the tokens evenly over fewer rows.
    row_counts = {max(round(total / longest / multiple), 1) for multiple in WIDTH_MULTIPLES}
    capacities = {longest, *(max(math.ceil(total / rows * SLACK), longest) for rows in row_counts)}
    longest_first = numpy.argsort(-lengths, kind="stable").tolist()

    best = Packing(starts=[row * longest for row in range(len(lengths))], rows=len(lengths), width=longest)
    for capacity in sorted(capacities):
        if capacity > max(max_width, longest):
            break
        packing = _first_fit(lengths, longest_first, capacity)
        if batch_cost(packing.rows, packing.width, hidden_size) < batch_cost(best.rows, best.width, hidden_size):
            best = packing
    return best


def _first_fit(lengths: numpy.ndarray, order: list[int], capacity: int) -> Packing:
    """Take the examples in this order, and put each into the first row that still has room for it."""
    row_fill = numpy.zeros(len(lengths), int)
    rows = [0] * len(lengths)
    offsets = [0] * len(lengths)
    for example in order:
        row = int((row_fill + lengths[example] <= capacity).argmax())
        rows[example] = row
        offsets[example] = int(row_fill[row])
        row_fill[row] += lengths[example]
    width = int(row_fill.max())
    starts = [row * width + offset for row, offset in zip(rows, offsets, strict=True)]
    return Packing(starts=starts, rows=int((row_fill > 0).sum()), width=width)
