"""Runs as the process that follows a sweep's ledger and writes it to one tracker.

The first line of its input is the Job. Any further line asks it to finish, and the input's end means that the driver
is gone. Each line of its output is one piece of News.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import time
from typing import TextIO, Unpack

from orchestrator.core.errors import StoreDown
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Job, News, RunGone, SendNews
from orchestrator.tracking.mlflow.environment import FAIL_FAST, set_defaults
from orchestrator.tracking.targets import KINDS

USUAL_PAUSE = 1.0  # seconds between passes
LONGEST_PAUSE = 30.0  # the pause doubles with each pass that fails
RETRY_REFUSED_AFTER = 300.0
NICENESS = 10


class Writer:
    """Makes passes with a follower, and replaces that follower when it has failed."""

    def __init__(self, job: Job, send_news: SendNews) -> None:
        """This does the slow imports, so the process should have lowered its priority by now."""
        from orchestrator.tracking.follower import Follower

        kind = KINDS[job.tracker]
        self._follower_class = Follower
        self._job = job
        self._send_news = send_news
        self._target = kind.target_class(job.uri)
        self._adapter_class = kind.import_adapter()
        self._follower: Follower | None = None
        self._follower_made_at = 0.0

    def run(self, finishing: threading.Event) -> None:
        """Make passes until `finishing` is set, and after that until no logged value is left to send."""
        pause = USUAL_PAUSE
        was_last = False
        while True:
            last = finishing.is_set()
            self._retry_refusals(is_first_last_pass=last and not was_last)
            was_last = last
            backlog = 0
            try:
                backlog = self._make_pass(last)
                self._send_news(backlog=backlog, last=last, quick=False)
                pause = USUAL_PAUSE
            except RunGone:
                self._drop_follower()
                continue
            except Exception as error:
                self._drop_failed_follower(error, last)
                pause = min(2 * pause, LONGEST_PAUSE)
            if backlog:
                time.sleep(0.1)  # another sweep may wait for the lock
            elif last:
                self._send_news(done=self._follower is not None and not self._follower.refused)
                return
            else:
                finishing.wait(pause)

    def _retry_refusals(self, is_first_last_pass: bool) -> None:
        """Drop the follower if the tracker has refused anything, so that a new follower tries those things again.

        This happens every RETRY_REFUSED_AFTER seconds, and before the first pass after the driver has asked to finish,
        which is what `is_first_last_pass` marks.
        """
        if not self._follower or not self._follower.refused:
            return
        if is_first_last_pass or time.monotonic() - self._follower_made_at > RETRY_REFUSED_AFTER:
            self._follower = None

    def _make_pass(self, last: bool) -> int:
        """Make one pass under the tracker's lock, and return about how many logged values are still to go."""
        job = self._job
        with self._target.write_lock():
            if not self._follower:
                self._follower_made_at = time.monotonic()
                store = SweepStore(job.store, job.name)
                adapter = self._adapter_class(job, self._send_news)
                self._follower = self._follower_class(store, adapter, job, self._send_news)
            return self._follower.push(last)

    def _drop_failed_follower(self, error: Exception, last: bool) -> None:
        """Tell the driver of an error, and drop the follower. The runs' notes tell the next one where to go on."""
        if last or not isinstance(error, StoreDown):  # during the sweep, the driver itself reports a store's outage
            self._send_news(error=f"{type(error).__name__}: {error}"[:300])
        self._drop_follower()

    def _drop_follower(self) -> None:
        if self._follower:
            with contextlib.suppress(Exception):
                self._follower.adapter.close()
        self._follower = None


def _write_news(pipe: TextIO, **news: Unpack[News]) -> None:
    print(json.dumps(news), file=pipe, flush=True)


def _listen_to_driver(finishing: threading.Event) -> None:
    """Set `finishing` when the driver asks for that, and end this process when the driver is gone."""
    for _request_to_finish in sys.stdin:  # the job has been read, and any further line is such a request
        finishing.set()
        _set_session_niceness(0)  # back to normal priority, since the driver now waits for this process
    # The input has ended, so the driver is gone. The next driver's writer will write whatever is left.
    os._exit(0)


def _set_session_niceness(niceness: int) -> None:
    """Set the priority of this process's session. Linux shares processors among sessions, so os.nice does little."""
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as session:
        session.write(str(niceness))


def main() -> None:
    """Read the job, and write to its tracker at a low priority until the driver asks to finish."""
    job = Job(**json.loads(sys.stdin.readline()))
    # What a library prints must not get among the news, so that goes to standard error.
    send_news = functools.partial(_write_news, os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    os.nice(NICENESS)
    _set_session_niceness(NICENESS)
    finishing = threading.Event()
    threading.Thread(target=_listen_to_driver, args=[finishing], daemon=True).start()
    set_defaults(FAIL_FAST)
    writer = Writer(job, send_news)
    send_news(imported=True)
    writer.run(finishing)


if __name__ == "__main__":
    main()
