"""The driver's handle on the writer. That is a process of its own, so no server can slow a trial or hold the exit."""

import contextlib
import json
import logging
import math
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.core.redaction import without_password
from orchestrator.core.values import digest
from orchestrator.spec.settings import Tracking
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Job
from orchestrator.tracking.mlflow.target import QUIET
from orchestrator.tracking.targets import Target, targets

log = logging.getLogger(__name__)
PATIENCE = 4.0  # seconds without a quick answer from a server, once the sweep has ended
PATIENCE_LOCAL = 120.0  # SQLite is never dead, but may be locked by another program
PATIENCE_START = 20.0  # for the writer's imports
BACKLOG = 300.0  # for logged values, once all else is there
FAR_BEHIND, REMIND_EVERY = 60.0, 3600.0
MOST_REFUSALS = 3  # that are shown
LAYOUT = 2  # of the runs. When it rises, a finished sweep is written again


class Trackers:
    """All of a sweep's, each with a writer of its own."""

    def __init__(self, options: Tracking, store: SweepStore, chosen: Sequence[Target] | None = None) -> None:
        self.all = [Tracker(x, options, store) for x in (targets(options, store) if chosen is None else chosen)]

    def start(self) -> None:
        for tracker in self.all:
            tracker.start()

    def finish(self, records: int, *arguments: Any, **options: Any) -> list["Tracker"]:
        """As a Tracker does. Gives those that are left behind."""
        return [tracker for tracker in self.all if not tracker.finish(records, *arguments, **options)]


class Tracker:
    def __init__(self, target: Target, options: Tracking, store: SweepStore) -> None:
        self.options, self.store, self.target = options, store, target
        self.where = f"{target.title} at {target.shown}"
        self._stamp = digest(
            [target.shown, options.experiment, options.tags, options.max_points, store.address, LAYOUT]
        )
        self._process: subprocess.Popen[str] | None = None
        self._news: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._error: str | None = None
        self._refusals, self._undeleted = set[str](), False
        self._remind_at, self._quiet_until, self._backlog = math.inf, 0.0, 0
        self._finishing = self._imported = False

    def start(self, *attach: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.tracking.writer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **QUIET, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,
            text=True,
        )
        names = self.store.location, self.store.name, self.target.uri, self._stamp
        experiment, options = self.options.experiment or self.store.name, self.options
        job = Job(*names, experiment, options.tags, options.max_points, list(attach), self.target.name)
        self._send(json.dumps(vars(job)))  # not as arguments: it may hold a password
        threading.Thread(target=self._listen, name="tracker", daemon=True).start()

    def _send(self, line: str) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):
            print(line, file=self._process.stdin, flush=True)

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        for line in self._process.stdout:
            news = json.loads(line)
            self._tell(news)
            if self._finishing:
                self._news.put({**news, "at": time.monotonic()})
            self._imported = True
        self._news.put({"ended": True, "at": time.monotonic()})

    def _tell(self, news: dict[str, Any]) -> None:
        where = self.where
        if "error" in news and not self._error:
            self._error = without_password(news["error"])
            log.warning(f"{where} cannot be written to: {self._error}")
        if "refused" in news and (what := news["refused"].partition(":")[0]) not in self._refusals:
            self._refusals.add(what)
            level = logging.WARNING if len(self._refusals) <= MOST_REFUSALS else logging.DEBUG
            log.log(level, f"{where} goes on without {without_password(news['refused'])}")
        if "undeleted" in news and not self._undeleted:
            self._undeleted = True
            log.warning(f"{where} keeps weights that the store has dropped: {without_password(news['undeleted'])}")
        if "backlog" in news:
            self._backlog, now = news["backlog"], time.monotonic()
            self._remind_at = min(self._remind_at, now + FAR_BEHIND) if self._backlog else math.inf
            if now > self._remind_at and now > self._quiet_until:
                self._quiet_until = now + REMIND_EVERY
                log.warning(f"{where} is {self._backlog:,} logged values behind. `tracking.max_points` sends fewer.")

    def is_up_to_date(self, records: int) -> bool:
        state, path = self.store.tracked(self.target.name), self.target.path
        return (state.get("stamp"), state.get("records")) == (self._stamp, records) and (not path or path.exists())

    def finish(
        self,
        records: int,
        hurry: Callable[[], bool] = lambda: False,
        patience: float | None = None,
        backlog: Callable[[], float] = lambda: BACKLOG,
    ) -> bool:
        """Wait for as long as the writer makes quick progress, but at most `backlog` seconds for logged values alone.

        False when the tracker is left behind, in more than the logged values that were not to be waited for.
        """
        if not self._process and (hurry() or self.is_up_to_date(records)):
            return True
        self._finishing = True
        if not self._process:
            self.start()
        assert self._process and self._process.stdin
        self._send("finish")
        log.debug("Waiting for %s to catch up.", title := self.target.title)
        patience = patience or (PATIENCE_LOCAL if self.target.path else PATIENCE)
        asked, done, only_logs = time.monotonic(), False, math.inf
        while not done and not hurry() and time.monotonic() - only_logs < backlog():
            with contextlib.suppress(queue.Empty):
                news = self._news.get(timeout=0.05)
                done = news.get("done", False)
                if news.get("ended"):
                    break
                if news.get("last") and news["backlog"] and only_logs == math.inf:
                    only_logs = news["at"]
                    if backlog():
                        log.info(
                            f"Waiting for {title} to take {self._backlog:,} more logged values. Ctrl-C leaves them."
                        )
                if "error" not in news and (news.get("quick", True) or patience > PATIENCE):
                    asked = max(asked, news["at"] + news.get("allow", 0))
                continue
            if time.monotonic() > asked + (patience if self._imported else max(patience, PATIENCE_START)):
                break
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        if not done and not hurry():
            behind = f"{self._backlog:,} logged values behind" if self._backlog else "behind"
            when = "Once that is mended, " * bool(self._error or self._refusals)
            when += "or its database is moved away, " * bool(self._error and self.target.shown.startswith("sqlite:"))
            log.warning(f"{self.where} is {behind} the store. {when}`sweep sync` brings it up to date.")
        return done or (only_logs < math.inf and not backlog() and not self._refusals)
