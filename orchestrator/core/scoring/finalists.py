"""Chooses the finalists of `seeds.top`, which are the only configurations that get repeats.

They are chosen by their first seed alone. So the repeats cannot change the choice, and every rerun makes the same one.
"""

from collections.abc import Iterable, Sequence

from orchestrator.core.replicates import Replicates
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.scoring.ranking import rank
from orchestrator.core.trial_record import TrialRecord


def finalists(
    trials: Iterable[TrialRecord], objectives: Sequence[Objective], replicates: Replicates
) -> list[TrialRecord]:
    """Return the first trial of each of the `seeds.top` best completed configurations, the best first."""
    completed = [trial for trial in trials if trial.seed == replicates.first_seed and trial.state == "completed"]
    return [scored.trial for scored in rank(completed, objectives).order[: replicates.top]]


def repeats_outside_top(
    trials: Sequence[TrialRecord], objectives: Sequence[Objective], replicates: Replicates
) -> list[TrialRecord]:
    """Return the repeats of configurations that are not finalists, which an earlier spec or an earlier ranking gave."""
    if not replicates or not replicates.repeats_only_the_best:
        return []
    finalist_groups = {trial.group for trial in finalists(trials, objectives, replicates)}
    return [trial for trial in trials if trial.seed != replicates.first_seed and trial.group not in finalist_groups]


def abandoned_repeat_ids(
    trials: Sequence[TrialRecord], objectives: Sequence[Objective], replicates: Replicates
) -> set[str]:
    """Return the ids of the unfinished repeats that no run will finish, since their configuration has left the top."""
    outside = repeats_outside_top(trials, objectives, replicates)
    return {trial.id for trial in outside if trial.state in ("pending", "paused")}
