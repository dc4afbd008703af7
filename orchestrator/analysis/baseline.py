"""Compares each cell of the grid with the baseline of its own block."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.analysis.sweep_analysis import Analysis, Cell, best_member, has_final_score
from orchestrator.core.scoring.intervals import Interval
from orchestrator.core.scoring.pairs import PairedComparisons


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
    blocks = analysis.within_blocks
    comparisons = sum(len(block.cells) - 1 for block in blocks)
    return [result for block in blocks for result in _results_in_block(block, comparisons)]


def _results_in_block(block: Analysis, comparisons: int) -> Iterator[CellResult]:
    """Yield the results of one block's cells. `comparisons` is their number in the whole sweep."""
    grid = block.outcome.replicates.grid
    baselines = [cell for cell in block.cells if grid.is_baseline(best_member(cell.best).trial)]
    baseline = baselines[0] if baselines else None
    differences = _differences(block, baseline, comparisons) if baseline and has_final_score(baseline.best) else {}
    for cell in block.cells:
        yield CellResult(cell=cell, block=block, is_baseline=cell is baseline, difference=differences.get(id(cell)))


def _differences(block: Analysis, baseline: Cell, comparisons: int) -> dict[int, Difference]:
    """Return the difference from the baseline of each other cell that can be compared with it, by the cell's `id()`.

    A cell that has tried more settings has had more chances to be lucky. So the intervals are from held-out losses.
    """
    objective = block.outcome.objectives[0]
    cells = [
        cell for cell in block.cells if has_final_score(cell.best) and cell.best.is_stale == baseline.best.is_stale
    ]
    held_out = {id(cell): block.held_out(cell.configurations) for cell in cells}
    losses = {key: found.losses for key, found in held_out.items() if found}
    pooled = [found.contenders[0] for found in held_out.values() if found]
    paired = PairedComparisons(pooled, comparisons, block.outcome.replicates)
    differences = {}
    for cell in cells:
        if cell is baseline or not cell.best.mean or not baseline.best.mean:
            continue
        gap = cell.best.mean[0] - baseline.best.mean[0]
        own = losses.get(id(cell), {})
        reference = losses.get(id(baseline), {})
        common = sorted(own.keys() & reference.keys())
        bounds = paired.gap({place: own[place] for place in common}, {place: reference[place] for place in common})
        if bounds:  # the gap itself is of all replicates, and may lie outside what the held-out ones give
            bounds = Interval(low=min(bounds.low, gap), high=max(bounds.high, gap)).times(objective.sign)
        differences[id(cell)] = Difference(value=objective.to_score(gap), interval=bounds)
    return differences
