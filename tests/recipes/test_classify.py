import csv
import json
from pathlib import Path

import numpy
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.core.records import Artifact, Warned
from orchestrator.recipes.classify import scores
from orchestrator.trial.worker_cache import WorkerCache
from tests.support import samples
from tests.support.local import run_trial
from tests.support.servers import ROOT

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture
def spec(tmp_path):
    return samples.classify(tmp_path)


def accuracy(folder, columns, labels):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        predicted = model(
            **tokenizer(*map(list, columns), padding=True, truncation=True, return_tensors="pt")
        ).logits.argmax(1)
    return numpy.mean([model.config.id2label[int(x)] == label for x, label in zip(predicted, labels, strict=True)])


def test_scores_agree_with_scikit_learn():
    from sklearn.metrics import accuracy_score, f1_score

    labels, predictions = numpy.random.default_rng(0).choice(4, (2, 50), p=[0.6, 0.3, 0.1, 0])
    expected = [
        accuracy_score(labels, predictions),
        *(f1_score(labels, predictions, average=x) for x in ("weighted", "macro", "micro")),
    ]
    assert list(scores.single_label_metrics(scores.confusion_matrix(labels, predictions, 4)).values()) == pytest.approx(
        expected
    )


def test_pairs_are_learned_and_plain_transformers_gives_the_same_accuracy(tmp_path, spec):
    for name, seed in (("train", 0), ("validation", 1)):
        first = "the day " * 9 + "day " * seed  # which is cut, and keeps the splits from having a pair in common
        rows = [(first, text, label) for text, label in samples.labelled_rows(200, seed)]
        with open(tmp_path / f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("first", "second", "label"), *rows])
    spec["data"] = {"path": str(tmp_path), "text": "first", "text_pair": "second", "max_length": 24}
    outcome = run_trial(tmp_path, spec, {"train.duration": 150, "train.batch_size": 16, "train.eval_every": 150})
    first, second, labels = zip(*rows, strict=True)
    assert outcome.metrics["eval/accuracy"] == accuracy(outcome.weights, (first, second), labels) > 0.6
    assert outcome.of(Artifact)[0].name == "confusion-step-150.html"


def test_the_split_and_the_classes_do_not_follow_the_seed_and_other_data_is_prepared_anew(tmp_path, spec):
    def prepared(**options):
        run_trial(tmp_path, spec, {"train.duration": 0, **options})
        return len(list(tmp_path.glob("store/.cache/classify-*/manifest.json")))

    assert [prepared(), prepared(seed=5), prepared(**{"data.tokenizer_kwargs.do_lower_case": False})] == [1, 1, 2]
    outcome = run_trial(tmp_path, spec, {"data.sample": 0.02, "data.tokenizer_kwargs.do_lower_case": False})
    assert list(json.loads((outcome.weights / "config.json").read_text())["label2id"]) == ["glad", "sad", "torn"]
    assert "uncased" in outcome.of(Warned)[0].text and "one short batch" in outcome.of(Warned)[1].text


def test_a_warm_base_gives_what_a_fresh_one_does(tmp_path, spec, hub_model):
    options, kept = {"model": {"name": hub_model(SMALL_BERT), "pretrained": True}, "optimizer.lr": 1e-3}, WorkerCache()
    other = run_trial(tmp_path, spec, {**options, "seed": 1}, kept=kept)
    assert (
        run_trial(tmp_path, spec, options, kept=kept).metrics
        == run_trial(tmp_path, spec, options).metrics
        != other.metrics
    )


def test_hub_splits_and_their_declared_classes_come_through_datasets(tmp_path):
    import datasets

    from orchestrator.core.assignment import Assignment
    from orchestrator.recipes.classify.config import Data
    from orchestrator.recipes.classify.reading import read
    from orchestrator.training.splits import Source

    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "also"])})
    datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features).to_parquet(
        tmp_path / "set/train.parquet"
    )
    trial = type("Stub", (), {"context": Assignment("t")})
    for data in (
        Data(path=str(tmp_path / "set")),
        Data(train=str(tmp_path / "set/train.parquet")),
    ):  # a folder stands in for the hub
        found = read({"train": Source(data, "train", trial).table()}, data)
        assert (found.readings["train"].indices, found.classes) == ([[1], [0]], ["no", "also"])
        assert not Source(data, "validation", trial).exists()


def test_the_emotion_sweep_and_its_checkpoint_from_mlflow(project, real_data, hub_model):
    from mlflow import MlflowClient

    data = real_data / "data/emotion"
    overrides = [f"model.name={hub_model(SMALL_BERT)}", f"data.path={data}", "search.trials=2", "train.duration=150"]
    finished = project.sweep("run", ROOT / "sweeps/emotion.yaml", *overrides, "proxy=null", "--json")
    best = finished.trials[0]
    folder = MlflowClient(f"sqlite:///{project.folder}/runs/mlflow.db").download_artifacts(
        best["mlflow_run_id"], "checkpoint"
    )
    train_rows = list(csv.reader(Path(data, "train.csv").read_text().splitlines()))[1:]
    test_rows = list(csv.reader(Path(data, "test.csv").read_text().splitlines()))[1:]
    trained_texts = {text for text, _ in train_rows}
    texts, labels = zip(*[row for row in test_rows if row[0] not in trained_texts], strict=True)
    assert f"{len(test_rows) - len(texts)} of 2,000 rows" in finished.err
    assert best["score"] == pytest.approx(accuracy(folder, [texts], labels), abs=1e-3) and best["score"] > 0.4
    assert "could not be pinned" not in finished.err
