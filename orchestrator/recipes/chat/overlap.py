"""Finds the conversations that are copies of each other, within one table and between the two splits.

Each turn has a digest of the whole conversation up to its answer, so a conversation that begins another is found too.
"""

import json

import numpy

from orchestrator.data import copies
from orchestrator.recipes.chat import trees
from orchestrator.recipes.chat.turns import Turn

MULTIPLIER = 0x9E3779B97F4A7C15  # an odd number, by which a digest is multiplied before the next turn's is added


def turn_digest(turn: Turn) -> int:
    """Return a digest of one turn alone."""
    texts = [turn.system, turn.prompt, turn.answer]
    if not turn.is_plain:
        texts.append(json.dumps([turn.context, turn.extras, turn.options], sort_keys=True, default=str))
    return copies.text_digest(texts)


class TurnDigests:
    """The digests of all turns of a table.

    Attributes:
        starts: For each row the index of its first turn, and then the number of turns. An unusable row may have none.
        digests: For each turn, the digest of the conversation up to and including it.
    """

    def __init__(self, own_digests: numpy.ndarray, starts: numpy.ndarray, parents: numpy.ndarray) -> None:
        """Chain the digests of single turns. `parents` holds each row's parent row."""
        self.starts = starts
        has_turns = starts[1:] > starts[:-1]
        previous = numpy.arange(len(own_digests)) - 1
        last_turn_of_parent = numpy.where(parents == trees.NO_PARENT, trees.NO_PARENT, starts[parents + 1] - 1)
        previous[starts[:-1][has_turns]] = last_turn_of_parent[has_turns]
        self.digests = _chained(own_digests, previous)

    def of_rows(self, rows: numpy.ndarray) -> numpy.ndarray:
        """Return the digest of the conversation that ends with each of these usable rows."""
        return self.digests[self.starts[rows + 1] - 1]

    def of_turns_in(self, is_chosen_row: numpy.ndarray) -> numpy.ndarray:
        """Return the digests of all turns of the chosen rows."""
        return self.digests[numpy.repeat(is_chosen_row, numpy.diff(self.starts))]

    def first_copies(self, roots: numpy.ndarray) -> numpy.ndarray:
        """Return for each of these usable rows without a parent the first of them that it belongs to."""
        return roots[copies.first_copies(self.of_beginnings(roots, self.of_rows(roots)))]

    def of_beginnings(self, roots: numpy.ndarray, root_digests: numpy.ndarray) -> numpy.ndarray:
        """Return for each of these usable rows without a parent a digest that it shares with those that belong to it.

        Two belong together if they are equal, or if a row is the beginning of both. `root_digests` holds the digests
        of all rows that count for that, among them these.
        """
        turns_that_end_a_row = numpy.flatnonzero(numpy.isin(self.digests, root_digests))
        earliest = turns_that_end_a_row[turns_that_end_a_row.searchsorted(self.starts[roots])]
        return self.digests[earliest]


def _chained(own_digests: numpy.ndarray, previous: numpy.ndarray) -> numpy.ndarray:
    """Return for each turn its own digest plus MULTIPLIER times the result for its previous turn, if it has one."""
    has_previous = previous != trees.NO_PARENT
    digests = own_digests.copy()
    factors = numpy.where(has_previous, numpy.uint64(MULTIPLIER), numpy.uint64(0))
    previous = numpy.where(has_previous, previous, 0)
    for _ in range(len(previous).bit_length()):  # each round doubles the number of turns that are taken in
        if not factors.any():
            break
        digests = digests + factors * digests[previous]
        factors = factors * factors[previous]
        previous = previous[previous]
    return digests
