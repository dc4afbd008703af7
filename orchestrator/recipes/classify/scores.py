"""Computes the losses and the metrics of each task, and draws the confusion matrix."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch.nn import functional

from orchestrator.recipes.classify import baseline
from orchestrator.recipes.classify.config import TaskKind

MAX_CELL_OPACITY = 0.7


class Results(NamedTuple):
    """What a model has made of some examples. Each array has a row for each example."""

    task: TaskKind
    class_count: int
    labels: numpy.ndarray
    losses: numpy.ndarray
    predictions: numpy.ndarray  # as the function `predictions` gives them

    @property
    def predicted(self) -> numpy.ndarray:
        """The predictions in the form of the labels: a class index, a flag for each class, or a number."""
        if self.task == "multi_label":
            return self.predictions > 0
        return self.predictions[:, 0] if self.task == "regression" else self.predictions[:, 0].astype("int64")

    def confusion(self) -> numpy.ndarray:
        """Return the confusion matrix of single labels."""
        return confusion_matrix(self.labels, self.predicted, self.class_count)


def metrics_of(results: Results) -> dict[str, float]:
    """Return the loss, the task's own metrics, and those of a constant prediction."""
    if results.task == "regression":
        metrics = regression_metrics(results.labels, results.predicted)
    elif results.task == "multi_label":
        metrics = multi_label_metrics(results.labels, results.predicted)
    else:
        metrics = single_label_metrics(results.confusion())
    metrics |= baseline_metrics(results.task, results.labels, results.predictions)
    return {"eval/loss": float(results.losses.mean()), **metrics}


