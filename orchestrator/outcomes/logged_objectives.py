"""Finds the results that lack the present objective only because a program's output was read in another way.

Of all that a script prints, only the lines with the objective become reports, and the rest is logged. So a metric on a
line of its own is in no report until the script runs with that metric as its objective.
"""

from collections.abc import Sequence

from orchestrator.core.scoring.objective import Objective
from orchestrator.core.series import row_of, wanted_series
from orchestrator.core.trial_record import TrialRecord
from orchestrator.store.sweeps import SweepStore


def needs_new_reading(record: TrialRecord, metrics: Sequence[str], store: SweepStore) -> bool:
    """Tell whether a script's finished trial has no report of these objectives, although it gave each of them.

    That is not so for a misspelled objective, for which running the trial again would gain nothing.
    """
    lacks_objective = record.ledger_status.state == "completed" and record.state == "failed"
    if not lacks_objective or record.series.keys() >= set(metrics):
        return False
    given = {name for report in record.reports for name in report.metrics}
    for table in store.metrics.tables(record):
        given.update(table["metric"].unique().to_pylist())
    return given.issuperset(metrics)


def needs_other_series(record: TrialRecord, objectives: Sequence[Objective]) -> bool:
    """Tell whether a trial may have the series that now counts, but must run again to give that one's values."""
    for objective in objectives:
        choice = record.series.get(objective.metric)
        if not choice:
            continue
        wanted = wanted_series(choice, objective.series)
        row = row_of(choice, wanted)
        is_out_of_reach = not row["is_stored"] if row else not choice["has_ended"]
        # A trial that another one has outranked is not stale. It has failed, and is tried again as such.
        has_spec_changed = bool(objective.series) or not choice["evident"] or row is not None
        if wanted != choice["counted"] and is_out_of_reach and has_spec_changed:
            return True
    return False
