"""The losses and the metrics of each task, and the confusion matrix."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
from torch.nn import functional


def losses(task: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each example's. Their mean is the loss that transformers computes."""
    if task == "regression":
        return (logits.float()[:, 0] - labels).square()
    if task == "multi_label":
        return functional.binary_cross_entropy_with_logits(logits.float(), labels, reduction="none").mean(1)
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def predictions(task: str, logits: torch.Tensor) -> torch.Tensor:
    """A row for each example. Among several classes, one applies when its probability is above a half."""
    if task == "single_label":
        return logits.argmax(1, keepdim=True).float()
    return (logits > 0 if task == "multi_label" else logits).float()


def confusion(labels: numpy.ndarray, predictions: numpy.ndarray, classes: int) -> numpy.ndarray:
    """Rows are the true classes."""
    return numpy.bincount(labels * classes + predictions, minlength=classes**2).reshape(classes, classes)


def metrics(matrix: numpy.ndarray) -> dict[str, float]:
    return {
        "eval/accuracy": float(matrix.trace() / matrix.sum()),
        **_f1(matrix.diagonal(), matrix.sum(1), matrix.sum(0)),
    }


def multi_label_metrics(labels: numpy.ndarray, predicted: numpy.ndarray) -> dict[str, float]:
    """Both hold a flag for each example and class."""
    counts = (labels & predicted).sum(0), labels.sum(0), predicted.sum(0)
    return {"eval/accuracy": float((labels == predicted).all(1).mean()), **_f1(*counts)}


def _f1(right: numpy.ndarray, support: numpy.ndarray, predicted: numpy.ndarray) -> dict[str, float]:
    """The macro mean is over the classes that occur or are predicted."""
    present = support + predicted > 0
    f1 = 2 * right[present] / (support + predicted)[present]
    return {
        "eval/f1": float(f1 @ support[present] / max(support.sum(), 1)),
        "eval/f1_macro": float(f1.sum() / max(len(f1), 1)),
        "eval/f1_micro": float(2 * right.sum() / max((support + predicted).sum(), 1)),
    }


def regression_metrics(labels: numpy.ndarray, predicted: numpy.ndarray) -> dict[str, float]:
    """Where either side is constant, a correlation is 0."""
    from scipy.stats import rankdata

    squared, varies = numpy.square(predicted - labels).mean(), numpy.ptp(labels) != 0 and numpy.ptp(predicted) != 0
    return {
        "eval/rmse": float(numpy.sqrt(squared)),
        "eval/mae": float(numpy.abs(predicted - labels).mean()),
        "eval/pearson": float(numpy.corrcoef(labels, predicted)[0, 1]) if varies else 0.0,
        "eval/spearman": float(numpy.corrcoef(rankdata(labels), rankdata(predicted))[0, 1]) if varies else 0.0,
        "eval/r2": float(1 - squared / labels.var()) if numpy.ptp(labels) else 0.0,
    }


def write_matrix(matrix: numpy.ndarray, classes: Sequence[str], step: int, path: Path) -> None:
    """A page that MLflow shows in place. Each row is shaded by its own shares."""
    names = [html.escape(name) for name in classes]
    rows = [
        f"<tr><th>{name}</th>"
        + "".join(f'<td style="background:rgba(30,110,220,{0.7 * n / max(row.sum(), 1):.2f})">{n}</td>' for n in row)
        for name, row in zip(names, matrix, strict=True)
    ]
    path.write_text(
        '<!doctype html><meta charset="utf-8">'
        "<style>body{font:14px sans-serif}td,th{padding:6px 12px;text-align:right}</style>"
        f"<table><caption>Step {step}. Rows are the true classes, and columns the predicted ones.</caption>"
        f"<tr><th></th>{''.join(f'<th>{name}</th>' for name in names)}{''.join(rows)}</table>",
        encoding="utf-8",
    )
