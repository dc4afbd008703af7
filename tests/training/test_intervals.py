"""The intervals of a test score hold the truth, also where samples are small and losses skewed."""

import numpy
import pytest

from orchestrator.recipes.gpt.tester import blocks_of_examples
from orchestrator.training import intervals
from tests.support import populations

CASES = {
    "an accuracy near 1": (lambda: populations.single_label(2, accuracy=0.99), 100),
    "few rows with sure mistakes": (lambda: populations.single_label(6, accuracy=0.9), 30),
    "copies": (lambda: populations.single_label(6, accuracy=0.9, copies=True), 30),
    "rare classes": (lambda: populations.single_label(20, accuracy=0.97), 100),
    "several labels": (lambda: populations.multi_label(8, margin=2.5), 30),
    "long-tailed errors": (lambda: populations.regression(0.3, is_skewed=True), 30),
    "conversations with skewed losses": (lambda: populations.LanguageModel(0.7), 30),
    "scores that are nearly all low": (populations.Grades, 10),
}


@pytest.mark.parametrize(("population", "groups"), CASES.values(), ids=CASES)
def test_intervals_hold_the_truth(population, groups, monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 250)
    for name, (held, _) in populations.coverage(population(), groups, repeats=200).items():
        assert held >= 0.93, name


def test_a_large_sample_gets_about_the_textbook_interval():
    values = numpy.random.default_rng(0).normal(10, 1, 5000)
    low, high = intervals.GroupedRows(numpy.arange(5000)).mean(values)
    assert high - low == pytest.approx(2 * 1.96 / 5000**0.5, rel=0.1)
    assert intervals.GroupedRows(numpy.arange(100)).share(numpy.arange(100) < 90) == pytest.approx(
        (0.8238, 0.9510), abs=1e-4
    )


def test_a_few_groups_give_no_interval_however_many_rows_they_have():
    assert intervals.GroupedRows(numpy.arange(900) % 9).mean(numpy.arange(900.0)) is None


def test_blocks_of_text_hold_whole_documents_unless_those_are_few():
    blocks = blocks_of_examples(120, 10, document_sizes=numpy.full(12, 100))
    assert numpy.unique(blocks, return_counts=True)[1].tolist() == [10] * 12
    assert len(set(blocks_of_examples(200, 10, document_sizes=numpy.array([2001])))) == 50
