"""Defines what a cell's search knows about its own prospects, from which it decides whether to go on."""

from typing import NamedTuple


class Outlook(NamedTuple):
    """How far the search of one cell has come. It depends only on what the ledger holds.

    Attributes:
        spent_runs: The compute that the cell's search has used or has committed to, in whole runs.
        best_loss: The loss of the cell's leader, or None while no trial has one.
        expected_gain: By how much a far longer search would probably beat that, in the objective's units. It is None
            while the trials do not tell.
        noise: The noise that the reports show in a score, in the objective's units, or zero if they show none.
    """

    spent_runs: float
    best_loss: float | None = None
    expected_gain: float | None = None
    noise: float = 0.0
