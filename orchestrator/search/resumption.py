"""Works out which checkpoint a trial continues from, and under which values."""

from typing import Any

from orchestrator.core.history import History
from orchestrator.core.records import Checkpoint, Exploit
from orchestrator.search.attempt import Attempt
from orchestrator.search.candidate import Candidate
from orchestrator.search.configurations import ConfigurationFactory
from orchestrator.search.schedulers.base import Decision
from orchestrator.spec.space import Point
from orchestrator.spec.sweep import Spec
from orchestrator.spec.trials import TrialSpec


class Resumption:
    """Turns the choice of a trial into an attempt. Only PBT and a replay change a trial's values in mid-run."""

    def __init__(self, spec: Spec, history: History, factory: ConfigurationFactory) -> None:
        self._replicates = spec.replicates
        self._scheduler_options = spec.settings.scheduler
        self._history = history
        self._factory = factory

    def attempt(self, trial: Candidate, decision: Decision) -> Attempt:
        """Return the trial's next attempt: from the decision's donor, or else from its own latest checkpoint.

        A donor is the checkpoint whose weights a PBT exploit copies. A decision without a trial means that the trial
        comes from the queue, and that no scheduler was asked. An exploit that was interrupted is then repeated.
        """
        checkpoint = trial.record.resume_point
        reports = checkpoint.reports if checkpoint else 0
        attempt = Attempt(
            trial=trial,
            spec=self._spec_after(trial, reports),
            source=(checkpoint.id, checkpoint.name) if checkpoint else None,
            reports=reports,
            void_reports=[] if trial.record.changes else trial.record.reports[reports:],
        )
        if not decision.trial:
            decision = self._interrupted_exploit(trial, reports)
        if decision.donor:
            self._exploit(attempt, decision.donor, decision)
        return attempt

    def _spec_after(self, trial: Candidate, reports: int) -> TrialSpec:
        """Return the trial's spec, with the values under which it made the last of so many reports.

        They differ from its first values only if PBT or a replay has changed them.
        """
        past_changes = [change for change in trial.record.changes if change["reports"] < reports]
        if not past_changes:
            return trial.spec
        latest = past_changes[-1]
        values = self._scheduler_options.values_at(latest["step"])
        return self._changed_spec(trial, latest["point"], values) or trial.spec

    def _exploit(self, attempt: Attempt, donor: Checkpoint, decision: Decision) -> None:
        """Change the attempt to start from the donor's checkpoint, under the decision's first valid point.

        A replay's decision gives `values` instead, and the trial keeps its point. If no point is valid, the attempt is
        left unchanged.
        """
        points = [attempt.trial.spec.point] if decision.values else decision.points
        for point in points:
            changed = self._changed_spec(attempt.trial, point, decision.values)
            if changed:
                attempt.spec = changed
                attempt.source = (donor.id, donor.name)
                attempt.change = Exploit(
                    donor=donor.id, step=donor.step, point=point, params=changed.params, config=changed.shown()
                )
                return

    def _changed_spec(self, trial: Candidate, point: Point, values: dict[str, Any] | None) -> TrialSpec | None:
        """Return the trial's spec at another point or with other values, or None if that is not valid."""
        return self._factory.build(trial.spec.cell, point, self._replicates.replicate_of(trial.spec), values=values)

    def _interrupted_exploit(self, trial: Candidate, reports: int) -> Decision:
        """Return the decision to repeat an exploit that ended before the trial had saved under its new values.

        The decision is empty if there was no such exploit, or if the donor's checkpoint is gone.
        """
        for change in trial.record.changes:
            if change["reports"] != reports:
                continue
            for checkpoint in self._history.trials[change["donor"]].checkpoints.values():
                if checkpoint.resumable and checkpoint.step == change["step"]:
                    values = self._scheduler_options.values_at(checkpoint.step)
                    return Decision(trial=trial, donor=checkpoint, points=(change["point"],), values=values or None)
        return Decision()
