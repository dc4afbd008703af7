"""MLflow is a view of the store."""

import contextlib
import math
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from mlflow import MlflowClient

from orchestrator.core.records import Report, Retraction
from orchestrator.outcomes.migrations.correction import Correction
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Job
from orchestrator.tracking.follower import Follower
from orchestrator.tracking.mlflow.adapter import MlflowAdapter
from orchestrator.tracking.mlflow.limits import legal_name
from orchestrator.tracking.mlflow.target import Target
from tests.support import servers
from tests.support.corrections import add_correction
from tests.support.simulation import Simulation


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db")


def runs_of(uri, experiment, **options):
    """The client, the parent runs and the trials' runs."""
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id], **options)
    children = [run for run in runs if "sweep.trial" in run.data.tags]
    return client, [run for run in runs if run not in children], children


def follow(folder, target, max_points=None, experiment=None, say=lambda **_: None):
    job = Job(
        store=str(folder),
        name="sim",
        uri=target.uri,
        experiment=experiment or folder.name,
        tags={"team": "a"},
        max_points=max_points,
    )
    return Follower(SweepStore(str(folder), "sim"), MlflowAdapter(job, say), job, say)


def mirror(*arguments, **options):
    follower = follow(*arguments, **options)
    while follower.push(last=True):
        pass
    return follower


def test_one_run_for_each_trial_and_no_point_twice_across_resumes(tmp_path, target):
    def curve(params, step, state):
        if params["x"] == 5:
            raise ValueError("no good")
        return {
            "pass@1": math.nan
            if (params["x"], step) == (0, 3)
            else params["x"] + abs(step - 2) * (5 - params["x"]) ** 2
        }

    simulation = Simulation(tmp_path, curve, steps=4)
    spec = {
        "space": {"params.x": [3, 0, 1, 5, 2]},
        "params": {"x": 0, "long": "y" * 10_000},
        "objective": {"minimize": "pass@1"},
    }
    for die_after in (3, 6):
        simulation.run(spec, die_after=die_after)
        mirror(tmp_path, target)
    results = simulation.run(spec)
    mirror(tmp_path, target)
    mirror(tmp_path, target)
    assert max(Counter(simulation.evaluated).values()) > 1  # steps really were repeated
    client, (parent,), runs = runs_of(
        target.uri, tmp_path.name, order_by=[f"metrics.`{legal_name('best/pass@1')}` ASC"]
    )
    names = [f"x={trial['params']['params.x']} ({trial['id'][:6]})" for trial in results.trials[:3]]
    assert [run.info.run_name for run in runs[:3]] == names and len(runs) == 5
    assert {run.data.params["params.x"]: run.info.status for run in runs} == {
        **dict.fromkeys("123", "FINISHED"),
        "0": "FAILED",
        "5": "FAILED",
    }
    assert any("no good" in run.data.tags.get("sweep.error", "") for run in runs)
    for run in runs[:3]:
        assert sorted(point.step for point in client.get_metric_history(run.info.run_id, legal_name("pass@1"))) == [
            1,
            2,
            3,
            4,
        ]
        assert (run.data.tags["mlflow.parentRunId"], run.data.tags["team"]) == (parent.info.run_id, "a")
    assert "y" * 10_000 in Path(client.download_artifacts(runs[0].info.run_id, "config.yaml")).read_text()
    assert parent.data.tags["sweep.best"] == results.best and parent.info.status != "RUNNING"


def test_names_become_legal_and_stay_apart():
    from mlflow.utils.validation import _validate_metric_name

    names = ["pass@1", "pass#1", "pass_1", "a//b", "a/b", "../a", "/a", "a/", ".", "", "x" * 300, "x" * 301, "损失"]
    for name in names:
        _validate_metric_name(legal_name(name))
    assert len(set(map(legal_name, names))) == len(names) and legal_name("eval/loss") == "eval/loss"


FUNCTION = """
import os, time

def main(params, trial):
    while params["x"] < 3 and not os.path.exists("release"):
        time.sleep(0.05)
    trial.log({"warm": 1}, step=0)
    note = trial.folder / "note.txt"
    note.write_text("hello")
    trial.log_artifact(note)
    trial.report({"loss": params["x"]}, save=lambda folder: (folder / "w").write_text(str(params["x"])))
"""


def copies(client, runs):
    return {
        run.data.params["params.x"]: sorted(item.path for item in client.list_artifacts(run.info.run_id))
        for run in runs
    }


