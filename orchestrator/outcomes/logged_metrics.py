"""Reads the metrics that trials have logged into one table."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.records import Log
from orchestrator.core.trial_record import TrialRecord
from orchestrator.store import metrics
from orchestrator.store.migrations import format1
from orchestrator.store.sweeps import SweepStore

if TYPE_CHECKING:
    import pandas

COLUMNS = ["id", "step", "metric", "value", "time"]
READ_ATTEMPTS = 3


def frame(store: SweepStore, trial_ids: Sequence[str], metric_names: Collection[str] | None) -> "pandas.DataFrame":
    """Return the logged values of these trials, for the named metrics, or for all if `metric_names` is None.

    A running sweep merges its metrics files, so one may vanish while it is read. The ledger is then read again, to
    learn of the merged file. StoreDamaged is raised only after READ_ATTEMPTS tries.
    """
    import pandas

    history = _read_history(store, trial_ids)
    frames = []
    for trial_id in trial_ids:
        for attempt in range(1, READ_ATTEMPTS + 1):
            try:
                frames.append(_trial_frame(store, history.trials[trial_id], metric_names))
                break
            except StoreDamaged:
                if attempt == READ_ATTEMPTS:
                    raise
                history = _read_history(store, trial_ids)
    if not frames:
        frames.append(metrics.as_table("", []).select(COLUMNS).to_pandas())
    return pandas.concat(frames, ignore_index=True)


def _read_history(store: SweepStore, trial_ids: Collection[str]) -> History:
    """Read the ledger, with all that is needed to find the logged values of these trials.

    A ledger in the older format 1 holds the logged values among its records, and not in metrics files. It is read a
    second time to collect them, and those of other trials are dropped at once to save memory.
    """
    reader = store.reader()
    history = reader.read()
    if not reader.is_format1:
        return history
    wanted_ids = set(trial_ids)
    history_with_logs = History()
    for record in format1.Reader(store.ledger, reader.names).apply_to(history_with_logs):
        if isinstance(record, Log) and record.id not in wanted_ids:
            history_with_logs.trials[record.id].logs.clear()
    return history_with_logs


def _trial_frame(store: SweepStore, trial: TrialRecord, metric_names: Collection[str] | None) -> "pandas.DataFrame":
    """Return one trial's logged values. Where a step was repeated after a resume, only the later attempt counts."""
    import pyarrow
    import pyarrow.compute

    wanted_names = pyarrow.array(list(metric_names or ()), pyarrow.string())
    tables = [metrics.as_table(trial.id, [])]  # this gives the columns, also to a trial that logged nothing
    # `void_logs` is the number of the last record that discarded the trial's logs, so only later ones are read.
    for table in store.metrics.tables(trial, trial.void_logs):
        if metric_names is None:
            tables.append(table)
        else:
            tables.append(table.filter(pyarrow.compute.is_in(table["metric"], wanted_names)))
    rows = pyarrow.concat_tables(tables).to_pandas()
    if trial.starts > 1:
        latest_attempt = rows.groupby(["metric", "step"])["attempt"].transform("max")
        rows = rows[rows["attempt"] == latest_attempt]
    return rows[COLUMNS]
