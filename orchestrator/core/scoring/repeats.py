"""Finds the stored repeats that `seeds.top` no longer asks for, since an earlier spec or ranking gave them."""

from collections.abc import Sequence

from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.trial_record import TrialRecord


def repeats_outside_top(
    trials: Sequence[TrialRecord], objectives: Sequence[Objective], replicates: Replicates
) -> list[TrialRecord]:
    """Return the repeats that their configurations are not owed."""
    if not replicates or not replicates.repeats_only_the_best:
        return []
    owed = rank(trials, objectives, replicates).owed
    positions = ((trial, replicates.position_of(trial)) for trial in trials)
    return [trial for trial, position in positions if position is None or position >= owed.get(trial.group, 1)]


def abandoned_repeat_ids(
    trials: Sequence[TrialRecord], objectives: Sequence[Objective], replicates: Replicates
) -> set[str]:
    """Return the ids of the unfinished repeats that no run will finish, since their configuration has left the top."""
    if not any(trial.state in ("pending", "paused") for trial in trials):
        return set()
    outside = repeats_outside_top(trials, objectives, replicates)
    return {trial.id for trial in outside if trial.state in ("pending", "paused")}
