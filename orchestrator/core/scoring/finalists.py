"""Chooses the finalists of `seeds.top` and `seeds: auto`, which are the only configurations that get repeats.

They are chosen by their first replicate alone. So the repeats cannot change the choice, and every rerun makes the same.
"""

import math
from collections.abc import Mapping, Sequence

from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.race import Results, race
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import UNFINISHED


def replicates_owed(
    best_first: Sequence[ScoredTrial], members: Mapping[str, Sequence[ScoredTrial]], replicates: Replicates
) -> dict[str, int]:
    """Return how many replicates each finalist of one block is owed so far, by its group.

    Args:
        best_first: The first trial of each completed configuration that may win, the best first.
        members: All trials of each configuration, by its group.
    """
    groups = [first.trial.group for first in best_first[: replicates.top]]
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
