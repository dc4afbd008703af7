"""Where a trial goes on from, and under which values."""

from collections.abc import Callable
from typing import Any

from orchestrator.core.history import History
from orchestrator.core.records import Exploit
from orchestrator.search.attempt import Attempt
from orchestrator.search.schedulers.base import Candidate, Decision
from orchestrator.spec.space import Point
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


class Resumption:
    def __init__(self, spec: Spec, history: History, build: Callable[..., TrialSpec | None]) -> None:
        self.spec, self.settings, self.history, self._build = spec, spec.settings, history, build

    def attempt(self, trial: Candidate, decision: Decision) -> Attempt:
        own = trial.record.resume_point
        attempt = Attempt(trial, trial.spec, (own.id, own.name) if own else None, own.reports if own else 0)
        if past := [change for change in trial.record.changes if change["reports"] < attempt.reports]:
            values = self.settings.scheduler.values_at(past[-1]["step"])
            attempt.spec = self._changed(trial, past[-1]["point"], values) or trial.spec
        decision = decision if decision.trial else self._interrupted_exploit(trial, attempt.reports)
        for point in [trial.spec.point] if decision.values else decision.points:
            if (donor := decision.donor) and (changed := self._changed(trial, point, decision.values)):
                attempt.spec, attempt.source = changed, (donor.id, donor.name)
                attempt.change = Exploit(
                    donor=donor.id, step=donor.step, point=point, params=changed.params, config=changed.shown()
                )
                break
        return attempt

    def _changed(self, trial: Candidate, point: Point, values: dict[str, Any] | None) -> TrialSpec | None:
        return self._build(trial.spec.cell, point, trial.spec.seed if self.spec.seeds else None, values=values)

    def _interrupted_exploit(self, trial: Candidate, reports: int) -> Decision:
        """One that was cut short before the trial had saved under its new values is made again."""
        for change in (x for x in trial.record.changes if x["reports"] == reports):
            for saved in self.history.trials[change["donor"]].checkpoints.values():
                if saved.resumable and saved.step == change["step"]:
                    values = self.settings.scheduler.values_at(saved.step)
                    return Decision(trial, saved, (change["point"],), values or None)
        return Decision()
