"""Turns the ledger's records into Tune's results, on the driver's thread, and queues them for Tune's thread."""

import contextlib
import queue
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ray.tune.result import AUTO_RESULT_KEYS, EPISODES_TOTAL, RESULT_DUPLICATE, TIMESTEPS_TOTAL

from orchestrator.cluster.tune_trainable import PAUSED_KEY, TuneResult
from orchestrator.core.errors import TrialError
from orchestrator.core.history import History
from orchestrator.core.records import Record, Report, Start, StateChange

# Tune would obey or overwrite a metric of such a name.
_TUNE_KEYS = {"done", "should_checkpoint", "trial_id", PAUSED_KEY, *AUTO_RESULT_KEYS}
RESERVED_KEYS = _TUNE_KEYS - {EPISODES_TOTAL, TIMESTEPS_TOTAL}
MAX_UNSENT = 4  # results of one attempt, when no callback waits for them


@dataclass(eq=False)
class Feed:
    """One attempt's results, on their way to Tune. An attempt is a trial's run from a start to a pause or its end.

    A feed with an empty `attempt_name` carries no results, and asks Tune to stop a paused trial.
    """

    trial_id: str
    attempt_name: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    latest: dict[str, Any] = field(default_factory=dict)  # the last result, or only the time of the start
    unsent: deque[TuneResult] = field(default_factory=deque)
    created: float = field(default_factory=time.monotonic)
    has_ended: bool = False

    @classmethod
    def stop_request(cls, trial_id: str) -> "Feed":
        """Return a feed that asks Tune to stop a paused trial."""
        return cls(trial_id=trial_id, has_ended=True)

    @property
    def is_stop_request(self) -> bool:
        return not self.attempt_name

    @property
    def age(self) -> float:
        """The seconds since the attempt began."""
        return time.monotonic() - self.created

    def take_unsent(self) -> list[TuneResult]:
        """Remove and return the results that Tune has not got yet."""
        taken = []
        with contextlib.suppress(IndexError):  # the driver's thread may drop one meanwhile
            for _ in range(len(self.unsent)):
                taken.append(self.unsent.popleft())
        return taken


class FeedWriter:
    """Opens a feed for each attempt that starts, and fills it until the attempt ends.

    Attributes:
        new_feeds: Each feed as it is opened, and None once the sweep has ended.
        peak_attempts: The most attempts that have run at once, and at least 1.
    """

    def __init__(self, history: History, has_callbacks: bool) -> None:
        self.new_feeds: queue.SimpleQueue[Feed | None] = queue.SimpleQueue()
        self.peak_attempts = 1
        self._history = history
        self._has_callbacks = has_callbacks
        self._open_feeds: dict[str, Feed] = {}  # by trial

    def follow(self, record: Record) -> None:
        """Open, extend or end a feed, as a new ledger record requires. The history must already include the record."""
        if not isinstance(record, Start | Report | StateChange):
            return
        feed = self._open_feeds.get(record.id)
        if isinstance(record, Start):
            self._open_feed(record)
        elif not feed:  # a trial that is not running has ended
            self.new_feeds.put(Feed.stop_request(record.id))
        elif isinstance(record, Report):
            self._add_report(feed, record)
        else:
            feed.unsent.append(self._last_result(feed, record))
            feed.has_ended = True
            del self._open_feeds[record.id]

    def _open_feed(self, start: Start) -> None:
        """Queue a feed for a new attempt, with the trial's present params, which PBT may have changed."""
        trial = self._history.trials[start.id]
        params = dict(trial.changes[-1]["params"] if trial.changes else trial.params)
        if self._history.runs[-1].seeds:
            params["seed"] = trial.seed
        if trial.fold is not None:
            params["fold"] = trial.fold
        feed = Feed(
            trial_id=trial.id,
            attempt_name=f"{trial.id}.{trial.starts}",
            params=params,
            latest={"timestamp": start.time},
        )
        self._open_feeds[trial.id] = feed
        self.peak_attempts = max(self.peak_attempts, len(self._open_feeds))
        self.new_feeds.put(feed)

    def _add_report(self, feed: Feed, report: Report) -> None:
        """Queue a report as a result, with the keys that Tune's own results have."""
        metrics = {
            f"metrics/{name}" if name in RESERVED_KEYS else name: value for name, value in report.metrics.items()
        }
        feed.latest = {
            "step": report.step,
            **metrics,
            "training_iteration": len(self._history.trials[report.id].reports),
            "timestamp": report.time,
            "time_this_iter_s": report.time - feed.latest["timestamp"],
        }
        feed.unsent.append(feed.latest)
        if len(feed.unsent) > MAX_UNSENT and not self._has_callbacks:  # Tune is slow, and keeps only the last anyway
            with contextlib.suppress(IndexError):  # Tune's thread may have taken them meanwhile
                feed.unsent.popleft()

    def _last_result(self, feed: Feed, change: StateChange) -> TuneResult:
        """Return the result that pauses, fails or completes the Tune trial when its attempt ends."""
        if change.state == "paused":
            return {**feed.latest, PAUSED_KEY: True}
        # An error costs Tune an actor, so it is raised only where a callback would see it.
        if self._has_callbacks and change.state in ("failed", "diverged"):
            return TrialError(change.error)
        has_reported = "step" in feed.latest
        if not has_reported and not self._has_callbacks:
            return {"done": True}  # Tune prints a line for a trial that ends without any result
        return {RESULT_DUPLICATE: True}  # Tune's marker for ending a trial with the result that it already has
