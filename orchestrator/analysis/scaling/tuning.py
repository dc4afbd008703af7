"""Reads the best value of a tuned setting from each cell of a ladder, and checks how well the grid pinned it down.

A ladder is a set of runs at several model sizes and lengths. A cell lists the runs of one size and length, best first.
"""

import statistics
from collections.abc import Iterable, Iterator

from orchestrator.analysis.scaling.ladder import Ladder, Run, describe_run_size, merge_near_values
from orchestrator.analysis.scaling.laws import Point
from orchestrator.core.errors import SpecError
from orchestrator.core.values import format_value

NEAR_BEST = 0.0025  # runs within this fraction of a cell's best loss count as best, as in Step Law (arXiv 2503.04715)
SAME_VALUE_RATIO = 1.02  # a table may hold one rate in two roundings
MIN_VALUES = 3  # it takes so many to bracket the best one
MAX_NEIGHBOUR_RATIO = 10.5  # in a fine enough grid, the two values beside the best differ by at most this factor


def tried_values(runs: Iterable[Run], key: str) -> list[float]:
    """Return the value of a setting in each of these runs that has one."""
    return [run.settings[key] for run in runs if key in run.settings]


def best_values(ladder: Ladder, key: str) -> list[Point]:
    """Return a setting's best value in each cell, which is the geometric mean over the cell's near-best runs.

    The single best run's value would be noisier. Raises SpecError if a best value is not above zero.
    """
    points = []
    for cell in ladder.cells:
        values = tried_values(_near_best_runs(cell), key)
        if not values:
            continue
        if min(values) <= 0:
            least = format_value(min(values))
            raise SpecError(f"The best {key} is {least} at one size, so no power law can follow it.")
        points.append(Point(size=cell[0].size, tokens=cell[0].tokens, value=statistics.geometric_mean(values)))
    return points


def grid_warnings(ladder: Ladder, key: str) -> Iterator[str]:
    """Warn if a setting's best value lies at the edge of its grid, or if that grid is too coarse in half the cells."""
    cells = ladder.cells
    best_runs_at_edge = [cell[0] for cell in cells if _is_best_at_edge(cell, key)]
    if best_runs_at_edge:
        example = best_runs_at_edge[-1]
        yield (
            f"The best {key} is at the edge of what was tried in {len(best_runs_at_edge)} of {len(cells)} cells, "
            f"such as {describe_run_size(example.size, example.tokens)}. "
            "Those may not be at their best settings: widen its range."
        )
    coarse_count = sum(_is_grid_too_coarse(cell, key) for cell in cells)
    if coarse_count >= len(cells) / 2:
        yield f"Too few values of {key} were tried near the best, so its law is a guess. Try a finer grid."


def _near_best_runs(cell: list[Run]) -> list[Run]:
    best_loss = cell[0].loss
    return [run for run in cell if run.loss - best_loss <= NEAR_BEST * abs(best_loss)]


def _is_best_at_edge(cell: list[Run], key: str) -> bool:
    """Tell whether all of a cell's near-best runs lie at one end of the values that were tried for a setting."""
    merged = merge_near_values(tried_values(cell, key), SAME_VALUE_RATIO)
    tried = set(merged.values())
    near_best = {merged[value] for value in tried_values(_near_best_runs(cell), key)}
    return len(tried) > 1 and near_best in ({min(tried)}, {max(tried)})


def _is_grid_too_coarse(cell: list[Run], key: str) -> bool:
    """Tell whether a cell tried too few values of a setting, or those next to the best one lie too far from it."""
    tried = sorted(set(tried_values(cell, key)))
    if len(tried) < MIN_VALUES:
        return True
    best_settings = cell[0].settings
    best_index = tried.index(best_settings[key]) if key in best_settings else 0
    neighbourhood = tried[max(best_index - 1, 0) : best_index + 2]
    grid_steps = len(neighbourhood) - 1  # two, or one if the best value is at an end
    allowed_ratio: float = MAX_NEIGHBOUR_RATIO ** (grid_steps / 2)
    return neighbourhood[-1] > neighbourhood[0] * allowed_ratio
