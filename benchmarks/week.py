"""What long trials and old sweeps cost.

python benchmarks/week.py store      commands on 100 trials of 100,000 logged steps, migrated from format 1 (4 GB of disk)
python benchmarks/week.py tracker    the MLflow writer's memory for one such trial, and for ten times its steps
python benchmarks/week.py reports    the cost of each report, at 20,000 and at 200,000
python benchmarks/week.py requests   requests to a bucket in memory for a poll and a resume, on each day of a week
"""

import contextlib
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.core.records import Checkpoint, Definition, Log, Report, Start
from orchestrator.store.journal import Journal
from tests.support.faults import Bucket, store_on, without_threads
from tests.support.format1 import write_sweep
from tests.support.project import Project


def timed(folder, *arguments):
    """The seconds and the peak memory of a command, and the peak of its MLflow writer."""
    with tempfile.TemporaryFile("w+") as output:
        began, writer = time.monotonic(), 0
        command = [sys.executable, "-m", "orchestrator", *arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children() if arguments[0] == "sync" else ():
                    writer = max(writer, child.memory_info().rss)
            time.sleep(0.02)
        output.seek(0)
        assert ended[1] == 0, output.read()
    found = {"seconds": round(time.monotonic() - began, 2), "MB": round(ended[2].ru_maxrss / 1024 * 1.048576)}
    return found | ({"writer MB": round(writer / 1e6)} if writer else {})


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def store(folder, trials=100):
    write_sweep(folder, trials, steps=100_000, reports=100)
    with open(next(folder.glob("runs/sweep/ledger/*")), "rb") as ledger:
        found = {"format 1 bytes of metrics": sum(len(x) for x in ledger if x.startswith(b'{"kind":"log"'))}
    found["results in format 1"] = timed(folder, "results", "sweep.yaml")
    found["migration"] = timed(folder, "run", "sweep.yaml")
    found |= {f"format 2 bytes of {part}": size(folder / "runs/sweep" / part) for part in ("metrics", "ledger")}
    for command in (["results"], ["plan"], ["run"], ["report", "--to", "report.html"]):
        runs = [timed(folder, *command, "sweep.yaml") for _ in range(3)]
        found[command[0]] = sorted(runs, key=lambda run: run["seconds"])[1]
    return found


def tracker(folder):
    found = {}
    for steps in (100_000, 1_000_000):
        write_sweep(own := folder / str(steps), 1, steps, reports=100)
        timed(own, "run", "sweep.yaml")
        found[steps] = timed(own, "sync", "sweep.yaml", "tracking=true")
        with contextlib.closing(sqlite3.connect(own / "runs/mlflow.db")) as database:
            (found[steps]["points"],) = database.execute("SELECT count(*) FROM metrics").fetchone()
    return found


REPORTER = """
import time

def main(params, trial):
    began = time.time()
    for step in range(1, params["count"] + 1):
        trial.report({"loss": 1 / step}, step)
    with open("times", "w") as file:
        print(began, time.time(), file=file)
"""


def reports(folder):
    """Microseconds for each report: inside the trial, and up to the command's exit, which has fixed costs too."""
    project, found = Project(folder), {}
    for name, keys in {"plain": [], "judged": ["scheduler=asha", "objective.target=0"]}.items():
        for count in (20_000, 200_000):
            project.function(REPORTER, params={"count": count}, tracking=True)
            out, err = project.start("run", "sweep.yaml", "--json", f"store={name}-{count}", *keys).communicate()
            assert json.loads(out)["trials"][0]["last_step"] == count, err
            began, ended = map(float, project.lines("times")[0].split())
            spans = {"in the trial": ended - began, "to the exit": time.time() - began}
            found[f"{name} {count}"] = {span: round(seconds / count * 1e6) for span, seconds in spans.items()}
    return found


def requests(days=7, seconds_a_day=86_400):
    """One write a second. Eight trials take turns to log, with a report and a checkpoint every ten minutes each.

    The cost depends on how long ago the last snapshot was, so it is the most over each day's last 260 seconds.
    """
    bucket, draw, found = Bucket(), random.Random(0), []
    store, names = store_on(bucket), [f"{index:012x}" for index in range(8)]
    with without_threads(), contextlib.closing(Journal(store)) as journal:
        for name in names:
            journal.emit(Definition(name, name, None, 0, {}, {}, 0, {}, {}))
            journal.emit(Start(name, 0, 0, False, None, 0, "cpu", None))
        for day in range(days):
            most, follower = {"poll": 0, "resume": 0}, None
            for second in range(day * seconds_a_day, (day + 1) * seconds_a_day):
                trial = journal.history.trials[names[second % 8]]
                journal.emit(Log(second, {"loss": draw.random()}, second, trial.id))
                if second % 600 < 8:
                    journal.emit(Report(trial.id, second, second, {"loss": draw.random()}, second))
                    journal.emit(Checkpoint(f"step-{second}.1.1", second, len(trial.reports), True, trial.id))
                    for name in list(trial.checkpoints)[:-1]:
                        journal.drop(trial.id, name)
                journal.commit()
                if (day + 1) * seconds_a_day - second <= 260:
                    before = bucket.requests
                    if follower:
                        follower.read()
                        most["poll"] = max(most["poll"], bucket.requests - before)
                    before, resumed = bucket.requests, store.reader()
                    assert store.ledger.last_epoch() == 1 and resumed.read().count == journal.count
                    most["resume"], follower = max(most["resume"], bucket.requests - before), follower or resumed
            found.append({"day": day + 1, **most, "objects": len(bucket.objects)})
    return found


if __name__ == "__main__":
    if sys.argv[1:] not in (["store"], ["tracker"], ["reports"], ["requests"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        measure = {"store": store, "tracker": tracker, "reports": reports, "requests": lambda _: requests()}
        print(json.dumps(measure[sys.argv[1]](Path(scratch)), indent=1))
