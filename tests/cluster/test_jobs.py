import os
import re
import shutil

import pytest
from mlflow import MlflowClient

import orchestrator
from tests.support import in_process, piped
from tests.support.hosts import RAY
from tests.support.project import Project
from tests.support.servers import ROOT, wait_for

READER = """
import os, helper

def main(params, trial):
    print("output", params["x"])
    os.write(2, b"error %d\\n" % params["x"])
    loss = helper.offset() + params["x"]
    trial.report({"loss": loss}, save=lambda folder: (folder / "model.txt").write_text(str(loss)))
"""
FUNCTION = """
import os, time, helper, orchestrator

def main(params, trial):
    step = int((trial.checkpoint / "step").read_text()) if trial.checkpoint else 0
    first = step
    while params["x"] and not os.path.exists(os.path.expanduser("~/release")):
        step += 1
        open(os.path.expanduser("~/running"), "w").close()
        trial.heartbeat(step, lambda folder: (folder / "step").write_text(str(step)), due=False)
        time.sleep(0.05)
    return {"loss": helper.offset() + params["x"], "first": first, "shipped": "working_dir" in orchestrator.__file__}
"""


def assert_only_trials_are_listed_each_with_its_log(job_head, trials):
    def listed():
        return job_head.api("/api/v0/tasks")["data"]["result"]["result"]

    wait_for(lambda: sum(task["state"] == "FINISHED" for task in listed()) >= len(trials), "the trials' tasks")
    tasks = {task["name"]: task for task in listed()}
    names = [f"sweep/{trial['id']} x={x}" for x, trial in enumerate(trials)]
    assert {name: task["state"] for name, task in tasks.items()} == dict.fromkeys(names, "FINISHED")
    for x, name in enumerate(names):
        heading = f"Trial {trials[x]['id']} of sweep, rank 0 of 1: params.x={x}"
        for suffix in ("out", "err"):
            log = job_head.text(f"/api/v0/logs/file?task_id={tasks[name]['task_id']}&suffix={suffix}")
            assert log.splitlines() == [heading, f"output {x}", f"error {x}"]


def test_a_result_outlives_its_job(job_head, folder):
    project = Project(folder.folder / "project")
    store = folder.folder / "store"
    project.function(READER, space={"params.x": [0, 1]}, store=str(store), limits={"concurrency": 1})
    project.write("helper.py", "def offset(): return int(open('data/offset.txt').read())")
    project.write("data/offset.txt", "10")
    assert "0 reused, 0 continued, 0 retried, 2 new" in job_head.submit(project.folder, "run", "sweep.yaml").out
    assert_only_trials_are_listed_each_with_its_log(job_head, orchestrator.results(store / "sweep").trials)

    project.write("README.md", "With this file, Ray unpacks the folder at another path.")
    assert "2 reused, 0 continued, 0 retried, 0 new" in job_head.submit(project.folder, "run", "sweep.yaml").out
    for gone in (project.folder, *job_head.working_folders):
        shutil.rmtree(gone)

    results = in_process.sweep("results", store / "sweep", "--json")
    assert [(trial["score"], trial["stale"]) for trial in results.trials] == [(10, False), (11, False)]
    assert results.json["warnings"] == []
    assert "will not reproduce" not in in_process.sweep("export", store / "sweep", "--to", "winner").err
    moved = (folder.folder / "winner").rename(folder.folder / "moved")
    assert (moved / "model.txt").read_text() == "10"
    again, _ = piped.run_chain(folder.folder, moved / "spec.yaml")
    assert again.status == 0
    assert again.results.best == results.json["best"]
    assert again.results.score(again.results.ranking.best.losses) == 10


@pytest.mark.skipif(not os.environ.get("SWEEP_TEST_NODES"), reason="run `make test-nodes`")
def test_a_job_is_stopped_and_submitted_again(network):
    head = network.add()
    head.start_ray("--head", "--num-cpus=1", "--metrics-export-port=8080")
    project = Project(head.disk / "project")
    project.function(FUNCTION, space={"params.x": [0, 1]}, tracking=True)
    project.write("helper.py", "def offset(): return int(open('offset.txt').read())")
    project.write("offset.txt", "10")
    shutil.copytree(
        ROOT / "orchestrator", project.folder / "orchestrator", ignore=shutil.ignore_patterns("__pycache__")
    )
    head.env["RAY_API_SERVER_ADDRESS"] = "http://127.0.0.1:8265"

    def submit(name, *options, overrides=(), check=True):
        command = ["python", "-m", "orchestrator", "run", "sweep.yaml", *overrides]
        return head.run(
            RAY,
            "job",
            "submit",
            "--submission-id",
            name,
            "--working-dir",
            "project",
            *options,
            "--",
            *command,
            check=check,
        )

    status = "import urllib.request as r; r.urlopen('http://127.0.0.1:8265/api/jobs/')"
    assert "401" in head.run("python", "-c", status, check=False).stderr
    submit("first", "--no-wait")
    wait_for((head.disk / "running").exists, "the second trial", 200)
    request = f"r.Request('http://{head.address}:8080', headers={{'Authorization': 'Bearer {network.token}'}})"
    metrics = f"import urllib.request as r; print(r.urlopen({request}).read().decode())"
    wait_for(lambda: re.search(r"sweep_best_score\{.*\} 10", head.run("python", "-c", metrics).stdout), "Ray's metrics")
    head.run(RAY, "job", "stop", "first")
    (head.disk / "release").touch()
    log = submit("second").stdout
    assert (
        "1 reused, 1 continued" in log
        and "Store: /mnt/runs/sweep" in log
        and "MLflow: sqlite:////mnt/runs/mlflow.db" in log
    )
    assert "Warning: MLflow" not in log
    trials = orchestrator.results(head.disk / "runs/sweep").trials
    assert [(x["score"], x["metrics"]["first"] > 0, x["metrics"]["shipped"]) for x in trials] == [
        (10, False, 1),
        (11, True, 1),
    ]
    client = MlflowClient(f"sqlite:///{head.disk}/runs/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3 and "second" in [
        run.data.tags.get("ray.job_id") for run in runs
    ]
    assert any(
        f"Trial {trials[1]['id']} of sweep" in path.read_text()
        for path in head.disk.glob("tmp/ray/session_2*/logs/worker-*.out")
    )
    assert submit("wrong", overrides=["no.such=key"], check=False).returncode != 0
