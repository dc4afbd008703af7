import os
import warnings

import pytest

import orchestrator
from orchestrator.core.errors import SpecError
from orchestrator.core.recipe_config import HubName
from orchestrator.core.records import Pin
from orchestrator.recipes import registry
from orchestrator.reporting import score_text, summary
from orchestrator.reporting.export import Export
from orchestrator.spec import loading
from orchestrator.store.sweeps import SweepStore
from tests.results import ledgers
from tests.results.ledgers import HOSTILE, function_spec, read_json
from tests.support import samples
from tests.support.project import Project

WEIGHTS = {"model.safetensors": "numbers", "inner/config.json": "{}"}
TRAIN = """
    import random

    def main(params, trial):
        for step in (1, 2, 3):
            loss = params["x"] + abs(step - 2) + random.random() / 10
            trial.report({"loss": loss}, save=lambda folder: (folder / "model.txt").write_text(repr(loss)))
"""


def exported(results, folder, **options):
    """The export's only trial, and its notes."""
    with warnings.catch_warnings(record=True, action="always") as notes:
        results.export(folder, **options)
    loaded = loading.load(folder / "spec.yaml")
    assert loaded.total == 1
    return loaded.cells[0].first, " ".join(str(note.message) for note in notes)


def three(folder, **options):
    return ledgers.write(function_spec(folder, space={"params.x": [1, 2, 3]}), lambda p, _: p["x"], **options)


class OtherConfig(orchestrator.RecipeConfig):
    rate: float = 0.1
    rounds: int = 1


class OtherRecipe(orchestrator.Recipe):
    config_class = OtherConfig


def test_a_sweep_is_reported_and_exported_where_its_recipe_is_not_installed(tmp_path, monkeypatch, request):
    request.addfinalizer(registry.load.cache_clear)
    spec = {"name": "made", "recipe": "other", "rounds": 5, "space": {"rate": [1, 2, 4]}, "store": str(tmp_path)}
    with monkeypatch.context() as installed:
        installed.setitem(registry.BUILT_IN, "other", f"{__name__}:OtherRecipe")
        written = ledgers.write({**spec, "objective": {"maximize": "loss"}}, lambda p, _: p["rate"], weights=WEIGHTS)
    registry.load.cache_clear()
    results = orchestrator.results(written.outcome.store.address)
    assert "The best rate, 4, is at the upper edge" in results.report(tmp_path / "report.html").read_text()
    with pytest.warns(UserWarning, match="spec.yaml will not reproduce it here"):
        folder = results.export(tmp_path / "out")
    assert (folder / "model.safetensors").read_text() == "numbers"

    monkeypatch.setitem(registry.BUILT_IN, "other", f"{__name__}:OtherRecipe")
    assert loading.load(folder / "spec.yaml").cells[0].first.id == results.best


def test_it_holds_the_weights_the_spec_and_the_provenance(tmp_path):
    results = three(tmp_path, weights=WEIGHTS)
    trial, notes = exported(results, tmp_path / "out")
    assert (trial.id, notes) == (results.best, "")
    assert sorted(os.listdir(tmp_path / "out")) == ["inner", "model.safetensors", "provenance.json", "spec.yaml"]
    facts = read_json(tmp_path / "out/provenance.json")
    assert (facts["git_commit"], facts["versions"], facts["device"]) == ("c0ffee", {"torch": "2.13"}, "cpu")
    assert (facts["score"], facts["inputs"]) == (1, {"function": trial.inputs["function"].identity})
    last = results.trials[-1]["id"]
    assert exported(results, tmp_path / "other", trial=last[:8])[0].id == last


def test_it_overwrites_nothing(tmp_path):
    results = three(tmp_path, weights={"spec.yaml": "the user's own"})
    for taken in (tmp_path, tmp_path / "train.py"):
        with pytest.raises(SpecError, match="overwrites nothing"):
            results.export(taken)
    assert sorted(os.listdir(tmp_path)) == ["runs", "train.py"]
    (tmp_path / "empty").mkdir()
    exported(results, tmp_path / "empty")
    assert (tmp_path / "empty/weights/spec.yaml").read_text() == "the user's own"


@pytest.mark.parametrize("by_spec", [False, True], ids=["folder", "spec"])
def test_text_stays_text_and_secrets_stay_references(tmp_path, monkeypatch, by_spec):
    monkeypatch.setenv("EXPORT_TOKEN", "hunter2-secret")
    params = {"literal": r"\${env:HOME} \\\${x}", "token": "${env:EXPORT_TOKEN}", "url": "${params.token}/${method}"}
    params |= {"copy": "${params.literal}", "number": "1e-5", "no": "no", "nothing": None, "empty": {}, "t": HOSTILE}
    params |= {"layers": [{"size": 1}], "twice": "${calc:2 * params.x}", "x": 0}
    space = {"method": {"grid": {"a": {"params.x": [1, 2]}, "b": {"params.x": 3}}}}
    spec = function_spec(tmp_path, params=params, space=space, seeds=[7, 8], **{"params.init.normal": [0, 1]})
    results = ledgers.write(spec, lambda p, seed: p["x"] - seed / 100, WEIGHTS)
    trial, _ = exported(orchestrator.results(spec) if by_spec else results, tmp_path / "out")
    assert (trial.id, trial.seed) == (results.best, 8)
    assert trial.config.params["url"] == "hunter2-secret/a"
    assert trial.config.params["literal"] == r"${env:HOME} \${x}"
    results.report(tmp_path / "out/report.html")
    assert not any("hunter2" in path.read_text() for path in (tmp_path / "out").rglob("*.*"))


