"""Keeps a running total of what a sweep has spent. A "share" is a fraction of its budget."""

import time
from collections.abc import Container, Iterable

from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.usage import Usage
from orchestrator.search.budget.limits import default_price, limits_of, usage_of
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


class Spending:
    """What each trial has been charged. All shares are of the limit that is closest to being reached.

    Attributes:
        limits: The limits that the spec sets. The methods that give shares need at least one.
        closest_limit: The name of the limit that the shares refer to.
        on_cpu: Whether the latest trial ran on a CPU, as the next with `accelerator: auto` is then taken to do.
    """

    def __init__(self, spec: Spec, history: History) -> None:
        self.limits = limits_of(spec)
        self.closest_limit = next(iter(self.limits), "")
        self._price = default_price(spec)
        stored = list(history.trials.values()) if self.limits else []
        self.on_cpu = bool(stored) and stored[-1].device == "cpu"
        self._charged = {record.id: record.usage(self._price, ever=True) for record in stored}
        self._spent_elsewhere = spec.ladder.spent_elsewhere
        self._total = Usage.total([self._spent_elsewhere, *self._charged.values()])

    def charge(self, record: TrialRecord) -> None:
        """Add what the trial has used since it was last charged."""
        # The earlier charge is taken back, and the trial's whole usage is charged in its place.
        refund = self._refund(record)
        self._charged[record.id] = record.usage(self._price, ever=True)
        self._total = Usage.total([self._total, self._charged[record.id], refund])

    def _refund(self, record: TrialRecord) -> Usage:
        """Return the negative of what the trial has been charged so far."""
        charged = self._charged.get(record.id, Usage())
        return Usage(device_hours=-charged.device_hours, cost=-charged.cost)

    def share_left(self, running: Iterable[TrialRecord]) -> float:
        """Return the share that is unspent, with the running trials counted up to now, and update `closest_limit`."""
        now = time.time()
        amounts = [self._total]
        for record in running:
            amounts.append(record.usage(self._price, ever=True, now=now))
            amounts.append(self._refund(record))
        spent = Usage.total(amounts)
        self.closest_limit = max(self.limits, key=lambda name: getattr(spent, name) / self.limits[name])
        return 1 - self._share_of(spent)

    def share_for_seconds(self, trial: TrialSpec, seconds: float) -> float:
        """Return the share that the trial uses in so many seconds."""
        return self._share_of(usage_of(trial, seconds, self.on_cpu))

    def share_used_by(self, records: Iterable[TrialRecord]) -> float:
        """Return the share that these trials have used."""
        return sum(self._share_of(record.usage(self._price, ever=True)) for record in records)

    def share_used_outside(self, trial_ids: Container[str]) -> float:
        """Return the share that all trials but those with these ids have been charged."""
        outside = [usage for trial_id, usage in self._charged.items() if trial_id not in trial_ids]
        return self._share_of(Usage.total([self._spent_elsewhere, *outside]))

    def _share_of(self, usage: Usage) -> float:
        return float(getattr(usage, self.closest_limit) / self.limits[self.closest_limit])
