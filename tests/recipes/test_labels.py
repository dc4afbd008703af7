import json
import re

import numpy
import pytest
import yaml
from sklearn import metrics

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.data.tables import Files
from orchestrator.recipes.classify import reading, scores
from orchestrator.recipes.classify.config import Data
from orchestrator.spec.loading import load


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


def plan(path, **keys):
    return load({"name": "s", "recipe": "classify", "data": {"train": path, **keys}})


def offered_keys(error):
    """Return each `data` key that a refusal offers to paste, with its value."""
    return [yaml.safe_load(text) for text in re.findall(r"`data\.([^`]+)`", str(error))]


@pytest.mark.parametrize(
    ("labels", "readings"),
    [
        ([0.5, 1, 3.2], ["regression", ["0.5", "1", "3.2"]]),
        (list(range(0, 600, 50)), ["regression", [str(score) for score in range(0, 600, 50)]]),
        (["Good", "good", "good", "bad"], [["good", "good", "good", "bad"], ["Good", "good", "good", "bad"]]),
        (["a: b", "a:b", "c"], [["a: b", "a: b", "c"], ["a: b", "a:b", "c"]]),
        ([-1, 0, 1], [["0", "1"], ["-1", "0", "1"]]),
        (["?", "null", "a", "b"], [["a", "b"], ["?", "null", "a", "b"]]),
        (["a", "b", "a,b"], [["a", "b", "a+b"], ["a", "b", "a,b"]]),
        (["a|b", "b|c", "a|c"], [["a+b", "b+c", "a+c"], ["a|b", "b|c", "a|c"]]),
        (['{"a": 1}', '{"a": 2}'], [['{"a": 1}', '{"a": 2}']]),
    ],
)
def test_doubtful_labels_stop_the_plan_and_each_offered_key_gives_its_reading(tmp_path, labels, readings):
    path = write(tmp_path / "a.jsonl", [(f"text {row}", label) for row, label in enumerate(labels)])
    with pytest.raises(SpecError) as refusal:
        plan(path)
    for keys, expected in zip(offered_keys(refusal.value), readings, strict=True):
        data = plan(path, **keys).cells[0].first.config.data
        if expected == "regression":
            assert list(reading.read({"train": Files(path)}, data).readings["train"].codes) == labels
        else:
            _, rows = read(path, keys=data.model_dump())
            assert ["+".join(classes) for classes in rows] == expected


@pytest.mark.parametrize(
    "labels", [[1, 2, 3, 4, 5], list(range(77)) * 9, ["yes, it is", "no"], [-1, 1], ["Paris, France", "Lyon, France"]]
)
def test_plain_classes_pass(tmp_path, labels):
    found, rows = read(tmp_path, labels)
    assert (found.task, rows, found.warnings) == ("single_label", [[str(label)] for label in labels], [])


def test_a_lone_negative_target_must_be_settled(tmp_path):
    path = write(tmp_path / "a.jsonl", [(f"text {score}", score) for score in (-1.0, 0.5, 2, 4)])
    with pytest.raises(SpecError) as refusal:
        plan(path, task="regression")
    usable = []
    for keys in offered_keys(refusal.value):
        data = plan(path, task="regression", **keys).cells[0].first.config.data
        usable.append(reading.read({"train": Files(path)}, data).readings["train"].usable.tolist())
    assert usable == [[False, True, True, True], [True, True, True, True]]


def test_data_unlabelled_settles_markers_among_classes(tmp_path):
    assert read(tmp_path, [-1, 0, 1], unlabelled=[-1])[1] == [["0"], ["1"]]
    assert read(tmp_path, [-1, 0, 1], unlabelled=[])[1] == [["-1"], ["0"], ["1"]]


def test_rows_that_a_split_column_holds_out_are_not_trained_on_unasked(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,label,Split\na,x,train\nb,y,train\nc,x,test\n")
    with pytest.raises(SpecError, match="a.csv:4: this row's Split is test") as refusal:
        plan(str(path))
    [keys] = offered_keys(refusal.value)
    assert read(path, **keys)[0].warnings == []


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
