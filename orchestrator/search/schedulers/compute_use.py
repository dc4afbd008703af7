"""Adds up where the compute of a search under `auto` has gone. All amounts are in typical whole runs.

A "stage" is the training from one rung to the next. The first stage starts from nothing, and the last ends the run.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.search.candidate import Candidate
from orchestrator.search.schedulers.costs import Costs
from orchestrator.search.schedulers.leaderboard import Leaderboard


@dataclass
class ComputeUse:
    """The compute that has been used, together with what the running trials are about to use."""

    by_stage: list[float]
    on_following: float = 0.0

    @property
    def total(self) -> float:
        """The compute of all stages and of following."""
        return sum(self.by_stage) + self.on_following


def compute_use(board: Leaderboard, costs: Costs, followed: Mapping[Candidate, float]) -> ComputeUse:
    """Return the compute of the board's trials.

    `followed` has the progress at which each followed trial was taken up. A running trial counts up to its next rung.
    If it is followed, it counts with half of the rest of its run.
    """
    stage_ends = [*board.rungs, math.inf]
    use = ComputeUse(by_stage=[0.0] * len(stage_ends))
    for trial in board.sample.trials:
        progress = trial.reached
        if trial.active and trial in followed:
            progress = max(progress, (progress + board.end) / 2)
        elif trial.active:
            progress = max(progress, min(stage_ends[board.next_rung(trial)], board.end))
        weight = board.sample.weights.get(trial, 1)
        staged_progress = min(progress, followed.get(trial, progress))
        use.on_following += weight * costs.between(trial, staged_progress, progress)
        start = 0.0
        for stage, rung in enumerate(stage_ends):
            # A trial goes on to its first report at or past a rung, and all of that belongs to the stage.
            stop = min(trial.progress_at(rung) or math.inf, staged_progress)
            use.by_stage[stage] += weight * costs.between(trial, start, stop)
            if stop == staged_progress:
                break
            start = stop
    return use
