import json

import numpy
import pytest
import torch
from sklearn import metrics
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.core.errors import TrialError
from orchestrator.data.tables import Files
from orchestrator.recipes.classify import reading, scores
from orchestrator.recipes.classify.config import Data
from orchestrator.spec.loading import load
from tests.support import samples
from tests.support.local import run_trial


def write(path, rows):
    path.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
    return str(path)


def read(path, labels=None, **keys):
    """What was found, and each usable row's classes."""
    path = write(path / "a.jsonl", (("x", label) for label in labels)) if labels else str(path)
    found = reading.read({"train": Files(path)}, Data(**keys.pop("keys", {}), **keys))
    own = found.readings["train"]
    return found, [[found.classes[at] for at in own.indices[code]] for code in numpy.array(own.codes)[own.usable]]


@pytest.mark.parametrize(
    ("labels", "keys", "expected"),
    [
        ([["b", "a"], ["a", "b"], [], "c"], {}, [["a", "b"], ["a", "b"], [], ["c"]]),
        (["['b', 'a']", '["a"]', "[]"], {}, [["a", "b"], ["a"], []]),
        (["b, a", "a|c", "c"], {"task": "multi_label"}, [["a", "b"], ["a", "c"], ["c"]]),
        ([[0, 1], [1], [10, 2]], {}, [["0", "1"], ["1"], ["2", "10"]]),
        ([[0, 1, 1], [1.0, 0.0, 0.0]], {"keys": {"labels": ["x", "y", "z"]}}, [["y", "z"], ["x"]]),
        (["('a', 'b')", "{'c'}", "set()", "()"], {}, [["a", "b"], ["c"], [], []]),
        ([[1, 0, 0], [0, 0, 1], [1, 0], [0, 1, 0], []], {"skip_invalid": True}, [["0"], ["2"], ["1"]]),
        ([[0, 1], [1, 0]], {}, [["1"], ["0"]]),
    ],
)
def test_several_labels_for_a_row(tmp_path, labels, keys, expected):
    found, rows = read(tmp_path, labels, **keys)
    assert (found.task, rows) == ("multi_label", expected)


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ([0.5, 1, 3.2], "looks like scores"),
        (list(range(0, 600, 20)), "looks like scores"),
        (["Good", "good", "good"], "a.jsonl:1: the labels 'good' and 'Good' differ only in case or spaces"),
        (["very good", "very  good"], "differ only in case or spaces"),
        ([-1, 0, 1], "list the real classes in data.labels"),
        (["a", "b", "a,b"], "set data.task to multi_label"),
        ([1, 2, 3, 4, 5], None),
        (list(range(77)) * 9, None),
        (["yes, it is", "no"], None),
    ],
)
def test_doubtful_labels_stay_classes_with_a_warning(tmp_path, labels, said):
    found, rows = read(tmp_path, labels)
    assert (found.task, rows) == ("single_label", [[str(label)] for label in labels])
    assert [said in text for text in found.warnings] == [True] * bool(said)


def test_a_marker_is_left_out_only_where_the_declared_classes_lack_it(tmp_path):
    import datasets

    found, rows = read(tmp_path, [-1, 0, 1], keys={"labels": [-1, 0, 1]})
    assert (len(rows), found.warnings) == (3, [])
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["0", "1"])})
    datasets.Dataset.from_dict({"text": list("abc"), "label": [-1, 0, 1]}, features).to_parquet(tmp_path / "a.parquet")
    for found, rows in (read(tmp_path, [-1, 0, 1], keys={"labels": [0, 1]}), read(tmp_path / "a.parquet")):
        assert rows == [["0"], ["1"]] and ":1: this row is labelled -1" in found.warnings[0]


