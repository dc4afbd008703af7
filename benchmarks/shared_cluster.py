"""Submits real Ray jobs to one head, and measures how they share it.

    python -m benchmarks.shared_cluster [--cpus 4] [--seconds 90]

The trials sleep, so the head may declare more CPUs than the machine has.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.jobs import JobHead, job_head
from tests.support.project import Project
from tests.support.servers import wait_for

TRIAL_SECONDS = 5.0
PATIENCE = 300  # seconds
FUNCTION = """
import os, time

def main(params):
    began = time.time()
    time.sleep(params["seconds"])
    with open(params["log"], "a") as log:
        print(os.getpid(), began, time.time(), file=log)
    return {"loss": params["x"]}
"""


class Stay(NamedTuple):
    """One trial's time on a worker."""

    worker: int
    began: float
    ended: float


class Job:
    """A sweep of sleeping trials, which has been submitted."""

    def __init__(self, head: JobHead, folder: Path, name: str, trials: int, priority: float = 1) -> None:
        self._head = head
        self._name = name
        self._log = folder / f"{name}.log"
        project = Project(folder / name)
        project.function(
            FUNCTION,
            name=name,
            store=str(folder / "store"),
            params={"x": 0, "seconds": TRIAL_SECONDS, "log": str(self._log)},
            space={"params.x": list(range(trials))},
            resources={"priority": priority},
        )
        head.submit(project.folder, "run", "sweep.yaml", name=name, wait=False)
        self.submitted = time.time()

    def stays(self) -> list[Stay]:
        """Return the trials that have ended. Raise RuntimeError if the job has failed."""
        if self._head.api(f"/api/jobs/{self._name}")["status"] == "FAILED":
            raise RuntimeError(self._output())
        rows = [line.split() for line in self._log.read_text().splitlines()] if self._log.exists() else []
        return [Stay(int(worker), float(began), float(ended)) for worker, began, ended in rows]

    def seconds_to_first_trial(self) -> float:
        """Wait for a trial, and return how long after the submission the first began."""
        wait_for(self.stays, f"a trial of {self._name}", PATIENCE, every=1)
        return min(stay.began for stay in self.stays()) - self.submitted

    def workers(self, since: float = 0) -> set[int]:
        """Return the processes that have begun a trial since some time."""
        return {stay.worker for stay in self.stays() if stay.began >= since}

    def worker_seconds(self, start: float, end: float) -> float:
        """Return for how long its trials ran between two times."""
        return sum(max(min(stay.ended, end) - max(stay.began, start), 0) for stay in self.stays())

    def wait_for_end(self) -> None:
        wait_for(lambda: self._head.api(f"/api/jobs/{self._name}")["end_time"], f"the end of {self._name}", PATIENCE)

    def stop(self) -> None:
        self._head.ray("job", "stop", self._name)

    def remarks(self) -> list[str]:
        """Return the lines of its log that speak of sharing."""
        lines = self._output().splitlines()
        return [line for line in lines if any(word in line for word in ("Waiting", "Making room", "Warning", "Error"))]

    def _output(self) -> str:
        return self._head.api(f"/api/jobs/{self._name}/logs")["logs"]


def measure(head: JobHead, folder: Path, cpus: int, seconds: float) -> None:
    alone = Job(head, folder, "alone", trials=2)
    print(f"On the empty cluster, a job's first trial began after {alone.seconds_to_first_trial():.1f} s.", flush=True)
    alone.wait_for_end()

    low = Job(head, folder, "low", trials=5000, priority=1)
    wait_for(
        lambda: len(low.stays()) >= 3 * cpus and len(low.workers()) >= cpus, "the whole cluster", PATIENCE, every=1
    )
    print(f"Alone, a sweep ran {len(low.stays())} trials on {len(low.workers())} workers.", flush=True)

    short = Job(head, folder, "short", trials=2)
    wait = short.seconds_to_first_trial()
    print(f"On the full cluster it began after {wait:.1f} s. A trial takes {TRIAL_SECONDS:g} s.", flush=True)
    short.wait_for_end()

    high = Job(head, folder, "high", trials=5000, priority=3)
    high.seconds_to_first_trial()
    start = time.time()
    time.sleep(seconds + 2 * TRIAL_SECONDS)
    used = [job.worker_seconds(start, start + seconds) for job in (low, high)]
    print(
        f"Over {seconds:g} s, priorities 1 and 3 got {used[0] / sum(used):.1%} and {used[1] / sum(used):.1%}, on "
        f"{len(low.workers(start))} and {len(high.workers(start))} workers. "
        f"Trials ran on {sum(used) / seconds / cpus:.1%} of the cluster."
    )
    for job in (low, short, high):
        print("\n".join(job.remarks()))
    high.stop()
    low.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpus", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=90)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, job_head(options.cpus) as head:
        measure(head, Path(folder), options.cpus, options.seconds)


if __name__ == "__main__":
    main()
