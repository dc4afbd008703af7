"""Chooses the finalists of `seeds.top` and `seeds: auto`, which are the only configurations that get repeats.

They are chosen by their first replicate alone. So the repeats cannot change the choice, and every rerun makes the same.
"""

import math
import statistics
from collections.abc import Mapping, Sequence

from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.configuration import ScoredConfiguration
from orchestrator.core.scoring.pairs import replicate_losses
from orchestrator.core.scoring.race import Results, race
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import UNFINISHED

GREATEST_LUCK = 2.5  # in standard deviations. The best of a hundred draws has about so much


def replicates_owed(
    best_first: Sequence[ScoredTrial], members: Mapping[str, Sequence[ScoredTrial]], replicates: Replicates
) -> dict[str, int]:
    """Return how many replicates each finalist of one block is owed so far, by its group.

    Args:
        best_first: The first trial of each completed configuration that may win, the best first. A baseline that
            breaks a constraint is among them, since the others are still compared with it.
        members: All trials of each configuration, by its group.
    """
    groups = [first.trial.group for first in best_first[: replicates.top] if first.may_win]
    if not groups:
        return {}
    if replicates.races:
        counts = race([_results(members[group], replicates) for group in groups], replicates)
    else:
        counts = [replicates.count] * len(groups)
    owed = dict(zip(groups, counts, strict=True))
    if replicates.grid.baseline:
        contenders_by_cell: dict[str, list[str]] = {}
        for first in best_first:
            contenders_by_cell.setdefault(replicates.grid.cell_of(first.trial), []).append(first.trial.group)
        for contenders in contenders_by_cell.values():
            cell_winner = max(contenders, key=lambda group: owed.get(group, 1))
            owed[cell_winner] = max(counts)
    return owed


def handicap_of_also_rans(finalists: Sequence[ScoredConfiguration], replicates: Replicates) -> float:
    """Return by how much a configuration without repeats must be ahead of a finalist's mean to rank before it.

    The best of many single scores has luck in it that the finalists' means have lost, and their repeats show how much.
    A race, and the choice of each cell's winner for a comparison with the baseline, are final.
    """
    if replicates.races or replicates.grid.baseline:
        return math.inf
    variances = []
    for finalist in finalists:
        repeats = [loss for position, loss in replicate_losses(finalist, replicates).items() if position]
        if len(repeats) > 1:
            variances.append(statistics.variance(repeats))
    return GREATEST_LUCK * math.sqrt(statistics.fmean(variances)) if variances else 0.0


def _results(members: Sequence[ScoredTrial], replicates: Replicates) -> Results:
    """Return a configuration's results for the race, up to the first replicate that is missing or unfinished."""
    by_position = {replicates.position_of(member.trial): member for member in members}
    results: list[float | None] = []
    while len(results) in by_position:
        member = by_position[len(results)]
        if member.trial.state in UNFINISHED:
            break
        if member.has_diverged or member.breaks_constraints:
            results.append(math.inf)
        else:
            results.append(member.losses[0] if member.losses and member.may_win else None)
    return results
