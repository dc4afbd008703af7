"""Applies `limits.patience`, which ends a search that has stopped improving. It goes by the ledger alone."""

from collections.abc import Sequence

from orchestrator.core.scoring.objective import Losses, Objective
from orchestrator.core.scoring.ranking import is_no_worse
from orchestrator.core.scoring.standing import FULL_TIME, score_trial
from orchestrator.core.trial_record import TrialRecord


class Patience:
    """Counts the trials that have ended since the last new best.

    With several objectives, a new best is a trial that no earlier one matches or beats on all of them.
    """

    def __init__(self, limit: int | None, objectives: Sequence[Objective]) -> None:
        self._limit = limit
        self._objectives = objectives
        self._pareto_front: list[Losses] = []
        self._trials_since_best = 0
        self._counted_ids: set[str] = set()
        self._uncounted: list[TrialRecord] = []
        self._noted: list[TrialRecord] = []

    @property
    def is_out(self) -> bool:
        """Whether the limit had been reached at the last `update`."""
        if not self._limit:
            return False
        return self._trials_since_best >= self._limit

    def note(self, record: TrialRecord) -> None:
        """Keep a trial that has ended for the next `update`. Stored trials may come in any order."""
        if self._limit and record.spans:
            self._uncounted.append(record)
            self._noted.append(record)

    def count_anew(self) -> None:
        """Have the next `update` count all trials again, since their scores have changed."""
        self._pareto_front = []
        self._trials_since_best = 0
        self._counted_ids = set()
        self._uncounted = list(self._noted)

    def update(self) -> None:
        """Count the trials that have been noted since the last call, in the order in which they ended."""
        for record in sorted(self._uncounted, key=lambda record: record.last_heard):
            losses = self._losses_if_new_best(record)
            if losses:
                undominated = [other for other in self._pareto_front if not is_no_worse(losses, other)]
                self._pareto_front = [*undominated, losses]
                self._trials_since_best = 0
            elif self._pareto_front and record.id not in self._counted_ids:
                self._trials_since_best += 1
            self._counted_ids.add(record.id)
        self._uncounted = []

    def _losses_if_new_best(self, record: TrialRecord) -> Losses | None:
        """Return the trial's losses if it is a new best, and None otherwise.

        A trial that was stopped early is never a new best, unless it used all the time that it was given.
        """
        scored = score_trial(record, self._objectives)
        losses = scored.losses
        if not losses or not scored.may_win or scored.reach < FULL_TIME:
            return None
        if any(is_no_worse(other, losses) for other in self._pareto_front):
            return None
        return losses