def test_two_sweeps_share_a_store_and_sync_rebuilds_it(project):
    project.function(
        FUNCTION, space={"params.x": [4, 3]}, checkpoints={"keep": 1}, limits={"concurrency": 1}, tracking=True
    )
    drivers = [project.start("run", "sweep.yaml", "--json", f"name={name}") for name in ("sweep", "other")]
    finished = [project.finish(driver) for driver in drivers]
    uri = f"sqlite:///{project.folder}/runs/mlflow.db"
    for name, result in zip(("sweep", "other"), finished, strict=True):
        client, (parent,), runs = runs_of(uri, name)
        assert {run.info.run_id for run in runs} == {trial["mlflow_run_id"] for trial in result.trials}
        assert parent.info.status == "FINISHED" and [x.path for x in client.list_artifacts(parent.info.run_id)] == [
            "spec.yaml"
        ]
    project.write("release", "")
    project.run("space.params.x=[4,3,2]")
    assert "checkpoint" in copies(client, runs_of(uri, "sweep")[2])["3"]  # the first run has kept it
    project.sweep("delete", "runs/sweep", "--weights", "--yes")
    expected = {"2": ["checkpoint", "config.yaml", "note.txt"], **{x: ["config.yaml", "note.txt"] for x in "34"}}
    assert copies(client, runs_of(uri, "sweep")[2]) == expected
    project.sweep("sync", "runs/sweep", "tracking.uri=sqlite:///empty.db")
    client, _, runs = runs_of(f"sqlite:///{project.folder}/empty.db", "sweep")
    assert copies(client, runs) == expected and all(run.data.metrics["warm"] == 1 for run in runs)


def test_a_server_that_stops_in_mid_sweep_costs_nothing(project):
    with servers.mlflow_server(project.folder, servers.free_port()) as (server, address):
        project.function(
            FUNCTION,
            space={"params.x": [3, 2, 1]},
            checkpoints={"keep": 1},
            limits={"concurrency": 1},
            tracking={"uri": address},
        )
        driver = project.start("run", "sweep.yaml", "--json")
        servers.wait_for(
            lambda: len(SweepStore(str(project.folder / "runs"), "sweep").tracked().get("runs", ())) == 2, "two runs"
        )
        os.killpg(server.pid, signal.SIGSTOP)  # worse than dead: it takes connections, and never answers
        project.write("release", "")
        finished = project.finish(driver)
        assert [trial["state"] for trial in finished.trials] == ["completed"] * 3 and "sweep sync" in finished.err
        os.killpg(server.pid, signal.SIGCONT)
        best = project.run().trials[0]
        client, (parent,), runs = runs_of(address, "sweep")
        assert [run.info.status for run in (parent, *runs)] == ["FINISHED"] * 4
        assert [x for x, paths in copies(client, runs).items() if "checkpoint" in paths] == ["1"]
        assert (
            Path(client.download_artifacts(best["mlflow_run_id"], "checkpoint/w", str(project.folder))).read_text()
            == "1"
        )


def test_a_refreshed_trial_gets_a_new_run_and_its_old_one_leaves_the_sort(tmp_path, target, monkeypatch):
    simulation, spec = Simulation(tmp_path, lambda params, *_: params["x"], steps=2), {"space": {"params.x": [1, 2]}}
    simulation.run(spec)
    mirror(tmp_path, target)
    add_correction(monkeypatch, Correction("fixed", lambda record: record.params["params.x"] == 1))
    simulation.curve = lambda *_: 7
    results = simulation.run(spec)
    for uri in (target, target, Target(f"sqlite:///{tmp_path}/empty.db")):
        mirror(tmp_path, uri)
        client, _, runs = runs_of(uri.uri, tmp_path.name, order_by=["metrics.`best/loss` ASC"])
        assert [(x.data.tags["sweep.state"], x.data.metrics["loss"]) for x in runs] == [
            ("completed", 2),
            ("completed", 7),
            ("stale", 1),
        ]
        assert SweepStore(str(tmp_path), "sim").tracked()["runs"][results.trials[1]["id"]] == runs[1].info.run_id
        assert len(client.get_metric_history(runs[1].info.run_id, "loss")) == 2


def test_reports_that_are_taken_back_leave_the_trials_run(tmp_path, target):
    simulation = Simulation(tmp_path, lambda *_: 7, steps=3)
    name = simulation.run({}).best
    mirror(tmp_path, target)
    with contextlib.closing(Journal(SweepStore(str(tmp_path), "sim"))) as journal:
        journal.emit(Retraction(name))
        journal.emit(Report(name, 1, 1, {"loss": 5}, 0, False, None))
        journal.flush()
    for uri in (target, target, Target(f"sqlite:///{tmp_path}/empty.db")):
        mirror(tmp_path, uri)
        client, _, [run] = runs_of(uri.uri, tmp_path.name)
        assert [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, "loss")] == [(1, 5)]
