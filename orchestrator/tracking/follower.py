"""Follows one sweep's store into a tracker. It works out what is new, and an Adapter writes that.

Each run keeps a note of how many of its trial's records it holds, so a pass that was cut short, or an empty tracker,
needs no other state. Scores, states and reports go first, and logged values take what time is left.

An invocation is one call of `sweep run`. The ledger lists those as `history.runs`, which are not the tracker's runs.
A refresh runs a trial again, as after a change to its code, and moves its old results to an archived sweep.
"""

import dataclasses
import json
import platform
import time

from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking import naming, ownership
from orchestrator.tracking.adapter import PARENT_KEY, Adapter, Job, SendNews
from orchestrator.tracking.logged_values import LogBacklog
from orchestrator.tracking.parent_run import push_parent_run
from orchestrator.tracking.tracked_sweep import RunPart, TrackedSweep, run_key
from orchestrator.tracking.trial_run import push_trial_run

# The run ids are written to the store at most this often. Their file grows with the sweep.
SAVE_SECONDS = 2.0
SAVE_SECONDS_PER_RUN = 0.001


class Follower:
    """Brings a tracker up to date with a store, one pass at a time."""

    def __init__(self, store: SweepStore, adapter: Adapter, job: Job, send_news: SendNews) -> None:
        self.adapter = adapter
        self._store = store
        self._reader = store.reader()
        self._sweep = TrackedSweep(store, adapter, job, send_news)
        self._log_backlog = LogBacklog(self._sweep)
        self._uid = ""  # the sweep's uid in the tracker
        self._pushed_counts: dict[str, int] = {}  # by run key, how many records the trial had in the last pass
        self._archived_histories: dict[str, History] = {}
        self._invocations_in_parent = 0  # how many calls of `sweep run` the parent run has been written for
        self._parent_has_end = False  # whether the parent run was last written for a sweep that had ended
        self._scores_last = False  # whether the trials were last written with their last values as scores
        self._records_at_save = 0
        self._saved_at = 0.0

    @property
    def refused(self) -> set[tuple[str, RunPart]]:
        """The key and the part of each run that has been left out. A new follower tries those again."""
        return self._sweep.refused

    def push(self, last: bool) -> int:
        """Make one pass, and return about how many logged values are still to go. `last` says the sweep has ended."""
        sweep = self._sweep
        history = self._reader.read()
        sweep.history = history
        if not history.runs:
            return 0
        if not sweep.runs:
            self._open_runs()
        has_new_invocation = len(history.runs) != self._invocations_in_parent
        if has_new_invocation:  # the space or the objective may have changed, so every trial is looked at again
            self._pushed_counts = {}
            sweep.varied_keys = naming.varied_keys(sweep.latest_invocation)
        if history.scores_last != self._scores_last:  # every trial may have another score
            self._pushed_counts = {}
            self._scores_last = history.scores_last
        for trial in history.trials.values():
            key = run_key(trial)
            if self._pushed_counts.get(key) != trial.count:
                self._push_trial(trial)
                self._pushed_counts[key] = trial.count
        if has_new_invocation or last != self._parent_has_end:
            push_parent_run(sweep, last)
            self._invocations_in_parent = len(history.runs)
            self._parent_has_end = last

        backlog = self._log_backlog.push_some()
        self.adapter.flush()
        is_finished = last and not backlog
        if is_finished:
            self.adapter.close()
        if last or self._is_save_due():
            self._save_run_ids(is_up_to_date=is_finished and not sweep.refused)
        return backlog

    def _open_runs(self) -> None:
        """Find the sweep's runs in the tracker, and mark its parent run as written from this store."""
        sweep = self._sweep
        self._uid, sweep.runs = ownership.open_runs(self.adapter, self._store, sweep.history)
        origin = {"sweep.store": self._store.address, "sweep.host": platform.node()}
        self.adapter.write(sweep.runs[PARENT_KEY], points=[], params={}, tags=origin)

    def _push_trial(self, trial: TrialRecord) -> None:
        """Write a changed trial's present run, and the runs that it had before each refresh."""
        sweep = self._sweep
        with sweep.tolerating_refusal(trial, "run"):
            for refreshes, archived_sweep in enumerate(trial.archived_sweeps):
                old_key = run_key(trial, refreshes)
                is_marked_archived = old_key in sweep.runs and sweep.runs[old_key].synced.get("aside")
                if not is_marked_archived:
                    self._push_archived_trial(trial.id, old_key, archived_sweep)
            key = run_key(trial)
            if trial.starts and (key, "run") not in sweep.refused:
                push_trial_run(sweep, trial, key)
                self._log_backlog.add(trial)

    def _push_archived_trial(self, trial_id: str, key: str, archived_sweep: str) -> None:
        """Mark the run that a trial had before a refresh as stale, or discard it if its archived sweep is gone.

        A stale run keeps its curves, but loses its weights, and its scores become NaN so that it sorts last.
        """
        sweep = self._sweep
        if archived_sweep not in self._archived_histories:
            self._archived_histories[archived_sweep] = SweepStore(self._store.location, archived_sweep).history()
        archived = self._archived_histories[archived_sweep].trials.get(trial_id)
        if archived and archived.starts:
            # The trial's files have moved to the archived sweep. With none listed, none is sent, and the run's copies
            # of the weights are deleted. The count is raised so that even a run that has every record is written again.
            without_files = dataclasses.replace(archived, checkpoints={}, artifacts={}, count=archived.count + 1)
            push_trial_run(sweep, without_files, key, archived_sweep)
            sweep.drop_feed(key)
        elif key in sweep.runs:  # the archived sweep has been deleted
            sweep.discard_run(key)

    def _is_save_due(self) -> bool:
        """Tell whether the ledger has grown since the run ids were last saved, and that was long enough ago."""
        interval = SAVE_SECONDS + SAVE_SECONDS_PER_RUN * len(self._sweep.runs)
        return self._sweep.history.count > self._records_at_save and time.monotonic() - self._saved_at > interval

    def _save_run_ids(self, is_up_to_date: bool) -> None:
        """Write to the store where the runs are and what their ids are, which `SweepStore.tracked` reads.

        Only with `is_up_to_date` is the ledger's record count saved too, by which a later command knows that the
        tracker needs no writer.
        """
        sweep = self._sweep
        history = sweep.history
        self._records_at_save = history.count
        self._saved_at = time.monotonic()
        keys = {trial.id: run_key(trial) for trial in history.trials.values()}
        state = {
            "stamp": sweep.job.stamp,
            "records": history.count if is_up_to_date else None,
            **self.adapter.location(),
            "store": self._store.address,
            "host": platform.node(),
            "uid": self._uid,
            "parent": sweep.runs[PARENT_KEY].id,
            "runs": {trial_id: sweep.runs[key].id for trial_id, key in keys.items() if key in sweep.runs},
        }
        self._store.files.write(f"{self._store.name}/{self.adapter.name}.json", json.dumps(state).encode())
