"""Accuracy, F1 and the confusion matrix."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy


def confusion(labels: numpy.ndarray, predictions: numpy.ndarray, classes: int) -> numpy.ndarray:
    """Rows are the true classes."""
    return numpy.bincount(labels * classes + predictions, minlength=classes**2).reshape(classes, classes)


def metrics(matrix: numpy.ndarray) -> dict[str, float]:
    """The macro mean is over the classes that occur or are predicted, as in scikit-learn."""
    right, support, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    present = support + predicted > 0
    f1 = 2 * right[present] / (support + predicted)[present]
    return {
        "eval/accuracy": float(right.sum() / matrix.sum()),
        "eval/f1": float(f1 @ support[present] / matrix.sum()),
        "eval/f1_macro": float(f1.mean()),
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
