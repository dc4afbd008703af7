"""Compares a model with the best constant prediction, which is what a model that has learned nothing can reach."""

from collections.abc import Iterator, Mapping

VARIETY = "eval/distinct_predictions"
BASELINE_ACCURACY = "eval/baseline_accuracy"
BASELINE_F1_MICRO = "eval/baseline_f1_micro"  # only multi_label reports it
BASELINE_RMSE = "eval/baseline_rmse"


def doubts(metrics: Mapping[str, float]) -> Iterator[str]:
    """Yield a sentence if the winner's report shows that it predicts a constant, or does no better than one."""
    is_constant = metrics.get(VARIETY) == 1
    if BASELINE_RMSE in metrics:
        yield from _regression_doubts(metrics, is_constant)
    elif BASELINE_ACCURACY in metrics:
        yield from _classification_doubts(metrics, is_constant)


def _regression_doubts(metrics: Mapping[str, float], is_constant: bool) -> Iterator[str]:
    comparison = f"Its eval/rmse is {metrics['eval/rmse']:.4g}, and the mean's is {metrics[BASELINE_RMSE]:.4g}."
    if is_constant:
        yield f"The winner predicts the same number for every validation row. {comparison}"
    elif metrics["eval/rmse"] >= metrics[BASELINE_RMSE]:
        yield f"The winner does no better than always predicting the mean. {comparison}"


def _classification_doubts(metrics: Mapping[str, float], is_constant: bool) -> Iterator[str]:
    is_multi_label = BASELINE_F1_MICRO in metrics
    answer = "set of classes" if is_multi_label else "class"
    accuracy = metrics["eval/accuracy"]
    baseline = metrics[BASELINE_ACCURACY]
    comparison = f"Its eval/accuracy is {accuracy:.4g}, and the commonest {answer} alone gives {baseline:.4g}."
    # A model can get most classes right and still few whole sets, so there its F1 score counts as well.
    has_better_f1 = is_multi_label and metrics["eval/f1_micro"] > metrics[BASELINE_F1_MICRO]
    if is_constant:
        yield f"The winner predicts only one {answer}, the same for every validation row. {comparison}"
    elif accuracy <= baseline and not has_better_f1:
        yield f"The winner does no better than always predicting the commonest {answer}. {comparison}"
