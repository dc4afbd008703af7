"""Gives the driver a handle on each tracker's writer.

A writer is a process of its own, so that no server can slow a trial or hold up the exit.
"""

import contextlib
import dataclasses
import json
import logging
import math
import os
import queue
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from orchestrator.core.redaction import without_password
from orchestrator.core.values import digest
from orchestrator.spec.settings import Tracking, inside_job
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Job, News
from orchestrator.tracking.mlflow.environment import QUIET
from orchestrator.tracking.mlflow.target import Target as MlflowTarget
from orchestrator.tracking.mlflow.target import require_password
from orchestrator.tracking.targets import Target, configured_targets

log = logging.getLogger(__name__)

# How many seconds the driver waits, once the sweep has ended.
PATIENCE = 4.0  # without a quick answer from a server
PATIENCE_LOCAL = 120.0  # the same for a local tracker. SQLite is never down, but may be locked by another program
PATIENCE_START = 20.0  # for the writer's imports
BACKLOG = 300.0  # for logged values, once all else is there

BACKLOG_WARNING_AFTER = 60.0  # seconds
BACKLOG_WARNING_EVERY = 3600.0
MAX_REFUSALS_SHOWN = 3
LAYOUT_VERSION = 3  # the version of what runs hold. When it rises, even a finished sweep is written again


class _TimedNews(NamedTuple):
    news: News
    received: float  # on the monotonic clock


class _WaitResult(NamedTuple):
    """How far the writer had come when the driver stopped waiting."""

    is_done: bool  # the tracker has everything
    lacks_only_logs: bool = False  # it has all else, and the writer was still sending logged values


class Trackers:
    """All the trackers of one sweep, each with a writer of its own."""

    def __init__(self, options: Tracking, store: SweepStore, chosen: Sequence[Target] | None = None) -> None:
        """`chosen` takes the place of the targets that the settings name."""
        targets = configured_targets(options, store) if chosen is None else chosen
        self.all = [Tracker(target, options, store) for target in targets]

    def start(self) -> None:
        """Start all writers."""
        for tracker in self.all:
            tracker.start()

    def finish(
        self,
        records: int,
        hurry: Callable[[], bool] = lambda: False,
        patience: float | None = None,
        backlog: Callable[[], float] = lambda: BACKLOG,
    ) -> list["Tracker"]:
        """Let each tracker catch up in turn, and return those that are left behind. See `Tracker.finish`."""
        return [tracker for tracker in self.all if not tracker.finish(records, hurry, patience, backlog)]


