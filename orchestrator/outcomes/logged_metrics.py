"""The metrics that trials have logged, as one table."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.records import Log
from orchestrator.store import metrics
from orchestrator.store.migrations import format1
from orchestrator.store.sweeps import SweepStore

if TYPE_CHECKING:
    import pandas

SHOWN = ["id", "step", "metric", "value", "time"]
TRIES = 3  # a running sweep merges its files


def frame(store: SweepStore, trials: Sequence[str], names: Collection[str] | None) -> "pandas.DataFrame":
    import pandas

    history, frames = _history(store, trials), []
    for trial in trials:
        for left in reversed(range(TRIES)):
            try:
                frames.append(_of_trial(store, history, trial, names))
                break
            except StoreDamaged:
                if not left:
                    raise
                history = _history(store, trials)
    return pandas.concat(frames or [metrics.as_table("", []).select(SHOWN).to_pandas()], ignore_index=True)


def _history(store: SweepStore, trials: Collection[str]) -> History:
    """A sweep in format 1 has the values among its records."""
    history, wanted = (reader := store.reader()).read(), set(trials)
    if reader.is_old:
        for record in format1.Reader(store.ledger, reader.names).apply_to(history := History()):
            if isinstance(record, Log) and record.id not in wanted:
                history.trials[record.id].logs.clear()
    return history


def _of_trial(store: SweepStore, history: History, name: str, names: Collection[str] | None) -> "pandas.DataFrame":
    import pyarrow
    import pyarrow.compute

    trial = history.trials[name]
    tables = [metrics.as_table(name, [])]
    for table in store.metrics.tables(trial, trial.void_logs):
        wanted = pyarrow.array(list(names or ()), pyarrow.string())
        tables.append(table if names is None else table.filter(pyarrow.compute.is_in(table["metric"], wanted)))
    rows = pyarrow.concat_tables(tables).to_pandas()
    if trial.starts > 1:
        rows = rows[rows["attempt"] == rows.groupby(["metric", "step"])["attempt"].transform("max")]
    return rows[SHOWN]
