"""Holds the state that the parts of a follower share: one sweep's history, and its runs in one tracker."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from orchestrator.core.errors import StoreDamaged
from orchestrator.core.history import History
from orchestrator.core.records import Run
from orchestrator.core.trial_record import TrialRecord
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Adapter, Job, Refused, SendNews, Status, TrackedRun
from orchestrator.tracking.points import PointFeed

# What a tracker may refuse: the whole run, its artifacts, its logged values, or a winner's model.
RunPart = Literal["run", "files", "logs", "model"]

STATUS_BY_STATE: dict[str, Status] = {
    "running": "RUNNING",
    "completed": "FINISHED",
    "finished": "FINISHED",
    "failed": "FAILED",
    "diverged": "FAILED",
}
MAX_REFUSAL_LENGTH = 400


def run_key(trial: TrialRecord, refreshes: int | None = None) -> str:
    """Return the key of a trial's present run, or of the run that it had after the given number of refreshes.

    A refresh runs a trial again after its code has changed, and gets a new run, since a tracker cannot forget a curve.
    The key is the trial's id, with `.N` appended after the Nth refresh.
    """
    if refreshes is None:
        refreshes = len(trial.archived_sweeps)
    return f"{trial.id}.{refreshes}" if refreshes else trial.id


def status_of(state: str) -> Status:
    """Return a tracker's status for the state of a trial or of a sweep. All others, such as pruned, are KILLED."""
    return STATUS_BY_STATE.get(state, "KILLED")


def logs_synced(run: TrackedRun) -> int:
    """Return the number of the last record whose logged values the run has."""
    return run.synced.get("logs", run.synced.get("records", 0))


class TrackedSweep:
    """One sweep, as it stands in its store and in one tracker.

    Attributes:
        history: The ledger, as it was read at the start of this pass.
        runs: The sweep's runs in the tracker, by their keys.
        varied_keys: The keys in which the trials of the latest `sweep run` differ.
        refused: The key and the part of each run that the tracker has refused. Only a new follower tries those again.
    """

    def __init__(self, store: SweepStore, adapter: Adapter, job: Job, send_news: SendNews) -> None:
        self.store = store
        self.adapter = adapter
        self.job = job
        self.send_news = send_news
        self.history = History()
        self.runs: dict[str, TrackedRun] = {}
        self.varied_keys: list[str] = []
        self.refused: set[tuple[str, RunPart]] = set()
        self._feeds: dict[str, PointFeed] = {}

    @property
    def latest_invocation(self) -> Run:
        """The ledger's record of the latest `sweep run`, whose space and objectives count."""
        return self.history.runs[-1]

    def feed(self, key: str) -> PointFeed:
        """Return the feed of points for a run. A run keeps the `max_points` that it was made with."""
        if key not in self._feeds:
            note = self.runs[key].synced
            max_points = note.get("most") if note else self.job.max_points
            self._feeds[key] = PointFeed(self.store.metrics, max_points)
        return self._feeds[key]

    def drop_feed(self, key: str) -> None:
        """Free the memory of a run's feed. It is built again if it is needed after all."""
        self._feeds.pop(key, None)

    def discard_run(self, key: str) -> None:
        """Remove a run from the tracker, and forget it."""
        self.adapter.discard(self.runs[key])
        del self.runs[key]
        self.drop_feed(key)

    def record_refusal(self, key: str, part: RunPart, description: str) -> None:
        """Take note that a part of a run is left out, and tell the driver."""
        self.refused.add((key, part))
        self.send_news(refused=description[:MAX_REFUSAL_LENGTH])

    @contextlib.contextmanager
    def tolerating_refusal(self, trial: TrialRecord, part: RunPart) -> Iterator[None]:
        """Go on without this part of a trial's run, if the tracker refuses it or its files in the store are damaged."""
        try:
            yield
        except (Refused, StoreDamaged) as error:
            self.record_refusal(run_key(trial), part, f"the {part} of trial {trial.id}: {error}")
