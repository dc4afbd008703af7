"""Finds the weights that only `sweep delete` may remove: those that a finished run kept, or that another sweep needs.

A trial's "weights" are those of its checkpoints that go with a report. Its other checkpoints are only there to resume
or to branch from, and are not protected. All this is derived from the ledgers, so it holds for stores of every format.
"""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.core.history import History
from orchestrator.core.records import Run
from orchestrator.core.scoring.objective import Objective
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.needed_weights import NeededWeights
from orchestrator.search.kept_weights import chosen_weights, stored_weights
from orchestrator.search.retention import CheckpointKey
from orchestrator.store.sweeps import SweepStore, attempt_of


class _FinishedRun(NamedTuple):
    """When a run finished, and how it chose each trial's weights."""

    end_time: float
    save: str
    objectives: list[Objective]


def protected_weights(store: SweepStore, history: History) -> set[CheckpointKey]:
    """Return the sweep's checkpoints that no run may delete.

    The store's other sweeps are read only if this one has weights that no finished run has kept, as after a kill.
    """
    finished_runs = list(_finished_runs(history.runs))
    protected: set[CheckpointKey] = set()
    unprotected: list[CheckpointKey] = []
    for record in history.trials.values():
        kept = _kept_by_finished_runs(record, finished_runs)
        protected.update((record.id, name) for name in kept)
        unprotected += [(record.id, name) for name in stored_weights(record) if name not in kept]
    if unprotected:
        needed = NeededWeights(store, history)
        protected.update(key for key in unprotected if needed.sweep_that_needs(store.name, *key))
    return protected


def _finished_runs(runs: list[Run]) -> Iterator[_FinishedRun]:
    for run in runs:
        if run.end and run.end.state == "finished":
            save = run.spec.get("checkpoints", {}).get("save", "best")
            objectives = [Objective.from_stored(objective) for objective in run.objective]
            yield _FinishedRun(end_time=run.end.time, save=save, objectives=objectives)


def _kept_by_finished_runs(record: TrialRecord, finished_runs: list[_FinishedRun]) -> set[str]:
    """Return the trial's weights that existed when a run finished.

    A fork point may go with a report and still have been kept only for other trials to start from. So it counts only
    if a finished run's `checkpoints.save` chose it.
    """
    weights = stored_weights(record)
    kept: set[str] = set()
    for run in reversed(finished_runs):
        existing = [name for name in weights if _attempt_start(record, name) <= run.end_time]
        if kept.issuperset(existing):  # and earlier runs had no others
            break
        kept.update(name for name in existing if not record.checkpoints[name].fork)
        kept.update(chosen_weights(record, existing, run.save, run.objectives))
    return kept


def _attempt_start(record: TrialRecord, checkpoint: str) -> float:
    """Return when the attempt began that saved a checkpoint, or 0 if that is unknown. No attempt outlasts its run."""
    attempt = attempt_of(checkpoint)
    return record.spans[attempt - 1].start if 0 < attempt <= len(record.spans) else 0.0