class Tracker:
    """Starts one tracker's writer, passes its news on to the log, and waits for it at the end.

    Attributes:
        where: The tracker and its address, as messages name them.
    """

    def __init__(self, target: Target, options: Tracking, store: SweepStore) -> None:
        self.target = target
        self.where = f"{target.title} at {target.shown}"
        self._options = options
        self._store = store
        # When any of these changes, a sweep that the tracker already has is no longer up to date.
        self._stamp = digest(
            [target.shown, options.experiment, options.tags, options.max_points, store.address, LAYOUT_VERSION]
        )
        self._process: subprocess.Popen[str] | None = None
        self._is_finishing = False
        self._news_while_finishing: queue.SimpleQueue[_TimedNews | None] = queue.SimpleQueue()  # None: it has exited
        self._has_heard_from_writer = False
        self._error: str | None = None  # the first error that the writer has reported
        self._refusals: set[str] = set()
        self._has_warned_of_undeleted = False
        self._table_page: str | None = None
        self._backlog = 0  # about how many logged values the writer has yet to send
        self._backlog_is_old_at = math.inf
        self._next_backlog_warning_at = 0.0

    def start(self, *attach: str) -> None:
        """Start the writer. The files in `attach` go to the parent run at the end."""
        require_password(self.target.uri)
        python_path = os.pathsep.join(folder for folder in sys.path if folder)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.tracking.writer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **QUIET, "PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"},
            start_new_session=True,
            text=True,
        )
        job = Job(
            store=self._store.location,
            name=self._store.name,
            uri=self.target.uri,
            experiment=self._options.experiment or self._store.name,
            stamp=self._stamp,
            tags=self._options.tags,
            max_points=self._options.max_points,
            attach=list(attach),
            tracker=self.target.name,
        )
        self._send_line(json.dumps(dataclasses.asdict(job)))  # not as arguments, since it may hold a password
        threading.Thread(target=self._listen, name="tracker", daemon=True).start()

    def is_up_to_date(self, records: int) -> bool:
        """Tell whether the tracker has the whole sweep, whose ledger has this many records.

        The tracker is not asked. This goes by what its last writer noted in the store, which no longer holds once the
        tracking settings have changed, or a local tracker's file or folder is gone.
        """
        state = self._store.tracked(self.target.name)
        if state.get("stamp") != self._stamp or state.get("records") != records:
            return False
        return self.target.path is None or self.target.path.exists()

    def finish(
        self,
        records: int,
        hurry: Callable[[], bool] = lambda: False,
        patience: float | None = None,
        backlog: Callable[[], float] = lambda: BACKLOG,
    ) -> bool:
        """Let the writer catch up for as long as it makes quick progress, and then end it.

        If the writer has not been started, it is started now, unless the tracker is up to date or `hurry` says to stop.

        Args:
            records: How many records the sweep's ledger has.
            hurry: Returns True when there is no time to wait any longer.
            patience: How many seconds may pass without progress. The default depends on whether the tracker is local.
            backlog: Returns how many seconds to wait once only logged values are missing.

        Returns:
            True if the tracker has everything, or if no writer was started. Also True if only logged values are
            missing, nothing was refused, and `backlog` returns 0, which says that the caller does not need them.
        """
        if not self._process and (hurry() or self.is_up_to_date(records)):
            return True
        self._is_finishing = True
        if not self._process:
            self.start()
        self._send_line("finish")
        log.debug("Waiting for %s to catch up.", self.target.title)
        patience = patience or (PATIENCE_LOCAL if self.target.path else PATIENCE)
        result = self._wait_for_writer(hurry, patience, backlog)
        self._kill_writer()
        if result.is_done:
            return True
        if not hurry():
            self._warn_left_behind()
        return result.lacks_only_logs and not backlog() and not self._refusals

    def _wait_for_writer(self, hurry: Callable[[], bool], patience: float, backlog: Callable[[], float]) -> _WaitResult:
        """Wait until the writer is done, exits or stops making progress, or until there is no more time."""
        progress_at = time.monotonic()  # this lies ahead while the writer has been allowed time for a long step
        only_logs_since: float | None = None
        while not hurry():
            if only_logs_since is not None and time.monotonic() - only_logs_since >= backlog():
                break
            try:
                message = self._news_while_finishing.get(timeout=0.05)
            except queue.Empty:
                limit = patience if self._has_heard_from_writer else max(patience, PATIENCE_START)
                if time.monotonic() > progress_at + limit:
                    break
                continue
            if message is None:
                break
            news, received = message
            if news.get("done"):
                return _WaitResult(is_done=True)
            if news.get("last") and news["backlog"] and only_logs_since is None:
                only_logs_since = received
                if backlog():
                    values = f"{self._backlog:,} more logged values"
                    log.info(f"Waiting for {self.target.title} to take {values}. Ctrl-C leaves them.")
            # With more patience than the default for a server, a slow answer counts as progress too.
            accepts_slow_answers = patience > PATIENCE
            if "error" not in news and (news.get("quick", True) or accepts_slow_answers):
                progress_at = max(progress_at, received + news.get("allow", 0))
        return _WaitResult(is_done=False, lacks_only_logs=only_logs_since is not None)

    def _kill_writer(self) -> None:
        assert self._process and self._process.stdin
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def _warn_left_behind(self) -> None:
        """Warn that the tracker lacks part of the sweep, and say how to bring it up to date."""
        behind = f"{self._backlog:,} logged values behind" if self._backlog else "behind"
        # "That" is the error or refusal, of which `_log_news` has already warned.
        opening_clause = "Once that is mended, " if self._error or self._refusals else ""
        if self._error and self.target.shown.startswith("sqlite:"):
            opening_clause += "or its database is moved away, "  # a new one is then made, and filled from the store
        log.warning(f"{self.where} is {behind} the store. {opening_clause}`sweep sync` brings it up to date.")

    def _send_line(self, line: str) -> None:
        """Send a line to the writer, unless it has died."""
        assert self._process and self._process.stdin
        with contextlib.suppress(OSError):
            print(line, file=self._process.stdin, flush=True)

    def _listen(self) -> None:
        """Read the writer's news until it exits. This runs on a thread of its own."""
        assert self._process and self._process.stdout
        for line in self._process.stdout:
            news: News = json.loads(line)
            self._log_news(news)
            if self._is_finishing:
                self._news_while_finishing.put(_TimedNews(news=news, received=time.monotonic()))
            self._has_heard_from_writer = True
        self._news_while_finishing.put(None)

    def _log_news(self, news: News) -> None:
        """Log the sweep's table and each kind of trouble that the writer reports, the first time that it does."""
        if "page" in news and news["page"] != self._table_page:
            self._table_page = news["page"]
            self._log_table(news["page"])
        if "error" in news and not self._error:
            self._error = without_password(news["error"])
            log.warning(f"{self.where} cannot be written to: {self._error}")
        if "refused" in news:
            self._log_refusal(news["refused"])
        if "undeleted" in news and not self._has_warned_of_undeleted:
            self._has_warned_of_undeleted = True
            log.warning(f"{self.where} keeps weights that the store has dropped: {without_password(news['undeleted'])}")
        if "backlog" in news:
            self._track_backlog(news["backlog"])

    def _log_table(self, page: str) -> None:
        """Put the link to the sweep's table in MLflow into a Ray job's log, where others look for it while it runs."""
        mlflow = self.target
        if not inside_job() or not isinstance(mlflow, MlflowTarget) or not mlflow.ui_address():
            return
        link = f"{mlflow.ui_address()}{page}"
        if mlflow.has_own_ui:
            log.info(f"MLflow's table of {self._store.name}: {link}")
        else:
            command = f"sweep ui {shlex.quote(self._store.address)}"
            log.info(f"MLflow's table of {self._store.name}, while `{command}` runs: {link}")

    def _log_refusal(self, description: str) -> None:
        """Log once for each thing that the tracker has refused. Only the first few are warnings."""
        what = description.partition(":")[0]
        if what in self._refusals:
            return
        self._refusals.add(what)
        level = logging.WARNING if len(self._refusals) <= MAX_REFUSALS_SHOWN else logging.DEBUG
        log.log(level, f"{self.where} goes on without {without_password(description)}")

    def _track_backlog(self, backlog: int) -> None:
        """Take note of how many logged values wait, and now and then warn of a backlog that lasts."""
        self._backlog = backlog
        if not backlog:
            self._backlog_is_old_at = math.inf
            return
        now = time.monotonic()
        self._backlog_is_old_at = min(self._backlog_is_old_at, now + BACKLOG_WARNING_AFTER)
        if now > self._backlog_is_old_at and now > self._next_backlog_warning_at:
            self._next_backlog_warning_at = now + BACKLOG_WARNING_EVERY
            log.warning(f"{self.where} is {backlog:,} logged values behind. `tracking.max_points` sends fewer.")
