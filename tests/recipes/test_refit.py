"""The keys of `Recipe.refit_changes` make a built-in recipe train on all rows, and evaluate nothing."""

import csv
import json

import pytest

from orchestrator.core.values import flatten
from orchestrator.recipes import registry
from tests.support import samples
from tests.support.local import run_trial


def refit(folder, spec):
    changes = registry.load(spec["recipe"]).refit_changes(flatten(spec))
    kept = {key: value for key, value in changes.items() if value is not None}
    outcome = run_trial(folder, spec, {**kept, "train.duration": "1 epoch", "train.drop_last": False})
    assert "train/loss" in outcome.metrics
    assert not any(name.startswith("eval/") for name in outcome.metrics)
    assert outcome.tensors()
    return outcome, max(outcome.logged("train/examples").values())


def write(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


@pytest.mark.parametrize("is_given", [False, True])
def test_gpt_trains_on_all_tokens(tmp_path, is_given):
    spec = samples.gpt(tmp_path)
    (tmp_path / "text.txt").write_text("ab" * 320 + "c")
    if is_given:
        (tmp_path / "more.txt").write_text("de" * 80 + "f")
        spec["data"]["validation"] = str(tmp_path / "more.txt")
    assert refit(tmp_path, spec)[1] == (50 if is_given else 40)


@pytest.mark.parametrize("is_given", [False, True])
def test_classify_trains_on_all_rows_with_the_same_classes(tmp_path, is_given):
    spec = samples.classify(tmp_path)
    if is_given:
        write(tmp_path / "validation.csv", ("text", "label"), samples.labelled_rows(12, seed=1))
        spec["data"] = {"path": str(tmp_path)}
    outcome, examples = refit(tmp_path, spec)
    assert examples == (102 if is_given else 90)
    assert list(json.loads((outcome.weights / "config.json").read_text())["label2id"]) == sorted(samples.WORDS)


@pytest.mark.parametrize("is_given", [False, True])
def test_chat_trains_on_all_conversations(tmp_path, is_given):
    spec = samples.chat(tmp_path)
    if is_given:
        rows = samples.labelled_rows(12, seed=1)
        spec["data"]["validation"] = write(tmp_path / "more.csv", ("instruction", "output"), rows)
    assert refit(tmp_path, spec)[1] == (72 if is_given else 60)
