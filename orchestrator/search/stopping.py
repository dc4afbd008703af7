"""Decides when the open-ended search of a cell stops, and whether a stop that the ledger holds still stands.

A search is "open-ended" if the spec does not write `search.trials`. It stops once the gain still to be expected is
within the tolerance, or once it has had the compute of SEARCH_RUNS whole runs.
"""

from collections.abc import Sequence

from orchestrator.core.history import History
from orchestrator.core.records import SearchStop, StopReason
from orchestrator.core.scoring.objective import scoring_rules
from orchestrator.core.scoring.tolerance import in_units
from orchestrator.core.trial_record import TrialRecord
from orchestrator.core.values import digest
from orchestrator.search.candidate import SLACK
from orchestrator.search.outlook import Outlook
from orchestrator.spec import writing
from orchestrator.spec.methods import SEARCH_RUNS
from orchestrator.spec.space import Cell
from orchestrator.spec.sweep import Spec

STOP_NOTE = "stop"  # the name of a stop among the notes of its cell's first trial
STATES_WITHOUT_RESULT = ("pending", "running", "failed")


def reason_to_stop(outlook: Outlook, tolerance: float | str | None) -> StopReason | None:
    """Return why a search with this outlook stops, or None if it goes on. `tolerance` is `search.tolerance`."""
    if outlook.expected_gain is not None and outlook.expected_gain <= tolerance_in_units(outlook, tolerance):
        return "tolerance"
    return "compute" if outlook.spent_runs >= SEARCH_RUNS * SLACK else None


def tolerance_in_units(outlook: Outlook, tolerance: float | str | None) -> float:
    """Return the gain that is not worth more compute. Without `search.tolerance`, that is the noise of a score."""
    return outlook.noise if tolerance is None else in_units(tolerance, outlook.best_loss or 0.0)


def new_stop(spec: Spec, cell: Cell, trials: Sequence[TrialRecord], outlook: Outlook, reason: StopReason) -> SearchStop:
    """Return the record of a cell's stop. `trials` are the first trials of its configurations, in their order."""
    return SearchStop(
        trial=trials[0].id,
        reason=reason,
        spent_runs=float(outlook.spent_runs),
        best_loss=None if outlook.best_loss is None else float(outlook.best_loss),
        expected_gain=None if outlook.expected_gain is None else float(outlook.expected_gain),
        noise=float(outlook.noise),
        tolerance=float(tolerance_in_units(outlook, spec.settings.search.tolerance)),
        basis=_basis(spec, cell, trials),
    )


def standing_stop(spec: Spec, history: History, cell: Cell, trials: Sequence[TrialRecord]) -> SearchStop | None:
    """Return a cell's stored stop, under the spec's present tolerance, or None if it has none that still stands.

    The stored outlook counts for as long as all that it rested on is unchanged. It is not worked out again, since the
    trials that were paused then have been pruned since. No tolerance lifts a stop for compute.
    """
    if not spec.settings.is_open_ended or not trials:
        return None
    stops = [note[STOP_NOTE] for note in history.notes.get(trials[0].id, ()) if STOP_NOTE in note]
    if not stops or stops[-1]["basis"] != _basis(spec, cell, trials):
        return None
    stored = stops[-1]
    outlook = outlook_at(stored)
    reason = reason_to_stop(outlook, spec.settings.search.tolerance)
    if reason is None and stored["reason"] != "compute":
        return None
    return new_stop(spec, cell, trials, outlook, reason or "compute")


def outlook_at(stop: SearchStop) -> Outlook:
    """Return the outlook that a search had when it stopped."""
    return Outlook(
        spent_runs=stop["spent_runs"],
        best_loss=stop["best_loss"],
        expected_gain=stop["expected_gain"],
        noise=stop["noise"],
    )


def _basis(spec: Spec, cell: Cell, trials: Sequence[TrialRecord]) -> str:
    """Return a digest of what a stop rests on: the objective, the searched axes and the cell's results.

    A stale trial keeps its id when it runs again, so each trial counts with how often it has been replaced.
    """
    axes = {name: writing.form(axis) for name, axis in cell.dimensions().items()}
    conditions = [condition.value for condition in spec.document.where]
    results = sorted(
        (trial.id, len(trial.archived_sweeps)) for trial in trials if trial.state not in STATES_WITHOUT_RESULT
    )
    return digest([scoring_rules(spec.settings.objective), axes, conditions, results])
