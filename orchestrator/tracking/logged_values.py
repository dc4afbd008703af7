"""Sends the trials' logged values: the frequent metrics, such as each step's loss, that are not reports.

There may be millions, so the trials take turns, for about SECONDS_PER_PASS in each of the follower's passes.
"""

import time

from orchestrator.core.errors import StoreDamaged
from orchestrator.core.trial_record import ENDED, TrialRecord
from orchestrator.tracking.adapter import Point, Refused, SyncNote, TrackedRun
from orchestrator.tracking.points import PointFeed, count_logged_after
from orchestrator.tracking.tracked_sweep import TrackedSweep, logs_synced, run_key

SECONDS_PER_PASS = 3.0


class LogBacklog:
    """The trials whose runs may lack logged values."""

    def __init__(self, sweep: TrackedSweep) -> None:
        self._sweep = sweep
        self._queue: dict[str, None] = {}  # the trials' ids, in the order of their turns

    def add(self, trial: TrialRecord) -> None:
        """Give a trial that has changed a turn, unless it is waiting for one already."""
        self._queue[trial.id] = None

    def push_some(self) -> int:
        """Send logged values until the time for one pass is up. Return about how many are still to go."""
        sweep = self._sweep
        deadline = time.monotonic() + SECONDS_PER_PASS
        for trial_id in list(self._queue):
            if time.monotonic() > deadline:
                break
            del self._queue[trial_id]
            trial = sweep.history.trials[trial_id]
            key = run_key(trial)
            if key not in sweep.runs or (key, "run") in sweep.refused or (key, "logs") in sweep.refused:
                continue
            with sweep.tolerating_refusal(trial, "logs"):
                if not self._push_trial(trial, deadline):
                    self.add(trial)
        return self._count_unsent()

    def _count_unsent(self) -> int:
        """Return about how many values wait. A trial that has logs and waits for a turn counts for at least one."""
        total = 0
        for trial_id in self._queue:
            trial = self._sweep.history.trials[trial_id]
            run = self._sweep.runs.get(run_key(trial))
            if run and _has_logs(trial):
                total += max(count_logged_after(trial, logs_synced(run)), 1)
        return total

    def _push_trial(self, trial: TrialRecord, deadline: float) -> bool:
        """Send a trial's logged values until the deadline. Return whether all of them have been sent."""
        sweep = self._sweep
        key = run_key(trial)
        run = sweep.runs[key]
        has_ended = trial.state in (*ENDED, "failed")
        # Under `max_points`, which the note keeps as "most", a run gets at most half of that many points while its
        # trial runs. It is filled up with the rest once, when the trial has ended.
        must_fill = has_ended and bool(run.synced.get("most")) and "filled" not in run.synced and _has_logs(trial)
        try:
            if must_fill or count_logged_after(trial, logs_synced(run)):
                feed = sweep.feed(key)
                if not self._send_new_logs(trial, run, feed, deadline):
                    return False
                if must_fill:
                    for points in feed.remaining_points(trial):
                        self._send(run, points, note_changes={})
                    self._send(run, [], note_changes={"filled": trial.count})
        except StoreDamaged:
            # A metrics file could not be read. That is real damage only if the ledger still lists the same files.
            if sweep.store.reader().read().trials[trial.id].parts == trial.parts:
                raise
            return False  # the driver has merged that file meanwhile, so the trial gets another turn
        if has_ended:
            sweep.drop_feed(key)
        return True

    def _send_new_logs(self, trial: TrialRecord, run: TrackedRun, feed: PointFeed, deadline: float) -> bool:
        """Send batches of the values that the run lacks until the deadline. Return whether all have been sent."""
        feed.skip_reports(trial)
        for points, last_record in feed.logged_points(trial, after=logs_synced(run)):
            self._send(run, points, note_changes={"logs": max(last_record, logs_synced(run))})
            if time.monotonic() > deadline and last_record < _last_log_record(trial):
                return False
        return True

    def _send(self, run: TrackedRun, points: list[Point], note_changes: SyncNote) -> None:
        """Write points together with the change to the run's note that says so."""
        self._sweep.send_news()
        old_note = run.synced
        run.synced = old_note | note_changes
        try:
            self._sweep.adapter.write(run, points, params={}, tags={})
        except Refused:
            run.synced = old_note  # otherwise the run's next write would claim that these points have arrived
            raise


def _has_logs(trial: TrialRecord) -> bool:
    return bool(trial.parts or trial.logs)


def _last_log_record(trial: TrialRecord) -> int:
    """Return the number of the last record with logged values, of a trial that has some."""
    return trial.logs[-1].number if trial.logs else trial.parts[-1].last
