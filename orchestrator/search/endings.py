"""`objective.target` and `limits.patience`, which end a sweep by its results. Both are read from the ledger alone."""

import operator
from collections.abc import Callable, Iterable, Sequence

from orchestrator.core import ranking
from orchestrator.core.history import TrialRecord
from orchestrator.core.records import Report
from orchestrator.search.schedulers.base import Candidate


def reaches_target(record: TrialRecord, objectives: Sequence[ranking.Objective], *arriving: Report) -> bool:
    targets = [(at, x.sign * x.target) for at, x in enumerate(objectives) if x.target is not None]
    completed = record.state == "completed"
    if not targets or record.state in ("failed", "diverged") or not (objectives[0].at == "best" or completed):
        return False
    scorer = ranking.Scorer.of(record, objectives)
    best = min(filter(None, [scorer.best, *map(scorer.rank, arriving)]), default=None)
    return bool(best and (completed or not best.short) and all(best.losses[at] <= target for at, target in targets))


class Patience:
    def __init__(self, most: int | None, objectives: Sequence[ranking.Objective]) -> None:
        self._most, self._objectives = most, objectives
        self._standings: dict[tuple[str, int], ranking.ScoredTrial] = {}

    def is_out(self, ended: Callable[[], Iterable[Candidate]]) -> bool:
        """With several objectives, a new best is a trial that no earlier one matches on all of them."""
        if not self._most:
            return False
        front: list[tuple[float, ...]] = []
        streak = 0
        for trial in sorted((x for x in ended() if x.record.spans), key=lambda x: x.record.last_heard):
            if (key := (trial.record.id, trial.record.count)) not in self._standings:
                self._standings[key] = ranking.standing(trial.record, self._objectives)
            found = self._standings[key]
            own = (found.losses or ()) if not found.tier and found.reach >= ranking.BUDGET else ()
            if own and not any(all(map(operator.le, other, own)) for other in front):
                front, streak = [x for x in front if not all(map(operator.le, own, x))] + [own], 0
            else:
                streak += bool(front)
        return streak >= self._most
