"""Decides what a trial does after a report."""

from orchestrator.core.messages import Action
from orchestrator.core.records import Report
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.layout import Layout
from orchestrator.search.target import TargetWatch
from orchestrator.spec.settings import Settings


class ReportJudge:
    """Passes reports on to the schedulers, and spares the trials that a scheduler must not stop."""

    def __init__(self, settings: Settings, layout: Layout, budget: Budget, target: TargetWatch) -> None:
        self._scheduler_kind = settings.scheduler.kind
        self._layout = layout
        self._budget = budget
        self._target = target

    def judge(self, trial: Candidate, report: Report) -> Action:
        """Return whether the trial continues, pauses or stops at a report that is not in its record yet.

        This also adds the report to the trial's curve for its scheduler, and checks it against the target.
        """
        self._target.note_report(trial, report)
        if trial.repeat or not self._scheduler_kind.judges:
            return Action.CONTINUE
        scheduler = self._layout.scheduler(trial)
        trial.refresh(report)
        scheduler.observe(trial)
        if self._is_spared(trial, report):
            return Action.CONTINUE
        return scheduler.judge(trial, report)

    def _is_spared(self, trial: Candidate, report: Report) -> bool:
        """Tell whether the trial goes on at this report, whatever its scheduler would say."""
        # A retried trial was allowed this far before it failed, so rivals that came since must not get it pruned here.
        has_passed_before = report.progress <= trial.record.failed_at and not self._scheduler_kind.mutates
        budget_wants_it_finished = trial is self._budget.chosen and self._scheduler_kind.prunes
        return has_passed_before or budget_wants_it_finished or trial is self._target.on_target
