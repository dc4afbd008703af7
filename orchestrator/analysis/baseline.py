"""Compares each cell of the grid with the baseline of its own block."""

from dataclasses import dataclass

from orchestrator.analysis.sweep_analysis import Analysis, Cell
from orchestrator.core.scoring.intervals import Interval


@dataclass(frozen=True)
class Difference:
    """A cell's score less the baseline's, on the first objective."""

    value: float
    interval: Interval | None  # None where no seeds or folds show the noise

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.interval is not None and not self.interval.low <= 0 <= self.interval.high


@dataclass(frozen=True, kw_only=True)
class CellResult:
    """One cell, with its standing against the baseline."""

    cell: Cell
    block: Analysis  # the whole sweep if it has no blocks
    is_baseline: bool = False
    difference: Difference | None = None  # None for the baseline, and where either of the two has no final score


def cell_results(analysis: Analysis) -> list[CellResult]:
    """Return the result of each cell: one block after the other, and within each the best first."""
    return [
        CellResult(cell=cell, block=block, is_baseline=cell is block.baseline, difference=_difference(block, cell))
        for block in analysis.within_blocks
        for cell in block.cells
    ]


def _difference(block: Analysis, cell: Cell) -> Difference | None:
    if block.baseline is None or id(cell.best) not in block.gaps_to_baseline:
        return None
    assert cell.best.mean and block.baseline.best.mean
    objective = block.outcome.objectives[0]
    bounds = block.gaps_to_baseline[id(cell.best)]
    return Difference(
        value=objective.to_score(cell.best.mean[0] - block.baseline.best.mean[0]),
        interval=bounds.times(objective.sign) if bounds else None,
    )
