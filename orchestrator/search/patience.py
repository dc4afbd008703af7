"""`limits.patience`: how many trials have ended since the last new best. It is read from the ledger alone."""

import operator
from collections.abc import Callable, Iterable, Sequence

from orchestrator.core import ranking
from orchestrator.search.schedulers.base import Candidate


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
