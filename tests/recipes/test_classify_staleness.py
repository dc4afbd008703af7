"""Only the stored `classify` trials whose score a fix changes are stale."""

import dataclasses
import json

import numpy
import pytest
from safetensors.numpy import save_file

from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.staleness import Staleness
from orchestrator.spec.loading import load
from orchestrator.store.sweeps import SweepStore

RELEASED_REVISION = 2
ROWS = [f"text {number},{'ab'[number % 2]}" for number in range(40)]
TABLES = {
    "train.csv": ROWS,
    "copies.csv": ROWS * 2,
    "other.csv": ["new,a", "newer,b"],
    "overlap.csv": ["new,a", ROWS[0]],
    "cased.csv": [*ROWS, "new,A"],
}
HEADS = {"ab": ["a", "b"], "ba": ["b", "a"], "xyz": ["x", "y", "z"], "short": ["a", "b"]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in TABLES.items():
        (tmp_path / name).write_text("\n".join(["text,label", *rows]))
    for name, classes in HEADS.items():
        model = tmp_path / name
        model.mkdir()
        (model / "config.json").write_text(json.dumps({"id2label": dict(enumerate(classes))}))
        (model / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 4 if name == "short" else 64}))
        save_file({"classifier.bias": numpy.zeros(len(classes))}, model / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, None),
        ({"data.train": "copies.csv"}, "copies"),
        ({"data.train": ["train.csv", "other.csv"]}, None),
        ({"data.train": ["train.csv", "copies.csv"]}, "copies"),
        ({"data.train": "copies.csv", "data.validation": "other.csv"}, None),
        ({"data.validation": "overlap.csv"}, "copies"),
        ({"model.name": "./ab"}, "lost its head"),
        ({"model.name": "./ab", "model.pretrained": False}, None),
        ({"model.name": "./xyz"}, None),
        ({"train.load.path": "ab"}, None),
        ({"train.load.path": "ba"}, "lost its head"),
        ({"train.load.path": "short"}, "its length"),
        ({"train.load.path": "short", "data.max_length": 8}, None),
        ({"data.train": "cased.csv", "data.labels": ["a", "b"], "data.skip_invalid": True}, "case or spaces"),
        ({"data.train": "cased.csv", "data.labels": ["a", "b", "A"]}, None),
    ],
)
def test_a_trial_is_stale_only_where_its_files_show_a_change(folder, keys, reason):
    trial = load({"name": "s", "recipe": "classify", "data.train": "train.csv"}, keys).cells[0].first
    record = TrialRecord(**dataclasses.asdict(trial.definition()), starts=1, step=5, revision=RELEASED_REVISION)

    def reasons(planned=None):
        return Staleness("classify", [], SweepStore(str(folder / "runs"), "s"), History()).reasons(record, planned)

    assert [reason in text for text in reasons()] == ([True] if reason else [])
    with_other_files = {"name": "s", "recipe": "classify", "data.train": "other.csv", "model.name": "./xyz"}
    assert reasons(load(with_other_files).cells[0].first) == reasons()  # as when it is judged as a donor
    for name in TABLES:
        (folder / name).unlink()
    assert not reasons()
