"""Lets `asha` and `median` judge a trial against the rivals that it would have had in an empty store.

After a change of the objective or of the scheduler, and when stale trials run again, the store has curves that a fresh
run would not have yet: those of later trials, and the ends of trials that it would have pruned. Judged against those, a
trial could be pruned that a fresh run lets win.
"""

from dataclasses import replace

from orchestrator.core.history import History
from orchestrator.core.messages import Action
from orchestrator.core.records import Report, Run
from orchestrator.core.scoring.objective import Objective, diverged_metric, scoring_rules
from orchestrator.search.candidate import Candidate
from orchestrator.search.schedulers.base import Scheduler


def needs_judging_anew(history: History) -> bool:
    """Tell whether the sweep has ever run under another objective or scheduler, or has run stale trials again."""
    rules = [_pruning_rules(run) for run in history.runs]
    have_rules_changed = any(earlier != rules[-1] for earlier in rules)
    return have_rules_changed or any(trial.archived_sweeps for trial in history.trials.values())


def _pruning_rules(run: Run) -> tuple[object, object]:
    objectives = [Objective.from_stored(objective) for objective in run.objective]
    return scoring_rules(objectives), run.spec.get("scheduler")


class JudgedInOrder(Scheduler):
    """Shows the trials to a scheduler that never pauses, in the order in which they first joined the sweep.

    That scheduler learns of a trial only once it, or a later one, is about to run. It then judges the trial's stored
    reports one by one, and never sees those after the one at which it would have stopped the trial. To that end it is
    given a "stand-in" for each trial, whose curve may end early.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(
            options=scheduler.options,
            seed=scheduler.seed,
            end=scheduler.end,
            size=scheduler.size,
            cells=scheduler.cells,
        )
        self._scheduler = scheduler
        self._stand_ins: dict[Candidate, Candidate] = {}  # for the first so many of `trials`
        self._stopped: set[Candidate] = set()  # at one of their stored reports

    def observe(self, trial: Candidate) -> None:
        super().observe(trial)
        if trial in self._stand_ins:
            self._scheduler.observe(self._stand_ins[trial])

    def reconsider(self) -> None:
        super().reconsider()
        self._scheduler.reconsider()

    def rules_out(self, trial: Candidate) -> bool:
        self._replay_up_to(trial)
        return trial in self._stopped

    def judge(self, trial: Candidate, report: Report) -> Action:
        if self.rules_out(trial):
            return Action.STOP
        stand_in = self._stand_ins[trial]
        stand_in.refresh(report)
        self._scheduler.observe(stand_in)
        return self._scheduler.judge(stand_in, report)

    def _replay_up_to(self, trial: Candidate) -> None:
        """Show the scheduler this trial and all earlier ones, as far as it does not know them yet."""
        while trial not in self._stand_ins:
            self._replay(self.trials[len(self._stand_ins)])

    def _replay(self, trial: Candidate) -> None:
        """Have the scheduler judge a trial's stored reports. If it passes them all, its stand-in follows it on."""
        record_so_far = replace(trial.record, state="running", reports=[])
        stand_in = Candidate(record=record_so_far, spec=trial.spec, objective=trial.objective)
        stand_in.run_lengths = self._scheduler.run_lengths
        self._stand_ins[trial] = stand_in
        self._scheduler.add(stand_in, notes=[])
        for report in trial.record.reports:
            if diverged_metric(report.metrics, [trial.objective.metric]) is not None:
                return
            record_so_far.reports.append(report)
            self._scheduler.observe(stand_in)
            # As in a run, a trial that failed further on is not pruned at a report that it had been allowed to pass.
            is_judged = trial.objective.metric in report.metrics and report.progress > trial.record.failed_at
            if is_judged and self._scheduler.judge(stand_in, report) is Action.STOP:
                self._stopped.add(trial)
                return
        stand_in.record = trial.record
        self._scheduler.observe(stand_in)
