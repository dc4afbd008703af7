"""Scores a stored classifier on `data.test`."""

import numpy

from orchestrator.core.evaluation import Measurements
from orchestrator.recipes.classify import data, score_intervals, scores
from orchestrator.recipes.classify.config import Config
from orchestrator.recipes.classify.run import Classification
from orchestrator.training import intervals
from orchestrator.training.tester import UnloggedTrial, score_weights
from orchestrator.trial.trial import Trial


def score_test_rows(config: Config, trial: Trial) -> Measurements | None:
    """Return the metrics of the weights in `trial.checkpoint`, on rank 0."""
    unlogged = UnloggedTrial(trial)
    task = Classification(config, unlogged)
    folder = task.prepared.prepare_test()
    facts = data.read_facts(folder)
    for message in facts.warnings:
        trial.warn(message)
    examples = data.Labelled(folder, "test", task.tokenizer, task.examples.layout)
    results = score_weights(config, task, unlogged, lambda trainer: task.predict(trainer, examples))
    if trial.rank != 0:
        return None
    copies = intervals.GroupedRows(numpy.load(folder / data.DIGESTS_FILE))
    by_metric = score_intervals.of_results(results, copies, task.examples.classes_in_use())
    return intervals.measurements(scores.metrics_of(results), by_metric, facts.sample)
