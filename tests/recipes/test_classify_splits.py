"""No row of `classify` is both trained on and scored, and the prepared tokens are the tokenizer's own."""

import csv
import math

import numpy
import pytest
from transformers import AutoTokenizer

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.core.records import Warned
from orchestrator.data.tables import Files
from orchestrator.recipes.classify import data, splitting, tokenizing
from orchestrator.recipes.classify.config import Data
from orchestrator.spec.loading import load
from orchestrator.training.chunks import ChunkRunner
from orchestrator.training.splits import Source
from tests.support import samples
from tests.support.local import run_trial


def write(path, rows, header=("text", "label")):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def split(digests, **keys):
    rows = splitting.UsableRows("a.csv", numbers=numpy.arange(len(digests)), digests=numpy.array(digests))
    chosen = splitting.choose_rows({"train": rows}, Data(**keys)).rows
    return chosen["train"].numbers, chosen["validation"].numbers


@pytest.mark.parametrize("count", [2, 70, 1001])
def test_without_copies_the_held_out_rows_are_the_first_of_a_permutation(count):
    _, validation = split(numpy.random.default_rng(0).permutation(count))
    expected = numpy.random.default_rng(1337).permutation(count)[: math.ceil(count / 10)]
    assert validation.tolist() == sorted(expected)


@pytest.mark.parametrize("seed", range(5))
def test_copies_stay_together_and_a_common_text_does_not_swamp_validation(seed):
    digests = numpy.array([*[0] * 100, *numpy.random.default_rng(seed).integers(1, 60, 100)])
    train, validation = split(digests, split_seed=seed)
    assert not set(digests[train]) & set(digests[validation])
    assert (len(train), len(validation)) == (180, 20)


def test_groups_that_are_all_too_large_still_give_a_split():
    assert len(split([1] * 6 + [2] * 4)[1]) == 4
    with pytest.raises(TrialError, match="copies of one text"):
        split([1] * 10)


def test_the_plan_counts_the_validation_rows_that_occur_in_training(tmp_path):
    train = write(tmp_path / "train.csv", [("a b", "x"), ("c", "y"), ("d", "x")])
    validation = write(tmp_path / "validation.csv", [("A  b", "y"), ("e", "x"), ("d", "x")])
    spec = {"name": "s", "recipe": "classify", "data": {"train": train, "validation": validation, "sample": 0.1}}
    [warning] = load(spec).warnings
    assert "2 of 3 rows" in warning.message
    with pytest.raises(SpecError, match="3 of 3 rows"):
        load(spec, {"data.validation": train})


@pytest.mark.slow
def test_a_trial_warns_of_overlap_only_where_the_plan_could_not(tmp_path, monkeypatch):
    spec = samples.classify(tmp_path)
    rows = [samples.labelled_rows(90)[0], ("never seen", "sad")]
    spec["data"]["validation"] = write(tmp_path / "validation.csv", rows)
    outcome = run_trial(tmp_path, spec)
    assert (outcome.of(Warned), outcome.metrics["eval/baseline_accuracy"]) == ([], 1)

    open_source = Source.__init__

    def open_as_fetched(source, *arguments):
        open_source(source, *arguments)
        source.is_planned = False

    monkeypatch.setattr(Source, "__init__", open_as_fetched)
    [warning] = run_trial(tmp_path, spec).of(Warned)
    assert "1 of 2 rows" in warning.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/bert_uncased_L-2_H-128_A-2", "distilbert/distilgpt2"])
@pytest.mark.parametrize("lower_cases", [True, False])
@pytest.mark.parametrize("keys", [{}, {"text_pair": "second"}, {"sample": 0.5}])
def test_each_row_has_the_tokens_of_a_plain_call(tmp_path, hub_model, monkeypatch, name, keys, lower_cases):
    monkeypatch.setattr(tokenizing, "ROWS_PER_CHUNK", 16)
    monkeypatch.setattr(tokenizing, "ROWS_PER_COPY", 7)
    tokenizer = AutoTokenizer.from_pretrained(hub_model(name), do_lower_case=lower_cases)
    starts = ["Café 東京", "[SEP]", "[sep]", "Plain, WORDS!", "a\x07b\tc", "NewWord", ""]
    tokenizer.add_tokens(["NewWord"])
    texts = [f"{row} {starts[row % len(starts)]} {text}" for row, (text, _) in enumerate(samples.labelled_rows(100))]
    rows = [(text, "and more " * (row % 3), row if row % 10 else "") for row, text in enumerate(texts)]
    tables = {"train": Files(write(tmp_path / "a.csv", rows, header=("text", "second", "label")))}
    options = Data(task="regression", skip_invalid=True, **keys)
    data.write(tables, options, tokenizer, 16, tmp_path, runner=ChunkRunner(cores=2))

    seen = []
    for part in data.SPLITS:
        examples = data.Labelled(tmp_path, part, tokenizer, layout=None)
        numbers = examples.labels(slice(None)).astype(int)  # each row's target is its number
        columns = [[rows[number][column] for number in numbers] for column in range(len(options.text_columns))]
        expected = tokenizer(*columns, truncation=True, max_length=16, return_token_type_ids=True)
        for stored, field in ((examples.tokens, "input_ids"), (examples.segments, "token_type_ids")):
            assert [row.tolist() for row in numpy.split(stored, examples.starts[1:])] == expected[field]
        seen += numbers.tolist()
    assert len(set(seen)) == len(seen) == (44 if "sample" in keys else 90)