def test_a_built_in_recipe_keeps_its_id_without_its_inactive_keys(tmp_path):
    spec = {**samples.gpt(tmp_path), "name": "gpt", "store": str(tmp_path / "runs")}
    spec["train"]["evaluators"] = {"own": {"type": "lm", "sources": {"text": spec["data"]["train"]}}}
    spec["space"] = {"optimizer.name": ["adamw", "sgd"], "optimizer.momentum": [0.5, 0.9]}
    results = ledgers.write(spec, lambda p, _: {"eval/loss": float(p["optimizer.name"] == "sgd")}, WEIGHTS)
    trial, notes = exported(results, tmp_path / "out")
    assert (trial.id, notes) == (results.best, "")
    assert "momentum" not in (tmp_path / "out/spec.yaml").read_text()


def test_a_script_runs_in_its_own_folder_and_its_outputs_are_copied(tmp_path, monkeypatch):
    keys = {"recipe": "script", "command": ["python", "train.py"], "folder": "code", "arguments": "space"}
    keys |= {"space": {"params.x": [1, 2]}, "objective": {"minimize": "loss"}, "store": str(tmp_path / "runs")}
    Project(tmp_path).write("code/train.py", "print('loss=1')")
    results = ledgers.write(Project(tmp_path).write("sweep.yaml", keys), lambda p, _: p["x"])
    results.outcome.store.files.write(
        results.outcome.store.trial_folder(results.best, "outputs", "model.bin"), b"numbers"
    )
    monkeypatch.chdir(tmp_path / "runs")
    trial, notes = exported(results, tmp_path / "out")
    assert (trial.config.folder, trial.config.arguments.style) == (str(tmp_path / "code"), "space")
    assert trial.config.params == {"x": 1}
    assert "is in `outputs`" in notes and "will not reproduce" not in notes
    assert (tmp_path / "out/outputs/model.bin").read_bytes() == b"numbers"


def test_hub_names_keep_their_commits(tmp_path):
    spec = {"name": "hub", "recipe": "classify", "model.name": "org/model", "data.path": "org/rows"}
    spec["data.tokenizer"] = "org/words"
    names = {"a" * 40: HubName("", "model", "org/model"), "b" * 40: HubName("", "dataset", "org/rows")}
    names["c" * 40] = HubName("", "model", "org/words")
    pins = [Pin(name.pin, "", commit) for commit, name in names.items()]
    results = ledgers.write({**spec, "store": str(tmp_path)}, lambda *_: {"eval/accuracy": 1}, WEIGHTS, extra=pins)
    trial, notes = exported(results, tmp_path / "out")
    assert (trial.config.model.revision, trial.config.data.revision) == ("a" * 40, "b" * 40)
    assert trial.config.data.tokenizer_revision == "c" * 40 and not notes
    assert HubName("data.tokenizer", "model", "org/words", "c" * 40) in trial.config.hub_names()
    assert read_json(tmp_path / "out/provenance.json")["hub"]["data.path"] == {"name": "org/rows", "commit": "b" * 40}


def test_a_pbt_winner_comes_with_the_changes_of_its_donors(tmp_path):
    results = ledgers.write(function_spec(tmp_path, space={"params.x": [1, 2, 3]}), lambda p, _: [9, 8, p["x"]])
    first, second, third = (item.trial for item in results.outcome.ranking.order)
    first.changes = [{"step": 2, "donor": second.id, "params": {"params.x": 20}}]
    second.changes = [
        {"step": 1, "donor": third.id, "params": {"params.x": 10}},
        {"step": 2, "donor": first.id, "params": {"params.x": 99}},  # after it gave its weights
    ]
    trial, notes = exported(results, tmp_path / "out")
    stages = [(x["from_step"], x["trial"], x["params"]["params.x"]) for x in read_json(tmp_path / "out/changes.json")]
    assert stages == [(0, third.id, 3), (1, second.id, 10), (2, first.id, 20)]
    assert trial.config.params == {"x": 3} and "values changed in mid-run" in notes


