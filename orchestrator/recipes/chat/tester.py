"""Scores a stored chat model on `data.test`."""

import math
from pathlib import Path

import numpy

from orchestrator.core.evaluation import Measurements
from orchestrator.data import copies
from orchestrator.recipes.chat import prepared, rubrics, scores
from orchestrator.recipes.chat.config import Config
from orchestrator.recipes.chat.evaluation import Results, Validation, report_failed_judge_calls
from orchestrator.recipes.chat.run import Chat
from orchestrator.training import intervals
from orchestrator.training.intervals import GroupedRows, Interval
from orchestrator.training.losses import perplexity
from orchestrator.training.tester import UnloggedTrial, score_weights
from orchestrator.trial.trial import Trial


def score_test_rows(config: Config, trial: Trial) -> Measurements | None:
    """Return the metrics of the weights in `trial.checkpoint`, on rank 0."""
    unlogged = UnloggedTrial(trial)
    task = Chat(config, unlogged)
    folder = task.dataset.prepare_test()
    split = prepared.Prepared(folder, "test")
    for message in prepared.warnings(folder):
        trial.warn(message)
    task.dataset.warn_of_cuts("test", split)
    examples = task.conversations(split, task.config.data.max_length)
    evaluation = Validation(task.config, examples, task.dataset.model_limit, split="test")
    evaluation.try_judge(trial)
    results = score_weights(task.config, task, unlogged, evaluation.predict)
    report_failed_judge_calls(results.metric_scores, trial)
    if trial.rank != 0:
        return None
    conversations = numpy.load(folder / prepared.CONVERSATIONS_FILE)
    by_metric = loss_intervals(results.losses, conversations)
    by_metric |= _score_intervals(results, conversations, _ends_of_scale(task.config))
    return intervals.measurements(results.metrics, by_metric, _describe_sample(folder, conversations))


def loss_intervals(losses: numpy.ndarray, conversations: numpy.ndarray) -> dict[str, Interval | None]:
    """Return the intervals of the loss and the perplexity, given each example's summed loss and its label count.

    The mean of the examples' own perplexities gets none. One short, hard answer can outweigh all others in it, so no
    sample bounds it.
    """
    has_labels = losses[:, 1] > 0
    totals, counts = losses[has_labels].T
    loss = GroupedRows(conversations[has_labels]).mean(totals, counts)
    return {"eval/loss": loss, "eval/perplexity": intervals.transformed(loss, perplexity)}


def _score_intervals(
    results: Results, conversations: numpy.ndarray, ends_of_scale: list[float]
) -> dict[str, Interval | None]:
    """Return the interval of each mean of BLEU scores or of the judge's grades."""
    by_metric: dict[str, Interval | None] = {}
    for name, examples in results.metric_scores.means.items():
        values = numpy.array([results.metric_scores.per_example[index] for index in examples], float)
        rows = GroupedRows(conversations[examples])
        by_metric[name] = rows.bounded_mean(values, *ends_of_scale) if ends_of_scale else rows.mean(values)
    return by_metric


def _ends_of_scale(config: Config) -> list[float]:
    """Return the lowest and the highest score that an answer can get, or nothing if those are not known."""
    if config.evaluation.metric == "bleu":
        return [0, scores.MAX_BLEU]
    if not config.uses_judge:
        return []
    rubric = rubrics.load(config.evaluation.judge.template)
    return [rubric.lowest, rubric.highest] if math.isfinite(rubric.highest - rubric.lowest) else []


def _describe_sample(folder: Path, conversations: numpy.ndarray) -> str:
    """Return the number of distinct conversations that are scored, and of those that the test rows have."""
    total = int((folder / prepared.CONVERSATION_COUNT_FILE).read_text())
    return copies.describe_test_sample(len(numpy.unique(conversations)), total, "conversations")
