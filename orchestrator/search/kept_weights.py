"""Says which weights `checkpoints.save` and `checkpoints.keep` ask for. A run and `sweep delete` both go by this.

A trial's "weights" are those of its checkpoints that go with a report.
"""

from collections.abc import Collection, Sequence

from orchestrator.core.grid import Grid
from orchestrator.core.scoring.curve import LearningCurve
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import Ranking
from orchestrator.core.scoring.standing import ScoredTrial
from orchestrator.core.trial_record import TrialRecord


def stored_weights(record: TrialRecord, count: int | None = None) -> list[str]:
    """Return the checkpoints that hold the weights of one of the first `count` reports, in the reports' order.

    If `count` is None, all reports are considered.
    """
    last = len(record.reports) if count is None else min(count, len(record.reports))
    names = [
        name
        for name, checkpoint in record.checkpoints.items()
        if 0 < checkpoint.reports <= last and record.reports[checkpoint.reports - 1].weights == name
    ]
    return sorted(names, key=lambda name: record.checkpoints[name].reports)


def chosen_weights(record: TrialRecord, names: Sequence[str], save: str, objectives: Sequence[Objective]) -> set[str]:
    """Return those of a trial's weights that this value of `checkpoints.save` asks for.

    `names` is the result of `stored_weights`, or a part of it.
    """
    if save == "best" and len(names) > 1:
        # The objective may have been changed or mistyped since these were saved. So that the trial does not lose
        # all its weights then, take the best checkpoint that exists, or the last one if none has a score.
        curve_points = LearningCurve.of(record, objectives).by_checkpoint
        scored_names = [name for name in names if name in curve_points]
        if scored_names:
            return {min(scored_names, key=lambda name: (curve_points[name].report.unsaved, curve_points[name]))}
    if save in ("best", "last"):
        return set(names[-1:])
    return set(names)


def best_with_weights(ranking: Ranking, among: Collection[str], keep: int, grid: Grid) -> list[ScoredTrial]:
    """Return the best `keep` of the trials with these ids in each block. A trial without weights takes no place.

    Where cells are compared with each other, the best of each cell follows.
    """
    best: list[ScoredTrial] = []
    for block in ranking.within_blocks:
        with_weights = [scored for scored in block.order if scored.trial.id in among and stored_weights(scored.trial)]
        best += with_weights[:keep]
        if keep and grid.compares_cells:
            best += {grid.cell_of(scored.trial): scored for scored in reversed(with_weights)}.values()
    return best


def may_continue_past_limit(record: TrialRecord) -> bool:
    """Tell whether a limit has ended the trial, so that it goes on from its resume point if that limit is raised."""
    return record.reason in ("trial_time", "budget")
