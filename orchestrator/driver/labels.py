"""Tells the workers which of a trial's values set it apart from the others, so that they can name it by those."""

from orchestrator.core.assignment import Assignment
from orchestrator.core.history import History
from orchestrator.search.attempt import Attempt
from orchestrator.tracking import naming


class Labels:
    """Knows the keys in which the trials of the latest run differ. An update of the spec begins a new run."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._runs_seen = 0
        self._varied_keys: list[str] = []

    def add(self, attempt: Attempt, assignment: Assignment) -> None:
        """Fill in the `varied_values` of an attempt's assignment."""
        runs = self._history.runs
        if len(runs) != self._runs_seen:
            self._runs_seen = len(runs)
            self._varied_keys = naming.varied_keys(runs[-1])
        params = attempt.evaluation.params if attempt.evaluation else attempt.spec.params
        assignment.varied_values = naming.varied_values(attempt.trial.record, params, self._varied_keys)
