"""Sums up over a sweep's blocks by the places that each method takes in them, since their scores do not compare.

A method is what the cells of different blocks have in common: their values on the grid axes outside `blocks`.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.grid import Grid
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.values import exact_json


@dataclass
class MethodStanding:
    """How one method has done over the blocks that have it."""

    values: dict[str, Any]
    ranks: list[float] = field(default_factory=list)  # from 1. Cells with equal scores share the mean of their places
    wins: int = 0  # the blocks in which it alone is first

    @property
    def mean_rank(self) -> float:
        """The mean of its places."""
        return statistics.fmean(self.ranks)


def method_standings(cells_by_block: Sequence[Sequence[ScoredConfiguration]], grid: Grid) -> list[MethodStanding]:
    """Return each method's standing, the best first, given the winners of each block's cells in their order."""
    standings: dict[str, MethodStanding] = {}
    for cells in cells_by_block:
        if not cells[0].members[0].may_win:  # the block has no result
            continue
        places_by_score: dict[object, list[int]] = {}
        for place, cell in enumerate(cells, start=1):
            places_by_score.setdefault(cell.sort_key, []).append(place)
        for cell in cells:
            values = grid.method_values(cell.members[0].trial)
            standing = standings.setdefault(exact_json(values), MethodStanding(values))
            places = places_by_score[cell.sort_key]
            standing.ranks.append(statistics.fmean(places))
            standing.wins += places == [1]
    return sorted(standings.values(), key=lambda standing: (standing.mean_rank, -standing.wins))
