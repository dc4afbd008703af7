"""The loader that goes into an MLflow model predicts what its recipe's evaluation did."""

import csv
import importlib
from types import SimpleNamespace

import pandas
import pytest

from orchestrator.recipes import registry
from orchestrator.spec.loading import load
from tests.recipes.chat.test_exports import KINDS, TRAIN, make_base
from tests.support import samples
from tests.support.local import run_trial

QUESTIONS = ["the cat?", "a dog?", "sky", "a long question, " * 12]


def write(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def predictor(spec, keys, trained):
    """Returns a function that predicts as the MLflow model of a trial would, from columns of texts."""
    record = SimpleNamespace(config=load({"name": "s", **spec}, keys).cells[0].first.shown(), precision=None)
    served = registry.load(spec["recipe"]).served_model(record, trained.weights)
    loader = importlib.import_module(f"orchestrator.recipes.{spec['recipe']}.{served.loader.stem}")
    model = loader._load_pyfunc(str(trained.weights), dict(served.settings))
    return lambda *columns, **params: model.predict(pandas.DataFrame(dict(enumerate(columns))), served.params | params)


CHAT_KINDS = {
    **{kind: KINDS[kind] for kind in ("full", "marker tokens, tied", "markers after a BOS", "another stop")},
    "int4": ({}, {"model.dtype": "int4"}),
    "beams and stop strings": ({}, {"generation.num_beams": 2, "generation.stop": ["e"]}),
}


@pytest.mark.parametrize("kind", CHAT_KINDS)
def test_chat_gives_the_answers_that_were_scored(tmp_path, kind):
    base, keys = CHAT_KINDS[kind]
    header = ("instruction", "output")
    spec = {
        "recipe": "chat",
        "model.name": make_base(tmp_path / "base", **base),
        "data.train": write(tmp_path / "train.csv", header, TRAIN),
        "data.validation": write(tmp_path / "validation.csv", header, [(text, "red") for text in QUESTIONS]),
        "train": {"duration": 3, "batch_size": 4, "eval_every": "100%"},
        "optimizer.lr": 0.003,
        "evaluation.metric": "bleu",
        "generation.max_new_tokens": 8,
    }
    trained = run_trial(tmp_path, spec, keys)
    (table,) = tmp_path.rglob("predictions-step-3.csv")
    with open(table, newline="") as file:
        scored = {row["instruction"]: row["prediction"] for row in csv.DictReader(file)}
    predict = predictor(spec, keys, trained)
    assert predict(QUESTIONS) == [scored[question] for question in QUESTIONS]
    assert predict(['[{"role": "user", "content": "sky"}]'], messages=True) == [scored["sky"]]


def test_classify_gives_numbers_for_pairs_with_the_error_that_was_scored(tmp_path):
    spec = samples.classify(tmp_path)
    header = ("text", "other", "label")
    rows = [(text * 3, f"so {label} {text}", len(text) / 7) for text, label in samples.labelled_rows(60)]
    rows = list(dict.fromkeys(rows))
    spec["data"] = {
        "train": write(tmp_path / "train.csv", header, rows[10:]),
        "validation": write(tmp_path / "validation.csv", header, rows[:10]),
        "text_pair": "other",
        "task": "regression",
        "max_length": 12,
    }
    trained = run_trial(tmp_path, spec)
    texts, others, targets = zip(*rows[:10], strict=True)
    numbers = predictor(spec, {}, trained)(texts, others)
    errors = [(number - target) ** 2 for number, target in zip(numbers, targets, strict=True)]
    assert sum(errors) / len(errors) == pytest.approx(trained.metrics["eval/rmse"] ** 2, rel=1e-4)


def test_classify_gives_a_list_of_labels_where_several_may_apply(tmp_path):
    spec = samples.classify(tmp_path)
    labels_by_word = {"good": ["glad"], "bad": ["sad"], "odd": ["glad", "sad"], "maybe": []}
    rows = [
        {"text": f"{one} {two} {word}", "label": labels_by_word[word]}
        for one in samples.FILLER
        for two in ("so", "we")
        for word in labels_by_word
    ]
    pandas.DataFrame(rows[8:]).to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    pandas.DataFrame(rows[:8]).to_json(tmp_path / "validation.jsonl", orient="records", lines=True)
    spec["data"] = {name: str(tmp_path / f"{name}.jsonl") for name in ("train", "validation")}
    spec["train"] = {"duration": 80, "batch_size": 16, "eval_every": "100%"}
    trained = run_trial(tmp_path, spec)
    predictions = predictor(spec, {}, trained)([row["text"] for row in rows[:8]])
    right = sum(labels == row["label"] for labels, row in zip(predictions, rows, strict=False))
    assert 0 < right / 8 == trained.metrics["eval/accuracy"]