def test_weights_that_are_gone_and_code_that_has_changed(tmp_path):
    results = three(tmp_path, weights=WEIGHTS)
    results.outcome.store.files.delete(results.outcome.store.trial_folder(results.best))
    with pytest.raises(SpecError, match="--retrain"):
        results.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "train.py").write_text("def main(params, trial): return 'something else'\n")
    with pytest.raises(SpecError, match="content of function has changed"):
        Export(results.outcome, tmp_path / "out").retraining_spec(SweepStore(str(tmp_path), "again"), tmp_path)
    assert "content of function has changed" in exported(results, tmp_path / "out", weights=False)[1]


def test_from_an_s3_address_alone(tmp_path, s3):
    spec = function_spec(tmp_path, space={"params.x": [1, 2]}, store=s3)
    ledgers.write(spec, lambda p, _: p["x"], WEIGHTS)
    results = orchestrator.results(f"{s3}/made")
    assert exported(results, tmp_path / "out")[0].id == results.best
    assert (tmp_path / "out/inner/config.json").read_text() == "{}"


def test_retraining_makes_the_same_weights_again(project):
    project.function(TRAIN, space={"params.x": [1, 2]}, checkpoints={"keep": 1}, seed=5)
    loser = project.run().trials[-1]
    assert loser["checkpoint"] is None
    done = project.sweep("export", "runs/sweep", "--to", "out", "--trial", loser["id"], "--retrain")
    assert "Retraining gave" not in done.err
    assert float((project.folder / "out/model.txt").read_text()) == loser["score"]
    assert read_json(project.folder / "out/provenance.json")["weights"]["retrained"] is True
    assert not list((project.folder / "runs/sweep").glob("retraining/*"))


def test_an_exported_spec_reproduces_a_pruned_trial_in_an_empty_store(project, tmp_path_factory):
    spec = samples.gpt(project.folder) | {"tracking": False, "scheduler": "asha", "limits": {"concurrency": 1}}
    spec["data"]["train"] = "text.txt"
    spec["train"] |= {"duration": 9}
    project.write("sweep.yaml", spec | {"space": {"optimizer.lr": [0.01, 0.003, 0.001, 0.0001]}})
    trials = project.run("checkpoints.keep=all").trials
    elsewhere = Project(tmp_path_factory.mktemp("elsewhere"), project.env, project.children)
    for trial in (trials[0], next(trial for trial in trials if trial["state"] == "pruned")):
        out = project.folder / trial["id"]
        project.sweep("export", "sweep.yaml", "--to", out, "--trial", trial["id"])
        (again,) = elsewhere.sweep("run", out / "spec.yaml", "--json").trials
        assert (again["score"], again["step"]) == (trial["score"], trial["step"])
        with open(f"{again['checkpoint']}/model.safetensors", "rb") as retrained:
            assert retrained.read() == (out / "model.safetensors").read_bytes()


POPULATION = """
    import json, random

    def main(params, trial):
        state = json.loads((trial.checkpoint / "state").read_text()) if trial.checkpoint else {"step": 0, "skill": 0}
        while state["step"] < 6:
            state["step"] += 1
            state["skill"] += params["x"] + params["twice"] + random.random() / 100  # the draws begin anew at each resume
            trial.report({"loss": -state["skill"]}, save=lambda folder: (folder / "state").write_text(json.dumps(state)))
"""


@pytest.mark.parametrize("recipe", ["function", "gpt"])
def test_an_exported_spec_replays_a_pbt_winner(project, recipe):
    if recipe == "function":
        spec = {"params": {"x": 0, "twice": "${calc:2 * params.x}"}, "space": {"params.x": {"uniform": [1, 9]}}}
        project.function(
            POPULATION, **spec, scheduler={"name": "pbt", "every": 2, "quantile": 0.5}, search={"trials": 4}
        )
    else:
        project.write("text.txt", "to be or not to be, that is the question. " * 50)
        spec = {"recipe": "gpt", "data": {"train": "text.txt", "tokenizer": "char"}, "tracking": False}
        spec |= {"model": {"depth": 1, "width": 8, "heads": 1, "context": 8, "dropout": 0.1}, "search": {"trials": 4}}
        spec |= {
            "train": {"duration": "12 steps", "batch_size": 4, "eval_every": "25%"},
            "scheduler": {"name": "pbt", "quantile": 0.5},
        }
        project.write("sweep.yaml", {**spec, "space": {"optimizer.lr": {"loguniform": [1e-4, 1e-2]}}})
    project.run("limits.concurrency=1", "checkpoints.keep=all")
    results = orchestrator.results("runs/sweep")
    chosen = max(
        results.outcome.ranking.order, key=lambda item: len(results.outcome.stages(item.trial, item.report.step))
    )
    assert chosen.was_mutated and "values that changed in mid-run" in score_text.settings_text(results.outcome, chosen)
    assert "values changed at step" in summary.full(results.outcome) and "changes" in results.to_dataframe()
    assert "changed in mid-run" in exported(results, project.folder / "out", trial=chosen.trial.id)[1]
    (again,) = project.sweep("run", "out/spec.yaml", "--json", "store=other").trials
    assert (again["state"], again["score"], again["step"]) == ("completed", chosen.losses[0], chosen.report.step)
