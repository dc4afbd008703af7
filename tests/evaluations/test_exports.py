"""Exports of sweeps whose objective is evaluated, whose folds go to a function, or that have test rows."""

import csv
import shutil

import pytest

import orchestrator
from orchestrator.api import retraining
from tests.results.ledgers import read_json
from tests.results.test_export import exported
from tests.support import in_process, piped, samples

COMMAND = """
    import pathlib, sys

    print(f"accuracy={int(pathlib.Path(sys.argv[1], 'weights.txt').read_text()) / 10}")
"""
FOLDS = """
    def main(params, trial):
        held_out = str(trial.fold)
        trial.report({"loss": params["x"]}, save=lambda folder: (folder / "held_out.txt").write_text(held_out))
"""


@pytest.fixture(autouse=True)
def retraining_without_ray(tmp_path, monkeypatch):
    monkeypatch.setattr(retraining, "run_to_end", lambda spec, address: piped.run_chain(tmp_path, spec)[0].results)


@pytest.mark.parametrize("program", [{"function": "bench.py:score"}, {"command": ["python", "judge.py", "{weights}"]}])
def test_an_evaluated_objective_is_scored_again_from_another_folder(folder, sweep, monkeypatch, program):
    folder.write("judge.py", COMMAND)
    results = sweep.run({"evaluate": {"bench": program}, "objective": {"maximize": "bench/accuracy"}})
    shutil.rmtree(results.trials[0]["checkpoint"])
    (folder.folder / "elsewhere").mkdir()
    monkeypatch.chdir(folder.folder / "elsewhere")
    ended = in_process.sweep("export", results.outcome.store.address, "--retrain", "--to", "out")
    assert "Retraining gave" not in ended.err and "will not reproduce" not in ended.err
    provenance = read_json("out/provenance.json")
    assert provenance["score"] == provenance["evaluations"]["bench"]["metrics"]["bench/accuracy"] == 0.3
    assert provenance["weights"]["retrained"]


def test_a_function_is_refitted_without_a_fold(folder, sweep):
    folder.write("train.py", FOLDS)
    results = sweep.run({"folds": 2, "evaluate": None, "space": {"params.x": [1, 2]}})
    trial, _ = exported(results, folder.folder / "out", refit=True)
    assert (trial.config.params["x"], folder.lines("out/held_out.txt")) == (1, ["None"])


def test_a_functions_refit_gives_the_weights_of_the_step_at_which_the_winner_scored(folder, sweep):
    source = """
        def main(params, trial):
            for step in range(1, 5):
                loss = abs(step - 2) if trial.fold is not None else -step
                trial.report({"loss": loss}, step=step, save=lambda folder: (folder / "step").write_text(str(step)))
    """
    folder.write("train.py", source)
    exported(sweep.run({"folds": 2, "evaluate": None, "space": {"params.x": [1]}}), folder.folder / "out", refit=True)
    assert folder.lines("out/step") == ["2"]


def test_a_refit_of_folds_is_scored_on_the_test_rows(folder):
    spec = samples.classify(folder.folder)
    with open("test.csv", "w", newline="") as file:
        rows = [(f"so so {text}", label) for text, label in samples.labelled_rows(12, seed=1)]
        csv.writer(file).writerows([("text", "label"), *rows])
    spec["data"]["test"] = "test.csv"
    address = piped.run_sweep(folder.folder, spec | {"folds": 2}).outcome.store.address
    results = orchestrator.results(address)

    trial, notes = exported(results, folder.folder / "fold")
    assert trial.id == results.best and "lacks" not in notes
    assert str(folder.folder / "test.csv") in (folder.folder / "fold/spec.yaml").read_text()

    ended = in_process.sweep("export", address, "--refit", "--to", "whole")
    provenance = read_json("whole/provenance.json")
    own, selected = (facts["evaluations"]["test"]["metrics"] for facts in (provenance, provenance["selection"]))
    assert own["test/loss"] != selected["test/loss"]
    assert "These weights have test/" in ended.out and "95% interval" in ended.out
    assert provenance["fold"] is None and provenance["config"]["data"]["train_on_validation"]