def losses(task: TaskKind, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return each example's loss. Their mean is the loss that transformers computes."""
    if task == "regression":
        return (logits.float()[:, 0] - labels).square()
    if task == "multi_label":
        return functional.binary_cross_entropy_with_logits(logits.float(), labels, reduction="none").mean(1)
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def predictions(task: TaskKind, logits: torch.Tensor) -> torch.Tensor:
    """Return a row of floats for each example: its class index, a 0 or a 1 for each class, or its predicted number."""
    if task == "single_label":
        return logits.argmax(1, keepdim=True).float()
    if task == "multi_label":  # a class applies when its probability is above a half
        return (logits > 0).float()
    return logits.float()


def confusion_matrix(labels: numpy.ndarray, predicted: numpy.ndarray, class_count: int) -> numpy.ndarray:
    """Return the number of examples for each true class, as rows, and each predicted class, as columns."""
    flat_cells = labels * class_count + predicted
    return numpy.bincount(flat_cells, minlength=class_count**2).reshape(class_count, class_count)


def single_label_metrics(confusion: numpy.ndarray) -> dict[str, float]:
    """Return the accuracy and the F1 scores of a confusion matrix."""
    accuracy = float(confusion.trace() / confusion.sum())
    f1_scores = _f1_scores(true_positives=confusion.diagonal(), support=confusion.sum(1), predicted=confusion.sum(0))
    return {"eval/accuracy": accuracy, **f1_scores}


def multi_label_metrics(labels: numpy.ndarray, predicted: numpy.ndarray) -> dict[str, float]:
    """Return the fraction of examples with every class right, and the F1 scores, from flags by example and class."""
    accuracy = float((labels == predicted).all(1).mean())
    f1_scores = _f1_scores(
        true_positives=(labels & predicted).sum(0), support=labels.sum(0), predicted=predicted.sum(0)
    )
    return {"eval/accuracy": accuracy, **f1_scores}


def _f1_scores(true_positives: numpy.ndarray, support: numpy.ndarray, predicted: numpy.ndarray) -> dict[str, float]:
    return {name: float(value) for name, value in f1_scores(true_positives, support, predicted).items()}


def f1_scores(
    true_positives: numpy.ndarray, support: numpy.ndarray, predicted: numpy.ndarray
) -> dict[str, numpy.ndarray]:
    """Return the F1 score weighted by support, the macro and the micro one, from three counts for each class.

    The classes run along the last axis. The macro mean is over those that occur or are predicted.
    """
    denominators = support + predicted
    class_f1 = _ratio(2 * true_positives, denominators)
    return {
        "eval/f1": _ratio((class_f1 * support).sum(-1), support.sum(-1)),
        "eval/f1_macro": _ratio(class_f1.sum(-1), numpy.count_nonzero(denominators, axis=-1)),
        "eval/f1_micro": _ratio(2 * true_positives.sum(-1), denominators.sum(-1)),
    }


def _ratio(numerators: numpy.ndarray, denominators: numpy.ndarray) -> numpy.ndarray:
    """Divide, with 0 for 0 over 0."""
    return numerators / numpy.where(denominators > 0, denominators, 1)


def regression_metrics(labels: numpy.ndarray, predicted: numpy.ndarray) -> dict[str, float]:
    """Return the errors, the correlations and R². Where one is undefined because a side is constant, it is 0."""
    from scipy.stats import rankdata

    errors = predicted - labels
    mean_squared_error = numpy.square(errors).mean()
    labels_vary = numpy.ptp(labels) != 0
    both_vary = labels_vary and numpy.ptp(predicted) != 0
    return {
        "eval/rmse": float(numpy.sqrt(mean_squared_error)),
        "eval/mae": float(numpy.abs(errors).mean()),
        "eval/pearson": float(numpy.corrcoef(labels, predicted)[0, 1]) if both_vary else 0.0,
        "eval/spearman": float(numpy.corrcoef(rankdata(labels), rankdata(predicted))[0, 1]) if both_vary else 0.0,
        "eval/r2": float(1 - mean_squared_error / labels.var()) if labels_vary else 0.0,
    }


def baseline_metrics(task: TaskKind, labels: numpy.ndarray, predicted: numpy.ndarray) -> dict[str, float]:
    """Return how many predictions are distinct, and the scores of a constant: the commonest label or the mean."""
    metrics = {baseline.VARIETY: float(len(numpy.unique(predicted, axis=0)))}
    if task == "regression":
        return metrics | {baseline.BASELINE_RMSE: float(labels.std())}
    distinct_labels, counts = numpy.unique(labels, axis=0, return_counts=True)
    metrics[baseline.BASELINE_ACCURACY] = float(counts.max() / len(labels))
    if task == "multi_label":
        always_commonest = numpy.broadcast_to(distinct_labels[counts.argmax()], labels.shape)
        metrics[baseline.BASELINE_F1_MICRO] = multi_label_metrics(labels, always_commonest)["eval/f1_micro"]
    return metrics


def write_confusion_page(confusion: numpy.ndarray, classes: Sequence[str], step: int, path: Path) -> None:
    """Write a confusion matrix as an HTML page, which MLflow shows in place."""
    names = [html.escape(name) for name in classes]
    header_cells = "".join(f"<th>{name}</th>" for name in names)
    rows = "".join(_confusion_row(name, counts) for name, counts in zip(names, confusion, strict=True))
    path.write_text(
        '<!doctype html><meta charset="utf-8">'
        "<style>body{font:14px sans-serif}td,th{padding:6px 12px;text-align:right}</style>"
        f"<table><caption>Step {step}. Rows are the true classes, and columns the predicted ones.</caption>"
        f"<tr><th></th>{header_cells}{rows}</table>",
        encoding="utf-8",
    )


def _confusion_row(name: str, counts: numpy.ndarray) -> str:
    """Return one true class's row as HTML, with each cell shaded by its share of the row."""
    total = max(counts.sum(), 1)
    cells = "".join(
        f'<td style="background:rgba(30,110,220,{MAX_CELL_OPACITY * count / total:.2f})">{count}</td>'
        for count in counts
    )
    return f"<tr><th>{name}</th>{cells}"
