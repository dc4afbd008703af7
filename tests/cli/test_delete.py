import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from orchestrator import api
from orchestrator.api.results_object import Results
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support import servers
from tests.support.piped import run_chain
from tests.support.simulation import Simulation
from tests.tracking.test_follower import runs_of

SIZE = 100_000
TRAIN = f"""
    def main(params, trial):
        trial.report({{"loss": params["x"]}}, save=lambda to: (to / "weights").write_bytes(bytes({SIZE})))
"""


def weights(folder):
    """The files that hold the space, however many links each has."""
    return {x.stat().st_ino for x in folder.folder.rglob("weights")}


def run(folder, name="sweep.yaml", *overrides):
    return Results(run_chain(folder.folder, name, overrides)[0].results)


def test_the_space_is_freed_in_every_tracker_and_other_sweeps_stay(folder):
    tracking = {"tensorboard.folder": "boards", "wandb.mode": "offline", "experiment": "both"}
    folder.function(TRAIN, space={"params.x": [1, 2]}, tracking=tracking)
    run(folder)
    run(folder, "sweep.yaml", "name=other", "params.x=7", "tracking.wandb=false")
    assert len(weights(folder)) == 3 and len(list(folder.folder.rglob("weights"))) == 6
    for answer in ("n\n", ""):
        asked = folder.sweep("delete", "sweep.yaml", stdin=answer, status=1)
        assert all(x in asked.out for x in ("2 trials", "MLflow", "W&B", "TensorBoard")) and len(weights(folder)) == 3

    assert "won the latest run" in folder.sweep("delete", "sweep.yaml", "params.x=2", "--weights", "-y", status=2).err
    folder.sweep("delete", "sweep.yaml", "params.x=1", "--weights", stdin="y\n")
    assert len(weights(folder)) == 2
    assert [bool(x["checkpoint"]) for x in api.results("sweep.yaml").trials] == [True, False]

    shutil.copytree(folder.folder / "runs/sweep", folder.folder / "runs/copy")
    folder.sweep("delete", "runs/copy", "--yes")
    uri = f"sqlite:///{folder.folder}/runs/mlflow.db"
    assert len(runs_of(uri, "both")[2]) == 3 and len(list(folder.folder.glob("boards/sweep/x=*"))) == 2
    assert len(list(folder.folder.glob("runs/sweep/wandb/offline-run-*"))) >= 2

    folder.sweep("delete", "sweep.yaml", "tracking=false", "--yes")
    assert len(weights(folder)) == 1 and [x.name for x in (folder.folder / "boards").iterdir()] == ["other"]
    assert [x["name"] for x in folder.sweep("list", "--json").json["sweeps"]] == ["other"]
    assert not (folder.folder / "runs/sweep").exists()
    with contextlib.closing(sqlite3.connect(folder.folder / "runs/mlflow.db")) as database:
        assert database.execute("SELECT count(*) FROM runs").fetchone() == (2,)


def test_weights_that_another_sweep_needs_and_a_running_sweep_are_refused(folder):
    folder.function(TRAIN, space={"params.x": [1, 2]})
    folder.write(
        "next.yaml", {"extends": "sweep.yaml", "needs.a": "sweep.yaml", "params": {"x": 5, "start": "${weights:a}"}}
    )
    run(folder, "next.yaml")
    assert "next needs the weights" in folder.sweep("delete", "sweep.yaml", "--yes", status=2).err
    assert "all weights would go" in folder.sweep("delete", "sweep.yaml", "params.x=9", "--weights", "-y", status=2).err
    with contextlib.closing(Journal(SweepStore("runs", "next"))):
        assert "is running" in folder.sweep("delete", "next.yaml", "--yes", status=2).err
    assert len(weights(folder)) == 3
    for name in ("next.yaml", "sweep.yaml"):
        folder.sweep("delete", name, "--yes")
    assert not weights(folder)


@pytest.mark.long
def test_an_experiment_from_an_override_is_cleaned_and_weights_that_the_sweep_itself_needs_stay(folder, monkeypatch):
    folder.function(TRAIN, space={"params.x": [1, 2, 3]}, tracking=True)
    first = run(folder, "sweep.yaml", "tracking.experiment=named").trials[0]["checkpoint"]
    folder.sweep("delete", "sweep.yaml", "space.params.x=[1,2]", "--weights", "-y")
    assert len(weights(folder)) == 2
    monkeypatch.setenv("START", first)
    run(folder, "sweep.yaml", "params.x=1", "params.start=${env:START}", "tracking=false")
    assert "that the sweep sweep needs stay" in folder.sweep("delete", "runs/sweep", "--weights", "-y").out
    assert len(weights(folder)) == 2 and Path(first, "weights").exists()


def test_a_scripts_own_saves_are_weights_too(folder):
    folder.write("train.sh", "echo $1 > $SWEEP_TRIAL_CHECKPOINT/weights; touch $SWEEP_TRIAL_FOLDER/notes; echo loss=$1")
    spec = {"recipe": "script", "command": ["bash", "train.sh", "${params.x}"], "arguments": "none", "tracking": False}
    folder.write("sweep.yaml", spec | {"space.params.x": [1, 2], "objective.minimize": "loss"})
    second = run(folder).trials[1]["id"]
    assert f"{second}  params.x=2" in folder.sweep("delete", "sweep.yaml", "params.x=1", "--weights", "-y").out
    assert {x.read_text() for x in folder.folder.rglob("weights")} == {"1\n"}
    assert len(list(folder.folder.rglob("notes"))) == 2


def test_only_what_a_sweep_wrote_goes_also_where_it_is_damaged(folder):
    for name in ("metrics/mine.py", "claims/2024.csv", "claims/202401.json", "format.json"):
        folder.write(f"project/{name}", '{"version": 1}')
    assert "No sweep has run" in folder.sweep("delete", "project", "--yes", status=2).err
    Simulation(folder.folder / "runs", lambda *_: 1, logs=True).run({})
    shutil.rmtree(folder.folder / "runs/sim/ledger")
    folder.write("runs/sim/notes.txt", "mine")
    assert "notes.txt" in folder.sweep("delete", "runs/sim", "--yes").out
    assert [x.name for x in (folder.folder / "runs/sim").iterdir()] == ["notes.txt"]


def test_a_bucket_and_a_server_are_emptied_and_a_dead_server_loses_nothing(folder, s3, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    with servers.mlflow_server(home, port := servers.free_port()):
        folder.function(TRAIN, params={"x": 1}, store=s3, tracking={"uri": f"http://127.0.0.1:{port}"})
        for name in ("sweep", "sweep2"):
            run(folder, "sweep.yaml", f"name={name}")
        assert len(list(home.rglob("weights"))) == 2
        assert [x["name"] for x in folder.sweep("list", s3, "--json").json["sweeps"]] == ["sweep2", "sweep"]
        folder.sweep("delete", "sweep.yaml", "--yes")
        assert len(list(home.rglob("weights"))) == 1 and runs_of(f"http://127.0.0.1:{port}", "sweep")[1:] == ([], [])
    assert "store is untouched" in folder.sweep("delete", f"{s3}/sweep2", "--yes", status=1).err
    assert api.results(f"{s3}/sweep2").trials[0]["checkpoint"]
    folder.sweep("delete", f"{s3}/sweep2", "--yes", "--store-only")
    assert list(SweepStore(s3, "").files.list("")) == ["format.json"]
