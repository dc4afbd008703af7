"""The process that follows a sweep's ledger and writes it to one tracker."""

import contextlib
import importlib
import json
import os
import sys
import threading
import time
from typing import Any

from orchestrator.core.errors import StoreDown
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Job
from orchestrator.tracking.mlflow.target import IMPATIENT
from orchestrator.tracking.targets import KINDS

EVERY = 1.0
LONGEST_PAUSE = 30.0
RETRY_REFUSED = 300.0
ADAPTERS = {"mlflow": "mlflow.adapter"}


def _set_session_niceness(niceness: int) -> None:
    """Linux shares the processors among sessions first, and this process has its own, so os.nice does little."""
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as session:
        session.write(str(niceness))


def main() -> None:
    job = Job(**json.loads(sys.stdin.readline()))
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    finishing = threading.Event()

    def say(**news: Any) -> None:
        print(json.dumps(news), file=pipe, flush=True)

    def listen() -> None:
        for _ in sys.stdin:
            finishing.set()
            _set_session_niceness(0)
        os._exit(0)  # the driver is gone, and the next one's writer will catch up

    os.nice(10)
    _set_session_niceness(10)
    threading.Thread(target=listen, daemon=True).start()
    os.environ.update(IMPATIENT | dict(os.environ))
    from orchestrator.tracking.follower import Follower

    importlib.import_module(f"orchestrator.tracking.{ADAPTERS.get(job.tracker, job.tracker)}")
    say(imported=True)
    target, follower, pause, made, ending = KINDS[job.tracker](job.uri), None, EVERY, 0.0, False
    while True:
        last, backlog = finishing.is_set(), 0
        if follower and follower.refused and (last > ending or time.monotonic() - made > RETRY_REFUSED):
            follower = None
        ending = last
        try:
            with target.write_lock():
                if not follower:
                    made = time.monotonic()
                    follower = Follower(SweepStore(job.store, job.name), target.adapter(job, say), job, say)
                backlog = follower.push(last)
            say(backlog=backlog, last=last, quick=False)
            pause = EVERY
        except Exception as error:
            if last or not isinstance(error, StoreDown):  # the driver speaks of that
                say(error=f"{type(error).__name__}: {error}"[:300])
            with contextlib.suppress(Exception):
                if follower:
                    follower.adapter.close()
            follower, pause = None, min(2 * pause, LONGEST_PAUSE)  # the runs' notes say where to go on
        if backlog:
            time.sleep(0.1)  # another sweep may wait for the lock
        elif last:
            say(done=follower is not None and not follower.refused)
            return
        else:
            finishing.wait(pause)


if __name__ == "__main__":
    main()
