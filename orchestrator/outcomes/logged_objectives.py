"""Finds the results that lack the present objective only because a program's output was read for another one.

Of all that a script prints, only the lines with the objective become reports, and the rest is logged. So a metric on a
line of its own is in no report until the script runs with that metric as its objective.
"""

from collections.abc import Sequence

from orchestrator.core.trial_record import TrialRecord
from orchestrator.store.sweeps import SweepStore


def needs_new_reading(record: TrialRecord, metrics: Sequence[str], store: SweepStore) -> bool:
    """Tell whether a script's finished trial has no report of these objectives, although it gave each of them.

    That is not so for a misspelled objective, for which running the trial again would gain nothing.
    """
    lacks_objective = record.ledger_status.state == "completed" and record.state == "failed"
    if not lacks_objective:
        return False
    given = {name for report in record.reports for name in report.metrics}
    for table in store.metrics.tables(record):
        given.update(table["metric"].unique().to_pylist())
    return given.issuperset(metrics)
