"""Decides what a trial does after a report."""

from orchestrator.core.messages import Action
from orchestrator.core.records import Report
from orchestrator.core.scoring.objective import constraints_of
from orchestrator.search.budget.policy import Budget
from orchestrator.search.candidate import Candidate
from orchestrator.search.feasible_rivals import FeasibleRivals
from orchestrator.search.layout import Layout
from orchestrator.search.schedulers.base import Scheduler
from orchestrator.search.target import TargetWatch
from orchestrator.spec.settings import Settings


class ReportJudge:
    """Passes reports on to the schedulers, and spares the trials that a scheduler must not stop."""

    def __init__(self, settings: Settings, layout: Layout, budget: Budget, target: TargetWatch) -> None:
        self._scheduler_kind = settings.scheduler.kind
        self._is_scheduler_written = settings.scheduler.is_written
        self._with_several_reports: set[Candidate] = set()
        self._layout = layout
        self._budget = budget
        self._target = target
        self._feasible_rivals: dict[Scheduler, FeasibleRivals] = {}
        if constraints_of(settings.objective) and self._scheduler_kind.prunes:
            self._feasible_rivals = {scope.scheduler: FeasibleRivals(settings.objective) for scope in layout.scopes}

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
        self._count_reports(trial)
        if self._feasible_rivals:
            rivals = self._feasible_rivals[scheduler]
            rivals.note_report(trial, report)
            if not rivals.are_ahead_of(trial):
                return Action.CONTINUE
        if self._is_spared(trial, report) or self._layout.cells[trial.spec.cell].scope.active_guide:
            return Action.CONTINUE
        return scheduler.judge(trial, report)

    def note_state(self, trial: Candidate) -> None:
        """Take in a trial that has joined the sweep or has left its slot."""
        self._count_reports(trial)
        if self._feasible_rivals and not trial.repeat:
            self._feasible_rivals[self._layout.scheduler(trial)].note_state(trial)

    def _count_reports(self, trial: Candidate) -> None:
        if len(trial.progress) > 1:
            self._with_several_reports.add(trial)
        else:
            self._with_several_reports.discard(trial)

    def _may_report_only_once(self, trial: Candidate) -> bool:
        """Tell whether the user's code may give its objective only at its end, since no trial has given it twice.

        Stopping such a trial saves nothing, and keeps it from saving its model and from being repeated.
        """
        return not trial.spec.recipe.knows_run_length and not self._with_several_reports

    def _is_spared(self, trial: Candidate, report: Report) -> bool:
        """Tell whether the trial goes on at this report, whatever its scheduler would say."""
        if not self._is_scheduler_written and self._may_report_only_once(trial):
            return True
        # A prior's centre and neighbours differ in their rates, which rank otherwise early on than at the end.
        is_prior_start = trial.spec.point in self._layout.cells[trial.spec.cell].planned.prior_starts
        if is_prior_start and self._scheduler_kind.prunes:
            return True
        # A retried trial was allowed this far before it failed, so rivals that came since must not get it pruned here.
        has_passed_before = report.progress <= trial.record.failed_at and not self._scheduler_kind.mutates
        budget_wants_it_finished = trial is self._budget.chosen and self._scheduler_kind.prunes
        return has_passed_before or budget_wants_it_finished or trial is self._target.on_target
