"""Our own fixes make trials stale, and a refresh survives a kill."""

import importlib
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.core.history import History
from orchestrator.core.records import Definition, Imported, Start, StateChange
from orchestrator.driver.stale_trials import OnStale
from orchestrator.outcomes.migrations.correction import Correction
from orchestrator.outcomes.staleness import Staleness
from orchestrator.recipes import registry
from orchestrator.store import refresh
from orchestrator.store.sweeps import SweepStore
from orchestrator.trial.overlay import content_of
from tests.support.corrections import add_correction
from tests.support.simulation import Killed, Simulation

SPEC = {"space": {"params.x": [1, 2, 3]}}
FIX = Correction("large values were misread", lambda record: record.config["params"]["x"] > 1)


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_a_built_in_recipe_has_one_correction_for_each_revision(name):
    migrations = importlib.import_module(f"orchestrator.outcomes.migrations.{name}")
    assert registry.load(name).revision == len(migrations.ALL)


def test_a_correction_marks_only_earlier_trials_that_it_affects(tmp_path, monkeypatch):
    simulation = Simulation(tmp_path, lambda params, *_: params["x"], steps=2)
    simulation.run(SPEC)
    add_correction(monkeypatch, FIX)
    results = simulation.run({"space": {"params.x": [1, 2, 3, 4]}}, on_stale=OnStale.LEAVE)
    assert [x["stale"] for x in results.trials] == [False, False, True, True]
    assert "2 of 4 trials are stale: they ran before a fix: large values were misread" in results.warnings[0]
    simulation.curve = lambda params, *_: -params["x"]
    assert [(x["score"], x["stale"]) for x in simulation.run(SPEC).trials] == [
        (-3, False),
        (-2, False),
        (1, False),
    ]


def test_the_trials_of_format_1_are_marked_too(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "store/released/format-1", tmp_path / "old")
    assert not any(x["stale"] for x in orchestrator.results(tmp_path / "old/store/sweep").trials)
    add_correction(monkeypatch, Correction("all was wrong"))
    assert all(x["stale"] for x in orchestrator.results(tmp_path / "old/store/sweep").trials)


def test_prepared_data_is_made_again_after_a_correction(project):
    source = (
        "def main(params, trial):\n    trial.shared('rows', lambda _: print(1, file=open('built', 'a')))\n    return 1"
    )
    project.function(source, space={"params.x": [2, 3]}, limits={"concurrency": 1})
    project.run()
    fix = """
    from orchestrator.outcomes.migrations import correction, function
    from orchestrator.recipes.function.recipe import FunctionRecipe

    function.ALL += (correction.Correction("rows"),)
    FunctionRecipe.revision += 1
    FunctionRecipe.data_revision += 1
    """
    project.write("fixed/sitecustomize.py", fix)
    project.env["PYTHONPATH"] = str(project.folder / "fixed")
    assert len(project.lines("built")) == 1 and "2 refreshed" in project.run("--refresh").err
    assert len(project.lines("built")) == 2


def test_a_trial_that_ran_two_versions_stays_stale_under_either(tmp_path):
    history = History()
    history.apply(Definition("t", "t", None, 0, {}, {}, 0, {"function": f"{tmp_path}/f.py:main"}, {"function": ""}))
    for resumed, content in ((False, content_of(b"old")), (True, content_of(b"new"))):
        for record in (
            Start("t", 0, 0, resumed, None, 0, None, None),
            Imported("t", {"m.py": content}),
            StateChange("t", "paused"),
        ):
            history.apply(record)
    (tmp_path / "m.py").write_text("new")
    staleness = Staleness("function", [], SweepStore(str(tmp_path), "s"), history)
    assert staleness.reasons(history.trials["t"]) == ["m.py changed since they imported it"]
    history.apply(Start("t", 0, 0, False, None, 0, None, None))
    assert staleness.reasons(history.trials["t"]) == []


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_a_refresh_that_is_killed_before_the_files_move_loses_none(tmp_path, monkeypatch, request, store):
    simulation = Simulation(
        request.getfixturevalue("s3") if store == "s3" else tmp_path, lambda params, *_: params["x"], steps=1
    )
    before = simulation.run(SPEC)
    files, name = before.outcome.store.files, before.trials[-1]["id"]
    files.write(before.outcome.store.trial_folder(name, "outputs/old"), b"old")
    add_correction(monkeypatch, FIX)
    moving = refresh.finish_moving

    def die(journal):
        if journal.history.trials[name].archived_sweeps:
            raise Killed

    monkeypatch.setattr(refresh, "finish_moving", die)
    assert simulation.run(SPEC) is None
    monkeypatch.setattr(refresh, "finish_moving", moving)
    after = simulation.run(SPEC)
    (aside,) = after.outcome.find(name).archived_sweeps
    assert not after.outcome.stale and not files.list(before.outcome.store.trial_folder(name, "outputs"))
    assert files.read(f"{aside}/trials/{name}/outputs/old") == b"old"
    old = orchestrator.results(files.address(aside)).trials
    assert [(x["score"], bool(x["checkpoint"])) for x in old] == [(1, False), (2, True), (3, True)]


def test_trials_that_were_pruned_against_a_stale_one_run_again(tmp_path, monkeypatch):
    spec = {**SPEC, "scheduler": "asha"}
    simulation = Simulation(tmp_path, lambda params, step, _: params["x"] + 1 / step)
    assert [x["state"] for x in simulation.run(spec).trials] == ["completed", "pruned", "pruned"]
    add_correction(monkeypatch, Correction("flattered", lambda x: x.params["params.x"] == 1))
    simulation.curve = lambda params, step, _: (9 if params["x"] == 1 else params["x"]) + 1 / step
    best = simulation.run(spec).trials[0]
    assert (best["params"], best["state"]) == ({"params.x": 2}, "completed")
