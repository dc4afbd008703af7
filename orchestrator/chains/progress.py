"""Tells whether a sweep of a chain has finished, so that those after it may use its winner."""

from orchestrator.core.formatting import format_count
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.sweep_outcome import SweepOutcome
from orchestrator.search.stored_searches import StoredSearches
from orchestrator.search.stored_trials import expected_total, is_done
from orchestrator.spec.sweep import Spec


def is_complete(spec: Spec, outcome: SweepOutcome) -> bool:
    """Tell whether the store has all the trials that the spec asks for, and each has ended or failed."""
    records = outcome.records
    has_all_trials = len(records) >= expected_total(spec, records, _searches(spec, outcome))
    return has_all_trials and _count_ended(spec, records) == len(records)


def why_unfinished(spec: Spec, outcome: SweepOutcome) -> str:
    """Say what a sweep still lacks, to continue "NAME is unfinished: ...", or return "" if it has finished."""
    if spec.provisional:
        return "it waits for the sweeps that it needs"
    records = outcome.records
    if is_complete(spec, outcome) or _has_finished_early(spec, outcome):
        return ""
    searches = _searches(spec, outcome)
    if searches.is_open:
        return f"its search has not stopped yet, after {format_count(len(records), 'trial')}"
    total = max(expected_total(spec, records, searches), len(records))
    return f"{_count_ended(spec, records):,} of its {format_count(total, 'trial')} have ended"


def _has_finished_early(spec: Spec, outcome: SweepOutcome) -> bool:
    """Tell whether the latest run, of this same spec, finished below its total: at its target or with no point left."""
    if not outcome.records or not outcome.history.runs:
        return False
    run = outcome.history.runs[-1]
    if not run.end or run.end.state != "finished":
        return False
    has_same_trials = set(run.trials) == {record.id for record in outcome.records}
    return run.spec == outcome.spec and run.total == spec.total and has_same_trials


def _searches(spec: Spec, outcome: SweepOutcome) -> StoredSearches:
    return StoredSearches(spec, outcome.history, outcome.planned.values())


def _count_ended(spec: Spec, records: list[TrialRecord]) -> int:
    return sum(1 for record in records if is_done(record, spec.settings) or record.state == "failed")
