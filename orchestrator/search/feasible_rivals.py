"""Keeps a scheduler from stopping a trial for the sake of rivals that break `objective.constraints`."""

from collections.abc import Sequence

from orchestrator.core.records import Report
from orchestrator.core.scoring.objective import Objective, constraints_of
from orchestrator.core.scoring.standing import score_trial
from orchestrator.search.candidate import Candidate

MAX_RIVALS = 50  # the latest ones are kept, which bounds the cost of a report


class FeasibleRivals:
    """The trials of one scheduler that are known to meet the constraints."""

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self._objectives = objectives
        self._constraints = constraints_of(objectives)
        self._rivals: dict[Candidate, None] = {}  # an ordered set

    def note_report(self, trial: Candidate, report: Report) -> None:
        """Take in a running trial's latest report, which may or may not hold the constraints' metrics."""
        values = report.metrics
        meets_all = all(name in values and not bounds.violation(values[name]) for name, bounds in self._constraints)
        self._note(trial, meets_all)

    def note_state(self, trial: Candidate) -> None:
        """Take in a trial that does not run."""
        trial.refresh()
        self._note(trial, score_trial(trial.record, self._objectives).may_win)

    def _note(self, trial: Candidate, is_feasible: bool) -> None:
        self._rivals.pop(trial, None)
        if is_feasible:
            self._rivals[trial] = None
        if len(self._rivals) > MAX_RIVALS:
            del self._rivals[next(iter(self._rivals))]

    def are_ahead_of(self, trial: Candidate) -> bool:
        """Tell whether at least half of the rivals that came as far as this trial, and at least one, were better."""
        losses = [rival.loss_at(trial.reached) for rival in self._rivals if rival is not trial]
        known = [loss for loss in losses if loss is not None]
        ahead = sum(loss < trial.running_losses[-1] for loss in known)
        return ahead > 0 and 2 * ahead >= len(known)
