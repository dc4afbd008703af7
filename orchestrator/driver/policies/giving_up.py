"""Decides when so many trials have failed that the whole sweep ends."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.core.config import did_you_mean
from orchestrator.core.evaluation import HOW_TO_SAVE
from orchestrator.core.messages import AttemptEnded, Failed
from orchestrator.core.records import Report, State
from orchestrator.core.scoring.objective import any_has_objectives
from orchestrator.core.trial_record import TrialRecord
from orchestrator.spec.settings import Limits

MAX_UNSCORED = 2  # trials that never give the objective, while no other has. One alone may be an odd point


def counts_as_new_failure(is_retry: bool, completed_trials: int) -> bool:
    """Tell whether a failure adds to the streak of failures that ends a sweep.

    A rerun retries all old failures first, which puts them in a row. They say nothing new once a trial has completed.
    """
    return not is_retry or completed_trials == 0


def failed_for_lack_of_objective(error: Failed | None, message: AttemptEnded) -> bool:
    """Tell whether a failed attempt ran well, and only never gave its objective."""
    if error:
        return error.unscored
    return not message.lost


def reason_for_lack_of_weights(trials: Sequence[TrialRecord], limits: Limits) -> str | None:
    """Return why a sweep with evaluations must end, if so many of its trials have completed and none saves weights."""
    completed = sum(trial.state == "completed" for trial in trials)
    if completed < limits.failures or any(trial.could_save for trial in trials):
        return None
    return (
        f"Giving up, since {completed} trials have completed and none has saved weights for `evaluate`. {HOW_TO_SAVE}"
    )


def reason_for_lack_of_constraint(trials: Sequence[TrialRecord], metric: str, limits: Limits) -> str | None:
    """Return why a sweep must end, if so many of its trials have completed and none has given a constraint's metric."""
    completed = [trial for trial in trials if trial.state == "completed"]
    if len(completed) < limits.failures:
        return None
    known: set[str] = set()
    for trial in completed:
        known.update(trial.last_logged, *(report.metrics for report in trial.reports))
        if metric in known:
            return None
    hint = did_you_mean(metric, known)
    return f"Giving up, since no trial has given {metric}, which objective.constraints names.{hint}"


@dataclass
class FailureCounter:
    """The failures of one run, as far as they bear on giving up."""

    streak: int = 0  # failed trials since the last one that ended in another way
    unscored: int = 0  # trials that failed for lack of the objective

    def count(self, state: State, *, is_retry: bool, completed_trials: int, lacked_objective: bool) -> None:
        """Take in the state with which an attempt has ended. A pause neither adds to the streak nor breaks it."""
        if state == "failed":
            if counts_as_new_failure(is_retry, completed_trials):
                self.streak += 1
            if lacked_objective and not is_retry:
                self.unscored += 1
        elif state != "paused":
            self.streak = 0

    def reason_to_give_up(self, limits: Limits, objectives: Sequence[str], reports: Iterable[Report]) -> str | None:
        """Return why the sweep must end after its latest failure, or None if it goes on.

        `reports` are those of all trials. They are read only if several trials have lacked the objective.
        """
        if self.streak >= limits.failures:
            return f"Giving up after {self.streak} failed trials in a row."
        user_set_the_limit = "failures" in limits.model_fields_set
        if self.unscored < MAX_UNSCORED or user_set_the_limit or any_has_objectives(reports, objectives):
            return None
        return f"Giving up, since no trial has given {objectives[0]}. To try more, set limits.failures."
