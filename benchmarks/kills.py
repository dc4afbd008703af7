"""SIGKILLs a sweep's driver or a worker at random moments, reruns until it is done, and counts the damage.

python benchmarks/kills.py [--kills 50] [--seed 0]
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.cluster.embedded import LOOPBACK_ENV, EmbeddedCluster
from orchestrator.store.sweeps import SweepStore
from tests.support.project import Project

STEPS = 6
FUNCTION = f"""
import json, os, random, time

def main(params, trial):
    print(os.getpid(), trial.id, file=open("starts", "a"), flush=True)
    step, total = json.loads((trial.checkpoint / "state").read_text()) if trial.checkpoint else (0, 0)
    while step < {STEPS}:
        time.sleep(0.03)
        step += 1
        total += random.Random(f"{{params['x']}} {{step}}").gauss(0, 1)
        trial.report({{"loss": total}}, save=lambda folder: (folder / "state").write_text(json.dumps([step, total])))
"""


def summary(trials):
    def weights(trial):
        return trial["checkpoint"] and Path(trial["checkpoint"], "state").read_text()

    return {x["id"]: (x["state"], x["score"], x["step"], weights(x)) for x in trials}


def torture(project, kills, seed):
    """Each kill comes a random time after a random number of trial starts, so that all of them land in mid-sweep."""
    generator = random.Random(seed)
    limits = {"concurrency": 2, "retries": 1000}
    project.function(FUNCTION, space={"params.x": list(range(6 * kills))}, limits=limits)
    expected = summary(project.run("store=undisturbed", "limits.concurrency=4").trials)
    (project.folder / "starts").unlink()
    store = SweepStore(str(project.folder / "runs"), "sweep")
    made, lost, ended, driver = Counter(), set(), {}, None

    def audit():
        """A trial that the store once showed as ended must stay so, and must never start again."""
        states = {name: trial.state for name, trial in store.history().trials.items()}
        starts = Counter(line.split()[1] for line in project.lines("starts"))
        lost.update(name for name in ended if states.get(name) != "completed")
        for name, state in states.items():
            if state == "completed":
                ended.setdefault(name, starts[name])
        return sum(starts[name] > count for name, count in ended.items())

    while made.total() < kills:
        driver = driver or project.start("run", "sweep.yaml", "--json")
        target = len(project.lines("starts")) + generator.randint(1, 3)
        while len(project.lines("starts")) < target and driver.poll() is None:
            time.sleep(0.01)
        time.sleep(generator.uniform(0, 0.2))
        if driver.poll() is not None:
            break
        audit()
        if generator.random() < 0.5:
            driver.kill()
            driver.communicate()
            made["driver"] += 1
            driver = None
        else:
            with contextlib.suppress(ProcessLookupError):  # a worker that this sweep started
                os.kill(int(project.lines("starts")[-1].split()[0]), signal.SIGKILL)
                made["worker"] += 1
    found = summary(project.finish(driver or project.start("run", "sweep.yaml", "--json")).trials)
    repeated = audit()
    different = sum(found.get(name) != result for name, result in expected.items())
    counts = {"lost": len(lost | (expected.keys() - found.keys())), "repeated": repeated, "different": different}
    return {"trials": len(expected), "kills": made.total(), **made, **counts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(EmbeddedCluster(["torch"], resources={"CPU": 4})) as cluster,
    ):
        project = Project(Path(scratch), {**LOOPBACK_ENV, "RAY_ADDRESS": cluster.wait()["address"]})
        with contextlib.closing(project):
            print(json.dumps(torture(project, options.kills, options.seed)))
