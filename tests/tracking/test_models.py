"""The winner of a built-in recipe is a model in MLflow, which can be registered, refitted and loaded without us."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

import orchestrator
from orchestrator.api import retraining
from orchestrator.core.errors import SpecError
from orchestrator.store.sweeps import SweepStore
from orchestrator.tracking.adapter import Job, ignore_news
from orchestrator.tracking.follower import Follower
from orchestrator.tracking.mlflow.adapter import MlflowAdapter
from tests.support import piped, samples
from tests.support.in_process import sweep

VALIDATION = [(f"so {text}", label) for text, label in samples.labelled_rows(30, seed=1)]
PREDICT = """
import json, sys

sys.modules["orchestrator"] = None  # so that importing it fails
import mlflow

uri, requests = json.load(sys.stdin)
mlflow.set_tracking_uri(uri)
print(json.dumps([mlflow.pyfunc.load_model(model).predict(texts, params) for model, texts, params in requests]))
"""


class Tracked:
    """Sweeps that share a store and its MLflow, which a follower in this process fills."""

    def __init__(self, folder):
        self.folder = folder
        self.store = str(folder / "runs")
        self.uri = f"sqlite:///{self.store}/mlflow.db"

    @property
    def client(self):
        return MlflowClient(self.uri)

    def run(self, name, keys):
        piped.run_sweep(self.folder, {**keys, "tracking": True}, name)
        job = Job(store=self.store, name=name, uri=self.uri, experiment=name)
        Follower(SweepStore(self.store, name), MlflowAdapter(job, ignore_news), job, ignore_news).push(last=True)
        return orchestrator.results(f"{self.store}/{name}")

    def models(self, name):
        return self.client.search_logged_models([self.client.get_experiment_by_name(name).experiment_id])


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    return Tracked(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def without_ray_or_writer(tmp_path, monkeypatch):
    """Retraining runs on piped workers, and MLflow is up to date already."""

    def run_to_end(spec, address):
        return piped.run_chain(tmp_path, spec)[0].results

    monkeypatch.setattr(retraining, "run_to_end", run_to_end)
    monkeypatch.setattr("orchestrator.commands.mlflow_sync.catch_up", lambda store, tracking: None)


def classifier(folder, rates):
    spec = samples.classify(folder)
    with open(folder / "validation.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *VALIDATION])
    spec["data"]["validation"] = str(folder / "validation.csv")
    spec["train"] = {"duration": 40, "batch_size": 15, "eval_every": 20}
    return spec | {"optimizer": {}, "space": {"optimizer.lr": rates}, "objective": {"minimize": "eval/loss"}}


def model_uri(results):
    return f"runs:/{results.trials[0]['mlflow_run_id']}/model"


def test_each_recipes_winner_predicts_without_our_package(tracked, tmp_path):
    moods = tracked.run("moods", classifier(tmp_path, [0.0001, 0.02]))
    chat = samples.chat(tmp_path) | {"evaluation": {"metric": "bleu"}, "generation": {"max_new_tokens": 4}}
    answering = tracked.run("answering", chat)
    gpt = samples.gpt(tmp_path)
    (tmp_path / "text.txt").write_text("abcde" * 400)
    gpt["train"] |= {"duration": 60, "eval_every": "100%"}
    continuing = tracked.run("continuing", gpt)
    (predictions,) = Path(tracked.store, "answering").rglob("predictions-step-4.csv")
    scored = list(csv.DictReader(predictions.read_text().splitlines()))

    texts = [text for text, _ in VALIDATION]
    requests = [
        (model_uri(moods), texts, None),
        (moods.export(register="moods"), texts, None),
        (model_uri(answering), [row["instruction"] for row in scored], None),
        (model_uri(continuing), ["abc", "de" + "abcde" * 5], {"max_new_tokens": 20}),
    ]
    shutil.rmtree(tmp_path / "bert")
    ended = subprocess.run(
        [sys.executable, "-c", PREDICT], input=json.dumps([tracked.uri, requests]), capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    labels, registered_labels, answers, continuations = json.loads(ended.stdout.splitlines()[-1])

    accuracy = sum(label == truth for label, (_, truth) in zip(labels, VALIDATION, strict=True)) / len(labels)
    assert accuracy == pytest.approx(moods.trials[0]["metrics"]["eval/accuracy"])
    assert len(set(labels)) > 1 and registered_labels == labels
    assert answers == [row["prediction"] for row in scored] and any(answers)
    assert continuations == ["deabc" * 4, "abcde" * 4]

    (model,) = tracked.models("answering")
    folder = Path(model.artifact_location.removeprefix("file://"))
    requirements = (folder / "requirements.txt").read_text()
    assert re.findall(r"^(\w+)==[\d.]+$", requirements, re.MULTILINE) == ["mlflow", "torch", "transformers", "peft"]
    stored = Path(answering.trials[0]["checkpoint"], "adapter_model.safetensors")
    assert stored.samefile(folder / "weights" / stored.name)


def test_a_winner_is_registered_once_and_outlives_its_successor_and_its_sweep(tracked, tmp_path):
    def run(*steps):
        keys = {"space": {"train.duration": list(steps)}, "objective": {"maximize": "train/tokens"}}
        return tracked.run("growing", samples.classify(tmp_path) | {"train": {"batch_size": 7}} | keys).best

    address = f"{tracked.store}/growing"
    first = run(1)
    second = run(1, 2)
    assert [model.tags["sweep.trial"] for model in tracked.models("growing")] == [second] != [first]

    assert f"Registered trial {second} of growing as models:/kept/1" in sweep("export", address, "--register=kept").out
    again = sweep("export", address, "--register=kept", "--to", tmp_path / "out")
    assert f"Already registered trial {second} of growing as models:/kept/1" in again.out
    assert (tmp_path / "out/model.safetensors").exists()

    third = run(1, 2, 3)
    assert orchestrator.results(address).export(register="kept") == "models:/kept/2"
    assert {model.tags["sweep.trial"] for model in tracked.models("growing")} == {second, third}

    sweep("delete", address, "--yes")
    versions = tracked.client.search_model_versions("name = 'kept'")
    assert sorted((version.version, version.tags["sweep.trial"]) for version in versions) == [(1, second), (2, third)]
    for version in versions:
        assert Path(version.source.removeprefix("file://"), "weights/model.safetensors").exists()


def test_a_refit_trains_on_all_rows_to_the_winners_step_and_is_registered_once(tracked, tmp_path, monkeypatch):
    spec = classifier(tmp_path, [0.02]) | {"objective": {"minimize": "train/tokens"}}  # so that the first report wins
    spec["train"] = {"duration": "2 epochs", "batch_size": 15, "eval_every": "1 epoch"}
    results = tracked.run("refitted", spec)
    assert results.trials[0]["step"] == 6

    with pytest.warns(UserWarning, match="scores are not of these weights"):
        assert results.export(tmp_path / "out", refit=True, register="whole") == "models:/whole/1"
    provenance = json.loads((tmp_path / "out/provenance.json").read_text())
    assert (provenance["step"], provenance["score"]) == ((90 + 30) // 15, None)
    assert provenance["selection"]["score"] == results.trials[0]["score"]
    version = tracked.client.get_model_version("whole", "1")
    registered = Path(version.source.removeprefix("file://"), "weights/model.safetensors").read_bytes()
    assert registered == (tmp_path / "out/model.safetensors").read_bytes()
    assert registered != Path(results.trials[0]["checkpoint"], "model.safetensors").read_bytes()

    monkeypatch.delattr(retraining, "run_to_end")
    assert (
        "Already registered the refit"
        in sweep("export", results.outcome.store.address, "--refit", "--register=whole").out
    )
    assert results.export(register="whole") == "models:/whole/2"
    with pytest.raises(SpecError, match="cannot name a registered model"):
        results.export(register="it's")
