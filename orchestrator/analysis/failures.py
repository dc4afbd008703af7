"""Groups the trials that failed or diverged by their cause."""

from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.sweep_analysis import Analysis
from orchestrator.core.error_text import error_signature, error_summary
from orchestrator.core.records import State
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import exact_json

BAD_STATES: tuple[State, ...] = ("failed", "diverged")


@dataclass(kw_only=True)
class FailureGroup:
    """The trials that ended in the same state, with the same kind of error."""

    state: State
    message: str  # a summary of the first trial's error
    trials: list[TrialRecord]
    common: dict[str, Any]  # the values that all of these trials have, and no completed trial has


def failure_groups(analysis: Analysis) -> list[FailureGroup]:
    """Return the failed and the diverged trials grouped by cause, the most frequent cause first.

    Each group names its suspects in `common`: the values of varied keys that all its trials have, and that no completed
    trial has.
    """
    records = analysis.outcome.records
    trials_by_cause: dict[tuple[State, str], list[TrialRecord]] = {}
    for record in records:
        if record.state in BAD_STATES:
            cause = (record.state, error_signature(record.error or ""))
            trials_by_cause.setdefault(cause, []).append(record)
    if not trials_by_cause:
        return []

    completed = [record for record in records if record.state == "completed"]
    working_values = {(key, exact_json(value)) for record in completed for key, value in record.params.items()}
    groups = []
    for trials in sorted(trials_by_cause.values(), key=len, reverse=True):
        suspects = {
            key: value
            for key, value in _shared_values(trials).items()
            if key in analysis.varied_keys and (key, exact_json(value)) not in working_values
        }
        first = trials[0]
        groups.append(
            FailureGroup(state=first.state, message=error_summary(first.error), trials=trials, common=suspects)
        )
    return groups


def _shared_values(trials: list[TrialRecord]) -> dict[str, Any]:
    """Return the params that have the same value in all these trials."""
    return {
        key: value
        for key, value in trials[0].params.items()
        if all(exact_json(trial.params.get(key)) == exact_json(value) for trial in trials)
    }
