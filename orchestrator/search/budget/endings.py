"""`objective.target` and `limits.patience`, which end a sweep by its results. Both are read from the ledger alone."""

import operator
from collections.abc import Sequence

from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.standing import FULL_BUDGET, score_trial
from orchestrator.core.trial_record import TrialRecord


class Patience:
    """With several objectives, a new best is a trial that no earlier one matches on all of them."""

    def __init__(self, most: int | None, objectives: Sequence[Objective]) -> None:
        self._most, self._objectives = most, objectives
        self._front: list[Losses] = []
        self._streak = 0
        self._counted: set[str] = set()
        self._due: list[TrialRecord] = []

    def note(self, record: TrialRecord) -> None:
        """Call for a trial that has ended. Stored ones may come in any order."""
        if self._most and record.spans:
            self._due.append(record)

    def is_out(self) -> bool:
        for record in sorted(self._due, key=lambda x: x.last_heard):
            found = score_trial(record, self._objectives)
            own = found.losses if not found.tier and found.reach >= FULL_BUDGET else None
            if own and not any(all(map(operator.le, other, own)) for other in self._front):
                self._front, self._streak = [x for x in self._front if not all(map(operator.le, own, x))] + [own], 0
            elif self._front and record.id not in self._counted:
                self._streak += 1
            self._counted.add(record.id)
        self._due = []
        return bool(self._most and self._streak >= self._most)
