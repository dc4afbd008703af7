"""Forecasts which trials could start now, so that the driver can start worker groups for them ahead of time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.search.admission import Admission
from orchestrator.search.budget.policy import Budget
from orchestrator.search.layout import Layout
from orchestrator.search.roster import Roster
from orchestrator.search.sharing.step_sharing import Sharing
from orchestrator.spec.trials import TrialSpec

MAX_QUEUED_COUNTED = 1000  # trials, which bounds the time that a forecast takes


class Demand(NamedTuple):
    """A number of trials that could start now, all of which need the resources of the example."""

    example: TrialSpec
    trials: int


@dataclass(kw_only=True, eq=False)
class DemandForecast:
    """Lists the work that free slots could take, without choosing any of it."""

    roster: Roster
    layout: Layout
    sharing: Sharing
    budget: Budget
    admission: Admission

    def upcoming(self, lead_seconds: float) -> Iterator[Demand]:
        """Yield the demand of queued trials, then of new configurations, and then of paused trials.

        A queued trial that waits for another to train their common steps counts from `lead_seconds` before it can
        start, so that its worker group is ready by then.
        """
        for trial in itertools.islice(self.admission.startable_trials(), MAX_QUEUED_COUNTED):
            yield Demand(example=trial.spec, trials=1)
        for trial in self.sharing.due(lead_seconds):
            yield Demand(example=trial.spec, trials=1)
        if self.admission.too_many_wait():
            return
        yield from self._new_configurations()
        if self.layout.pauses:
            yield from self._paused_trials()

    def _new_configurations(self) -> Iterator[Demand]:
        """Yield how many new configurations the limits and the budget would let start, for each kind of group."""
        for shape, unstarted in sorted(self.layout.unstarted.items()):
            example = self.layout.examples[shape]
            if unstarted > 0 and self.admission.may_add_configuration(example):
                allowed = min(unstarted, self.roster.room(), self.budget.affordable_runs(example))
                yield Demand(example=example, trials=int(allowed))

    def _paused_trials(self) -> Iterator[Demand]:
        """Yield the paused trials that their schedulers would continue, and that the budget can pay for."""
        for scope in self.layout.scopes:
            for trial in itertools.islice(scope.scheduler.resumable(), MAX_QUEUED_COUNTED):
                if self.budget.lets_start(trial):
                    yield Demand(example=trial.spec, trials=1)
