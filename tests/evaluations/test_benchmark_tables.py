"""The output of lm-evaluation-harness 0.4.13, as it printed it for three small local tasks."""

import pytest

from orchestrator.core.errors import TrialError
from orchestrator.core.evaluation import EvaluationTask
from orchestrator.recipes.evaluation.command_metrics import CommandMetrics
from orchestrator.recipes.script.line_labels import Vocabulary

STDERR = """\
2027-01-04:10:57:13 INFO     [evaluator:214] Setting random seed to 0 | Setting numpy seed to 1234
2027-01-04:10:57:18 INFO     [evaluator:314] gen: Using gen_kwargs: {'until': ['.'], 'max_gen_toks': 3}
2027-01-04:10:57:18 INFO     [api.task:312] Building contexts for quiz on rank 0...
Running loglikelihood requests: 100%|██████████| 16/16 [00:01<00:00, 14.36it/s]
"""
STDOUT = """\
hf ({'pretrained': '/tmp/weights'}), gen_kwargs: ({}), limit: None, num_fewshot: None, batch_size: 4
| Tasks |Version|     Filter     |n-shot|  Metric   |   |Value|   |Stderr|
|-------|-------|----------------|-----:|-----------|---|----:|---|-----:|
|trivia |N/A    |none            |     0|acc        |↑  |0.875|±  | 0.125|
| - quiz|Yaml   |none            |     0|acc        |↑  |0.875|±  | 0.125|
|       |       |none            |     0|acc_norm   |↑  |0.500|±  | 0.189|
|gen    |Yaml   |flexible-extract|     0|exact_match|↑  |0.500|±  | 0.189|
|       |       |strict-match    |     0|exact_match|↑  |0.000|±  | 0.000|

|Groups|Version|Filter|n-shot|Metric|   |Value|   |Stderr|
|------|-------|------|-----:|------|---|----:|---|-----:|
|trivia|N/A    |none  |     0|acc   |↑  |0.875|±  | 0.125|
"""


def read(stdout, stderr="", required=()):
    reader = CommandMetrics(EvaluationTask(name="lm", required=required), [], Vocabulary.of({}), str)
    for text, is_stderr in ((stderr, True), (stdout, False)):
        for line in text.splitlines():
            reader.read_line(line, is_stderr)
    return reader.finish(seconds=1.0)


@pytest.mark.parametrize("required", [(), ("quiz/acc_norm", "trivia/acc")])
def test_each_row_is_a_metric_with_its_interval_and_nothing_else_is(required):
    found = read(STDOUT, STDERR, required)
    assert found.metrics == {
        "trivia/acc": 0.875,
        "quiz/acc": 0.875,
        "quiz/acc_norm": 0.5,
        "gen/exact_match/flexible-extract": 0.5,
        "gen/exact_match/strict-match": 0,
    }
    assert found.intervals["quiz/acc_norm"] == pytest.approx((0.130, 0.870), abs=0.001)


def test_a_needed_metric_that_is_printed_for_several_tasks_is_not_guessed():
    with pytest.raises(TrialError, match="not evident which series of accuracy"):
        read("task=arc accuracy=0.5\ntask=piqa accuracy=0.7", required=("accuracy",))
