"""Gives each metric of a classifier its 95% interval over the test rows. `training.intervals` explains the method."""

import functools
import math
from collections.abc import Sequence

import numpy

from orchestrator.recipes.classify import scores
from orchestrator.recipes.classify.scores import Results
from orchestrator.training.intervals import REACH, GroupedRows, Interval, transformed

# The least weight of an unseen row in each class. A rare class's F1 score is biased, and a mean of many stays so.
LEAST_UNSEEN_WEIGHTS = {"eval/f1": 0.1, "eval/f1_macro": 0.3, "eval/f1_micro": 0}


def of_results(results: Results, rows: GroupedRows, trained_classes: Sequence[int]) -> dict[str, Interval | None]:
    """Return the intervals by metric. `trained_classes` may occur among further rows, even if these lack them."""
    by_metric = {"eval/loss": rows.mean(results.losses, possible=_loss_of_a_mistake(results))}
    if results.task == "regression":
        by_metric["eval/rmse"] = transformed(by_metric["eval/loss"], math.sqrt)
        return by_metric | _regression_intervals(results.labels, results.predicted, rows)
    is_right = results.labels == results.predicted
    by_metric["eval/accuracy"] = rows.share(is_right.all(1) if results.task == "multi_label" else is_right)
    by_metric |= _f1_intervals(results, rows, trained_classes)
    if results.task == "single_label":  # there the two metrics are the same number
        by_metric["eval/f1_micro"] = by_metric["eval/accuracy"]
    return by_metric


def _loss_of_a_mistake(results: Results) -> list[float]:
    """Return the loss of a row that the model gets badly wrong, which a small test set may well lack."""
    if results.task == "regression":
        return [REACH**2 * results.losses.max()]
    usual_loss = max(float(numpy.median(results.losses)), float(numpy.finfo("float32").eps))
    # The model is as sure as usual, but of a wrong class. The right one gets its part of the probability that is left.
    other_classes = results.class_count - 1 if results.task == "single_label" else 1
    return [-math.log(-math.expm1(-usual_loss) / other_classes)]


def _f1_intervals(results: Results, rows: GroupedRows, trained_classes: Sequence[int]) -> dict[str, Interval | None]:
    """Return the intervals of the F1 scores, which are functions of three counts for each class."""
    class_count = results.class_count
    if results.task == "multi_label":
        cells = [
            numpy.nonzero(flags) for flags in (results.labels & results.predicted, results.labels, results.predicted)
        ]
    else:
        every_row = numpy.arange(len(results.labels))
        hits = every_row[results.labels == results.predicted]
        cells = [(hits, results.labels[hits]), (every_row, results.labels), (every_row, results.predicted)]
    true_positives, support, predicted = (
        rows.class_counts(counted, classes, class_count) for counted, classes in cells
    )

    is_in_use = (support + predicted).any(0)
    is_in_use[list(trained_classes)] = True
    counts = numpy.hstack([true_positives[:, is_in_use], support[:, is_in_use], predicted[:, is_in_use]])
    # Any class may lack a mistake or a hit by chance. Their errors add up as the root of their number.
    used_count = int(is_in_use.sum())
    mistake = numpy.repeat([0, 1, 1], used_count)
    hit = numpy.repeat([1, 1, 1], used_count)
    by_metric: dict[str, Interval | None] = {}
    for name, least_weight in LEAST_UNSEEN_WEIGHTS.items():
        weight = max(1 / math.sqrt(max(used_count, 1)), least_weight)
        by_metric[name] = rows.of_statistic(counts, functools.partial(_f1, name), weight * numpy.array([mistake, hit]))
    return by_metric


def _f1(name: str, counts: numpy.ndarray) -> numpy.ndarray:
    true_positives, support, predicted = numpy.hsplit(counts, 3)
    return scores.f1_scores(true_positives, support, predicted)[name]


def _regression_intervals(
    labels: numpy.ndarray, predicted: numpy.ndarray, rows: GroupedRows
) -> dict[str, Interval | None]:
    """Return the intervals of the absolute error and, where both sides vary, of the correlations and R²."""
    from scipy.stats import rankdata

    errors = numpy.abs(predicted - labels)
    by_metric = {"eval/mae": rows.mean(errors)}
    if numpy.ptp(labels) == 0:
        return by_metric
    mean = labels.mean()  # it is taken off, so that the sums of squares keep their precision
    sums, unseen_rows = _moments(labels - mean, predicted - mean, rows)
    by_metric["eval/r2"] = rows.of_statistic(sums, _r2, unseen_rows)
    if numpy.ptp(predicted) == 0:
        return by_metric
    by_metric["eval/pearson"] = rows.of_statistic(sums, _correlation, unseen_rows)
    middle_rank = (len(labels) + 1) / 2
    sums, unseen_rows = _moments(rankdata(labels) - middle_rank, rankdata(predicted) - middle_rank, rows)
    by_metric["eval/spearman"] = rows.of_statistic(sums, _correlation, unseen_rows)
    return by_metric


def _moments(labels: numpy.ndarray, predicted: numpy.ndarray, rows: GroupedRows) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Return the sums of `_products` for labels whose mean is 0, and what some extreme rows would add to those.

    Those rows are two with a very wrong prediction, and a far-out label with the right one.
    """
    large_error = math.sqrt(REACH) * numpy.abs(predicted - labels).max()
    far_label = REACH * numpy.abs(labels).max()
    unseen_labels = numpy.array([-large_error / 2, 0, far_label])
    unseen_predictions = numpy.array([large_error / 2, large_error, far_label])
    return rows.sums(_products(labels, predicted)), numpy.transpose(_products(unseen_labels, unseen_predictions))


def _products(labels: numpy.ndarray, predicted: numpy.ndarray) -> list[numpy.ndarray]:
    return [numpy.ones(len(labels)), labels, predicted, labels**2, predicted**2, labels * predicted]


def _correlation(sums: numpy.ndarray) -> numpy.ndarray:
    _, label, prediction, label_square, prediction_square, product = sums.T / sums[:, 0]
    covariance = product - label * prediction
    return covariance / numpy.sqrt((label_square - label**2) * (prediction_square - prediction**2))


def _r2(sums: numpy.ndarray) -> numpy.ndarray:
    _, label, _, label_square, prediction_square, product = sums.T / sums[:, 0]
    squared_error = label_square - 2 * product + prediction_square
    return 1 - squared_error / (label_square - label**2)
