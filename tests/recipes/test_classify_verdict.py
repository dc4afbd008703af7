"""The verdict says when a `classify` winner has learned nothing."""

import json

import numpy
import pytest

from orchestrator.recipes import registry
from orchestrator.recipes.classify import scores
from tests.support import samples


def doubts(task, labels, predicted):
    labels = numpy.array(labels)
    predicted = numpy.array(predicted)
    if task == "regression":
        metrics = scores.regression_metrics(labels, predicted)
    elif task == "multi_label":
        metrics = scores.multi_label_metrics(labels > 0, predicted > 0)
        labels = labels > 0
    else:
        metrics = scores.single_label_metrics(scores.confusion_matrix(labels, predicted, 3))
    metrics |= scores.baseline_metrics(task, labels, predicted)
    return list(registry.load("classify").doubts_about_winner(metrics))


@pytest.mark.parametrize(
    ("task", "labels", "predicted", "said"),
    [
        ("single_label", [0, 0, 0, 1], [0, 0, 0, 0], "only one class"),
        ("single_label", [0, 0, 0, 1], [0, 0, 1, 1], "no better than always predicting the commonest class"),
        ("single_label", [0, 0, 1, 2], [0, 0, 1, 1], None),
        ("multi_label", [[0, 0], [0, 0], [1, 0]], [[0, 0]] * 3, "only one set of classes"),
        ("multi_label", [[1, 0], [1, 0], [0, 1]], [[1, 0], [0, 1], [1, 0]], "no better"),
        ("multi_label", [[0, 0], [0, 0], [1, 1]], [[0, 0], [0, 0], [1, 0]], None),
        ("regression", [1.0, 2.0, 3.0], [2.0, 2.0, 2.0], "the same number"),
        ("regression", [1.0, 2.0, 3.0], [2.1, 2.0, 1.9], "no better than always predicting the mean"),
        ("regression", [1.0, 2.0, 3.0], [1.5, 2.0, 2.5], None),
    ],
)
def test_a_winner_is_held_against_the_best_constant(task, labels, predicted, said):
    assert [said in text for text in doubts(task, labels, predicted)] == ([True] if said else [])


def test_a_report_without_a_baseline_raises_no_doubt():
    assert not list(registry.load("classify").doubts_about_winner({"eval/accuracy": 0.1}))


@pytest.mark.slow
def test_the_run_and_its_results_say_that_the_winner_predicts_one_class(project):
    spec = samples.classify(project.folder)
    rows = "".join(f"row {number},{'rare' if number % 20 == 0 else 'common'}\n" for number in range(200))
    (project.folder / "train.csv").write_text(f"text,label\n{rows}")
    (project.folder / "spec.yaml").write_text(json.dumps(spec | {"tracking": False}))
    assert "The winner predicts only one class" in project.sweep("run", "spec.yaml").out
    warnings = json.loads(project.sweep("results", "spec.yaml", "--json").out)["warnings"]
    assert "The winner predicts only one class" in warnings[-1]
