"""What is exported under blocks, constraints and folds, and what cannot be registered or refitted."""

import pytest

import orchestrator
from orchestrator.core.errors import SpecError, SweepError
from tests.results.ledgers import read_json
from tests.results.test_export import exported
from tests.support.in_process import sweep
from tests.support.simulation import Simulation


def simulate(folder, curve, spec):
    Simulation(folder, curve, steps=1, logs=True).run(spec)
    return orchestrator.results(folder / "sim")


def test_with_blocks_a_trial_must_be_named(tmp_path):
    space = {"params.data": ["wine", "iris"], "params.x": [1, 2]}
    results = simulate(tmp_path, lambda params, *_: params["x"], {"space": space, "blocks": ["params.data"]})
    winners = {trial["params"]["params.data"]: trial["id"] for trial in results.trials if trial["score"] == 1}
    for options in ((), ("--trial", "best")):
        refusal = sweep("export", tmp_path / "sim", "--to", tmp_path / "out", *options, status=2).err
        assert all(f"params.data={name}: --trial {trial}" in refusal for name, trial in winners.items())
    assert exported(results, tmp_path / "out", trial=winners["iris"])[0].id == winners["iris"]


def test_where_no_trial_meets_the_constraints_the_nearest_is_exported_only_by_name(tmp_path):
    def curve(params, step, state):
        return {"loss": params["x"], "latency": 10 - params["x"]}

    objective = {"minimize": "loss", "constraints": {"latency": {"max": 5}}}
    results = simulate(tmp_path, curve, {"space": {"params.x": [1, 2]}, "objective": objective})
    nearest = next(trial["id"] for trial in results.trials if trial["params"]["params.x"] == 2)
    with pytest.raises(SweepError, match=f"no winner.*--trial {nearest}"):
        results.export(tmp_path / "out")
    trial, notes = exported(results, tmp_path / "out", trial=nearest)
    assert trial.id == nearest and "breaks objective.constraints" in notes


def test_the_spec_of_a_fold_runs_that_fold_alone(tmp_path):
    results = simulate(tmp_path, lambda params, *_: abs(params["part"] - 1), {"folds": 3, "params.part": "${fold}"})
    trial, notes = exported(results, tmp_path / "out")
    assert trial.id == results.best
    assert f"without the rows of fold {trial.fold}" in notes
    assert read_json(tmp_path / "out/provenance.json")["fold"] == trial.fold
    with pytest.raises(SpecError, match="Use `trial.fold`"):
        results.export(tmp_path / "refit", refit=True)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ((), "--to FOLDER, --register NAME, or both"),
        (("--to=out", "--refit"), "cannot be refitted. A function splits its own data"),
        (("--to=out", "--refit", "--retrain"), "--retrain or --refit, not both"),
        (("--register=m", "--no-weights"), "--register or --no-weights, not both"),
        (("--to=out", "--register=m"), "The recipe function does not say how its weights make predictions"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_is_written(folder, options, refusal):
    simulate(folder.folder, lambda *_: 1, {})
    assert refusal in sweep("export", "sim", *options, status=2).err
    assert not (folder.folder / "out").exists()
