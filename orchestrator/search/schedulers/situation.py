"""Holds what one decision of `auto` rests on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.search.models.columns import Array
from orchestrator.search.schedulers.compute_use import ComputeUse
from orchestrator.search.schedulers.leaderboard import Leaderboard
from orchestrator.search.warm_start.surrogate import EncodedPoint
from orchestrator.spec.space import Cell


@dataclass(frozen=True, kw_only=True)
class Situation:
    """The options for a free slot, which are the leaderboard's contenders followed by some new points.

    Attributes:
        open_cell: The cell that a new trial would be in, if one may start.
        new_points: The points of that cell to choose among. There are none if it has no searched axis.
        prices: What the same amount of training costs for each option.
        is_payable: Whether there is the compute to run each option to its end.
    """

    board: Leaderboard
    used: ComputeUse
    open_cell: Cell | None
    new_points: Sequence[EncodedPoint]
    prices: Array
    is_payable: Array
    generator: random.Random
