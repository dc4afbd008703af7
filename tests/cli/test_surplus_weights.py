"""The summary says what lies beyond `checkpoints.keep`, `sweep delete --weights` frees it, and chains lose nothing."""

import contextlib
from pathlib import Path

import pytest
import yaml

from orchestrator import api
from orchestrator.core.errors import SpecError
from orchestrator.store.journal import Journal
from orchestrator.store.sweeps import SweepStore
from tests.support.in_process import sweep
from tests.support.piped import run_chain, run_sweep

TRAIN = """
    import helper

    def main(params, trial):
        trial.report({"loss": params["x"]}, save=lambda to: (to / "weights").write_text(helper.TEXT * 1000))
"""
UP = {"recipe": "function", "function": "train.py:main", "objective.minimize": "loss"}
DOWN = {"extends": "sweep.yaml", "needs.up": "sweep.yaml", "params": {"x": 5, "start": "${weights:up}"}}


@pytest.fixture
def project(folder):
    folder.write("helper.py", "TEXT = 'a'")
    folder.function(TRAIN, space={"params.x": [4, 5, 6]})
    folder.write("down.yaml", DOWN)
    return folder


def run(project, spec="sweep.yaml", *overrides):
    return run_chain(project.folder, spec, overrides)[0].results


def refresh(project, text, store=None):
    project.write("helper.py", f"TEXT = {text!r}")
    keys = UP | {"space.params.x": [4, 5, 6], "checkpoints.keep": 1} | ({"store": store} if store else {})
    return run_sweep(project.folder, keys, name="sweep")


def stored(location):
    """Return the first letter of each file of weights in a store."""
    files = SweepStore(location, "").files
    return sorted(files.read(name)[:1].decode() for name in files.list("") if name.endswith("/weights"))


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_the_summary_names_what_the_command_frees(project, request, kind):
    store = request.getfixturevalue("s3") if kind == "bucket" else str(project.folder / "runs")
    run(project, "sweep.yaml", f"store={store}", "space.params.x=[4,5,9]")
    assert "Beyond" not in sweep("results", f"{store}/sweep").out
    refresh(project, "b", store)
    run(project, "sweep.yaml", f"store={store}", "space.params.x=[4,5,6,1]", "checkpoints.keep=1")
    (line,) = [line for line in sweep("results", f"{store}/sweep").out.splitlines() if "Beyond" in line]
    assert "in 1 ranked trial and 1 trial outside the space and 2 replaced stale trials" in line
    (row,) = sweep("list", store, "--json").json["sweeps"]
    assert len(row["archives"]) == 1 and stored(store) == list("aaabb")

    deleted = sweep(*line.partition("that: sweep ")[2].split(), "-y").out
    assert deleted.count(f"(replaced stale trial, in {row['archives'][0]})") == 2
    assert line.partition("take ")[2].partition(". To")[0] in deleted and stored(store) == ["b"]
    assert "Beyond" not in sweep("results", f"{store}/sweep").out
    sweep("delete", f"{store}/sweep", "-y")
    assert not [name for name in SweepStore(store, "").files.list("") if name.startswith("sweep")]


def test_a_finished_downstream_sweep_outlives_a_new_winner_and_a_deletion(project):
    best = run(project, "down.yaml").best
    run(project, "sweep.yaml", "space.params.x=[1,2,3,4,5,6]")
    assert "that the sweep down needs stay" in sweep("delete", "runs/sweep", "--weights", "-y").out
    assert [trial["score"] for trial in api.results("runs/sweep").trials if trial["checkpoint"]] == [1, 2, 3, 4]
    assert api.results("down.yaml").best == best
    assert "will not reproduce" not in sweep("export", "down.yaml", "--to", "out").err


def test_weights_of_a_run_that_never_finished_stay_if_another_sweep_needs_them(project):
    keys = UP | {"space.params.x": [4, 5], "checkpoints.keep": "all"}
    needed, other = (trial["checkpoint"] for trial in run_sweep(project.folder, keys, name="sweep").trials)
    history = SweepStore("runs", "sweep").history()
    history.runs[-1].end = None
    Journal(SweepStore("runs", "sweep"), replace=lambda _: history).close()
    run(project, "sweep.yaml", "name=down", "params.x=1", f"params.start={needed}")
    run(project, "sweep.yaml", "space.params.x=[1,4,5]", "checkpoints.keep=1")
    assert Path(needed).exists() and not Path(other).exists()


def test_the_path_of_replaced_weights_never_leads_to_new_ones(project):
    paths = [Path(refresh(project, text).trials[0]["checkpoint"]) for text in "abc"]
    assert [path.exists() for path in paths] == [False, False, True]


def test_a_reruns_weights_are_followed_by_their_name(project):
    refresh(project, "a")
    refresh(project, "b")
    run(project, "down.yaml")
    refresh(project, "c")
    sweep("delete", "runs/sweep", "--weights", "-y")
    sweep("export", "runs/down", "--to", "out")
    start = yaml.safe_load((project.folder / "out/spec.yaml").read_text())["params"]["start"]
    assert Path(start, "weights").read_text()[0] == "b" and stored("runs") == list("bbc")


def test_the_same_weights_under_a_new_name_rerun_nothing_downstream(project):
    project.function(TRAIN.replace("helper.TEXT", "helper.TEXT[0]"), space={"params.x": [4, 5, 6]})
    project.write("read.py", "def main(params, trial):\n    return len(open(params['start'] + '/weights').read())")
    project.write("down.yaml", DOWN | {"function": "read.py:main"})
    run(project, "down.yaml")
    refresh(project, "ab")
    assert run_chain(project.folder, "down.yaml")[1] == 0


def test_needed_weights_are_followed_into_the_archive(project):
    run(project, "down.yaml")
    with contextlib.closing(Journal(SweepStore("runs", "down"))), pytest.raises(SpecError, match="down is running"):
        refresh(project, "b")
    refresh(project, "b")
    sweep("delete", "runs/sweep", "--weights", "-y")
    (archive,) = project.folder.glob("runs/sweep.*")
    assert "down needs the weights" in sweep("delete", archive, "-y", status=2).err
    sweep("export", "runs/down", "--to", "out")
    start = yaml.safe_load((project.folder / "out/spec.yaml").read_text())["params"]["start"]
    assert [Path(start, "weights")] == list(archive.rglob("weights")) and stored("runs") == list("aab")
