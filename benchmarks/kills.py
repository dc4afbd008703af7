"""SIGKILLs a sweep's driver or a worker at random moments, reruns until it is done, and counts the damage.

The kills are shared among a function, the gpt recipe and a script that saves, in a folder and on a real S3 server.

python benchmarks/kills.py [--kills 200] [--seed 0]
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

import orchestrator
from orchestrator.cluster.embedded import LOOPBACK_ENV, EmbeddedCluster
from orchestrator.store.backends.factory import open_files
from orchestrator.store.sweeps import SweepStore
from tests.support import samples, servers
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
        trial.log({{"total": total}}, step)
        trial.report({{"loss": total}}, save=lambda folder: (folder / "state").write_text(json.dumps([step, total])))
"""
SCRIPT = f"""
import json, os, psutil, random, sys, time

trial, folder, x = sys.argv[1:4]
print(psutil.Process().parents()[2].pid, trial, file=open("starts", "a"), flush=True)  # past its two supervisors
step, total = json.load(open(f"{{folder}}/state")) if os.path.exists(f"{{folder}}/state") else (0, 0)
while step < {STEPS}:
    time.sleep(0.3)
    step += 1
    total += random.Random(f"{{x}} {{step}}").gauss(0, 1)
    print(f"step={{step}} loss={{total}}", flush=True)
    with open(f"{{folder}}/state", "w") as file:
        json.dump([step, total], file)
"""
CALLBACK = """
import os, time, orchestrator

class Notes(orchestrator.Callback):
    noted = False

    def after_step(self, trainer):
        if not self.noted:
            self.noted = print(os.getpid(), trainer.trial.id, file=open("starts", "a"), flush=True) or True
        time.sleep(0.02)
"""


def write_spec(project, kind, trials):
    """Gives the seconds that a trial takes, about."""
    keys = {"limits": {"concurrency": 2, "retries": 1000}, "tracking": False}
    if kind == "function":
        project.function(FUNCTION, space={"params.x": list(range(trials))}, **keys)
        return 0.2
    if kind == "script":
        project.write("train.py", SCRIPT)
        keys |= {
            "recipe": "script",
            "command": "python train.py {trial.id} {trial.checkpoint} ${params.x}",
            "objective": {"minimize": "loss"},
        }
        project.write("sweep.yaml", {**keys, "space": {"params.x": list(range(trials))}})
        return 2.0
    project.write("notes.py", CALLBACK)
    spec = samples.gpt(project.folder) | {"space": {"optimizer.lr": [(1 + x) / 1e4 for x in range(trials)]}}
    spec["train"] = {
        "duration": 20,
        "batch_size": 8,
        "eval_every": 10,
        "checkpoint_every": 4,
        "callbacks": {"notes": {"class": "notes.py:Notes"}},
    }
    project.write("sweep.yaml", spec | keys)
    return 0.7


def summary(location):
    """Each trial's result, its whole curve, what it logged, and its weights."""
    results, found = orchestrator.results(f"{location}/sweep"), {}
    logs, curves = results.logs(metrics=["total", "train/loss"]), results.curves()
    for x in results.trials:
        files = open_files(x["checkpoint"] or "none")
        weights = [files.read(name) for name in sorted(files.list("")) if name.endswith(("state", ".safetensors"))]
        if (
            results.outcome.spec["recipe"] == "script"
        ):  # its files are copied at some step, and the store must know which
            trial = results.outcome.find(x["id"])
            said = trial.attributions.get((x["checkpoint"] or "").rpartition("/")[2])
            weights = [said in (None, json.loads(data)[0]) for data in weights]
        own = curves[(curves.id == x["id"]) & (curves.metric == results.outcome.objectives[0].metric)]
        values = [
            table[["step", "value"]].values.tolist() for table in (own, logs[logs.id == x["id"]].sort_values("step"))
        ]
        found[x["id"]] = x["state"], x["score"], x["step"], values, weights
    return found


def torture(project, kills, seed, kind="function", location=None):
    """Each kill comes a random time after a random number of trial starts, so that all of them land in mid-sweep."""
    generator, seconds = random.Random(seed), write_spec(project, kind, (6 if kind == "function" else 3) * kills)
    project.run("store=undisturbed", "limits.concurrency=4")
    expected, location = summary(project.folder / "undisturbed"), location or str(project.folder / "runs")
    (project.folder / "starts").unlink()
    store, command = SweepStore(location, "sweep"), ("run", "sweep.yaml", "--json", f"store={location}")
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
        driver = driver or project.start(*command)
        target = len(project.lines("starts")) + generator.randint(1, 3)
        while len(project.lines("starts")) < target and driver.poll() is None:
            time.sleep(0.01)
        time.sleep(generator.uniform(0, seconds))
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
    project.finish(driver or project.start(*command))
    found, repeated = summary(location), audit()
    different = sum(found.get(name) != result for name, result in expected.items())
    for name in (name for name, result in expected.items() if found.get(name) != result):
        print(name, *(str(x.get(name))[:900] for x in (expected, found)), sep="\n", file=sys.stderr)
    counts = {"lost": len(lost | (expected.keys() - found.keys())), "repeated": repeated, "different": different}
    return {"trials": len(expected), "kills": made.total(), **made, **counts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", default=["function", "gpt", "script"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    port, cases = servers.free_port(), [(kind, place) for kind in options.kinds for place in ("folder", "s3")]
    os.environ.update(servers.s3_environment(port))
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.s3_server(scratch, port),
        contextlib.closing(
            EmbeddedCluster(["orchestrator.recipes.gpt.run", "torch._dynamo"], resources={"CPU": 4})
        ) as cluster,
    ):
        for kind, place in cases:
            project = Project(
                Path(scratch, f"{kind}-{place}"), {**LOOPBACK_ENV, "RAY_ADDRESS": cluster.wait()["address"]}
            )
            project.folder.mkdir()
            location = f"s3://{servers.BUCKET}/{kind}" if place == "s3" else None
            with contextlib.closing(project):
                outcome = torture(project, -(-options.kills // len(cases)), options.seed, kind, location)
            print(json.dumps({"recipe": kind, "store": place, **outcome}), flush=True)