def test_each_file_names_its_own_indices(tmp_path):
    import datasets

    for at, names in enumerate((["a", "b"], ["b", "a"])):
        kinds = {"text": datasets.Value("string"), "label": datasets.List(datasets.ClassLabel(names=names))}
        made = datasets.Dataset.from_dict({"text": ["x"], "label": [[0]]}, datasets.Features(kinds))
        made.to_parquet(tmp_path / f"{at}.parquet")
    found = reading.read({"train": Files(sorted(map(str, tmp_path.glob("*.parquet"))))}, Data())
    assert (found.classes, found.readings["train"].indices) == (["a", "b"], [[0], [1]])


@pytest.mark.parametrize(
    ("row", "keys", "said"),
    [
        (("x", None), {}, "has no label"),
        (("x", {"a": 1}), {}, "a mapping with the keys a"),
        (("x", [0.2, 0.8]), {}, "a score for each class"),
        (("x", "0.2,0.8"), {"task": "multi_label"}, "a score for each class"),
        (("x", [1, 2]), {"task": "single_label"}, "is a list"),
        (("x", 3), {"labels": [1, 2]}, "none of 1, 2"),
        (("x", "1,000"), {"task": "regression"}, "not a number"),
        ((["a", "b"], 1), {}, "data.text_pair"),
    ],
)
def test_a_bad_row_is_refused_or_skipped(tmp_path, row, keys, said):
    tables = {"train": Files(write(tmp_path / "a.jsonl", [("x", 1), row, ("x", 2)]))}
    with pytest.raises(TrialError, match=f"a.jsonl:2: .*{said}.*data.skip_invalid"):
        reading.read(tables, Data(**keys))
    assert reading.read(tables, Data(**keys, skip_invalid=True)).readings["train"].usable.tolist() == [
        True,
        False,
        True,
    ]


def test_scores_agree_with_scikit_learn_and_scipy():
    from scipy import stats

    labels, predicted = numpy.random.default_rng(0).random((2, 50, 4))
    flags = labels > 0.7, predicted > 0.6
    expected = [metrics.f1_score(*flags, average=x) for x in ("weighted", "macro", "micro")]
    assert list(scores.multi_label_metrics(*flags).values()) == pytest.approx(
        [metrics.accuracy_score(*flags), *expected]
    )
    pair = labels[:, 0].round(1), predicted[:, 0]
    expected = [metrics.root_mean_squared_error(*pair), metrics.mean_absolute_error(*pair)]
    expected += [stats.pearsonr(*pair)[0], stats.spearmanr(*pair)[0], metrics.r2_score(*pair)]
    assert list(scores.regression_metrics(*pair).values()) == pytest.approx(expected)


@pytest.mark.parametrize(("task", "metric"), [("multi_label", "eval/f1_micro"), ("regression", "eval/pearson")])
def test_each_task_learns_and_plain_transformers_gives_its_loss(tmp_path, task, metric):
    meaning = (
        {"glad": ["x"], "sad": ["x", "y"], "torn": []} if task == "multi_label" else {"glad": 1.5, "sad": -1, "torn": 0}
    )
    rows = [(text, meaning[label]) for text, label in samples.labelled_rows(120)]
    path, spec = write(tmp_path / "a.jsonl", rows), samples.classify(tmp_path)
    spec |= {"name": "s", "data": {"train": path, "validation": path, "task": task}}
    outcome = run_trial(tmp_path, spec, {"train.duration": 100, "train.batch_size": 16, "train.eval_every": 100})
    model = AutoModelForSequenceClassification.from_pretrained(outcome.weights)
    inputs = AutoTokenizer.from_pretrained(outcome.weights)([x for x, _ in rows], padding=True, return_tensors="pt")
    labels = [label if task == "regression" else [x in label for x in "xy"] for _, label in rows]
    loss = model(**inputs, labels=torch.tensor(labels, dtype=torch.float32)).loss.item()
    assert outcome.metrics["eval/loss"] == pytest.approx(loss, abs=1e-5) and outcome.metrics[metric] > 0.75
    assert load(spec).settings.objective[0].metric == ("eval/rmse" if task == "regression" else metric)
