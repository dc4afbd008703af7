"""Takes a real S3 server away from a running sweep, and says what that cost.

python benchmarks/outage.py [SECONDS]
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import orchestrator
from tests.support import servers
from tests.support.faults import Proxy
from tests.support.project import Project

FUNCTION = """
import os, time

def main(params, trial):
    step = int((trial.checkpoint / "step").read_text()) if trial.checkpoint else 0
    while not os.path.exists("release"):
        step += 1
        print(step, time.time(), file=open("steps", "a"), flush=True)
        trial.log({"lr": 1}, step)
        if step % 50 == 0:
            trial.report({"loss": 1 / step}, step, save=lambda folder: (folder / "step").write_text(str(step)))
        time.sleep(0.1)
"""


def measure(project, proxy, seconds):
    project.function(FUNCTION, store=f"s3://{servers.BUCKET}/x", tracking={"uri": "sqlite:///mlflow.db"})
    driver = project.start("run", "sweep.yaml", "--json")
    servers.wait_for(lambda: len(project.lines("steps")) > 70, "the trial")
    proxy.fault = lambda *_: "away"
    time.sleep(seconds)
    proxy.fault, before = lambda *_: None, len(project.lines("steps"))
    servers.wait_for(lambda: len(project.lines("steps")) > before + 300, "more steps")
    project.write("release", "")
    finished = project.finish(driver)
    print(finished.err, file=sys.stderr)
    steps, times = zip(*(map(float, line.split()) for line in project.lines("steps")), strict=True)
    found = {key: finished.trials[0][key] for key in ("state", "attempts")}
    found |= {"steps": len(steps), "repeated": len(steps) - len(set(steps))}
    found["logged"] = len(orchestrator.results(f"s3://{servers.BUCKET}/x/sweep").logs())
    return found | {"longest wait for a step": round(max(b - a for a, b in itertools.pairwise(times)), 1)}


if __name__ == "__main__":
    port = servers.free_port()
    with (
        tempfile.TemporaryDirectory() as scratch,
        servers.s3_server(scratch, port),
        contextlib.closing(Proxy(port)) as proxy,
        contextlib.closing(Project(Path(scratch, "project"))) as project,
    ):
        os.environ.update(servers.s3_environment(proxy.server_port))
        print(json.dumps(measure(project, proxy, float(sys.argv[1]) if sys.argv[1:] else 600)))
