"""Under `folds`, a built-in recipe scores each row once, and never beside a copy of it in training."""

import csv
import json
from collections import Counter

import numpy
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from orchestrator.core.errors import SpecError
from orchestrator.data import folds
from orchestrator.data.folds import Fold
from orchestrator.data.tables import Files
from orchestrator.recipes.chat import conversations, splits
from orchestrator.recipes.chat import run as chat_run
from orchestrator.recipes.chat.sections import Data
from orchestrator.recipes.classify import run as classify_run
from orchestrator.recipes.gpt import folds as gpt_folds
from orchestrator.recipes.gpt import run as gpt_run
from orchestrator.recipes.gpt.token_files import END_TYPE, TokenFile
from orchestrator.spec.loading import load
from orchestrator.training.chunks import ChunkRunner
from tests.support import samples
from tests.support.local import run_trial

RUNS = {"gpt": gpt_run, "classify": classify_run, "chat": chat_run}
fold_counts = st.integers(2, 5)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), min_size=5), fold_counts, st.integers(0, 9))
def test_groups_stay_whole_and_no_fold_is_empty(rows, count, seed):
    groups, classes = numpy.array(rows).T
    assume(len(set(groups)) >= count)
    assigned = folds.assign(groups, count, seed, "texts", classes)
    assert set(assigned) == set(range(count))
    assert len(set(zip(groups, assigned, strict=True))) == len(set(groups))


@given(st.lists(st.integers(0, 5), min_size=5), fold_counts)
def test_folds_differ_by_at_most_one_row_of_each_class_and_one_in_all(classes, count):
    classes = numpy.array(classes)
    assigned = folds.assign(numpy.arange(len(classes)), count, 0, "texts", classes)
    for chosen in (assigned, *(assigned[classes == label] for label in set(classes))):
        assert numpy.ptp(numpy.bincount(chosen, minlength=count)) <= 1


documents = st.lists(st.lists(st.integers(1, 3), max_size=3).map(tuple), min_size=10, max_size=40)


@settings(max_examples=40)
@given(documents, documents, fold_counts)
def test_gpt_scores_each_document_once_and_keeps_copies_together(tmp_path_factory, train, validation, count):
    folder = tmp_path_factory.mktemp("folds")
    files = {}
    for split, own in {"train": train, "validation": validation}.items():
        numpy.array([token for tokens in own for token in (*tokens, 0)], "uint16").tofile(folder / f"{split}.bin")
        numpy.zeros(0, END_TYPE).tofile(folder / "ends")
        files[split] = TokenFile(folder / f"{split}.bin", vocabulary=4, end_of_text=0, ends_path=folder / "ends")
    gpt_folds.write(files, count, ChunkRunner(cores=1), folder)

    def documents_in(tokens):
        return Counter(tuple(part[:-1]) for part in numpy.split(tokens, numpy.flatnonzero(tokens == 0) + 1)[:-1])

    all_scored = Counter()
    for number in range(count):
        stretches, held_out = gpt_folds.hold_out(folder, files, Fold(number, count))
        trained = documents_in(numpy.concatenate(stretches))
        scored = documents_in(held_out)
        assert trained + scored == Counter(train + validation)
        assert set(trained) & set(scored) <= {()}
        all_scored += scored
    assert all_scored == Counter(train + validation)


dialogues = st.lists(st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=3), min_size=4, max_size=12)


@settings(max_examples=25)
@given(dialogues, dialogues, st.integers(2, 3))
def test_chat_scores_each_row_once_and_keeps_trees_and_their_copies_together(
    tmp_path_factory, train, validation, count
):
    tables = {"train": train, "validation": validation}
    assume(len({turns[0] for turns in train + validation}) >= count)
    data = Data(parent_id="parent_id")
    readings = {}
    first_turns = {}
    for split, own in tables.items():
        rows = []
        for turns in own:
            for depth, turn in enumerate(turns):
                first_turns[split, len(rows)] = turns[0]
                rows.append((len(rows), len(rows) - 1 if depth else "", turn, "yes"))
        path = write(tmp_path_factory.mktemp("folds") / "a.csv", ("id", "parent_id", "instruction", "output"), rows)
        readings[split] = conversations.read(Files(path), data, split)
    all_scored = []
    for number in range(count):
        parts = splits.split_by_fold(readings, data, Fold(number, count)).parts
        trained, scored = ([(part.source, row) for part in parts[name] for row in part.rows] for name in tables)
        assert sorted(trained + scored) == sorted(first_turns)
        assert not set(map(first_turns.get, trained)) & set(map(first_turns.get, scored))
        all_scored += scored
    assert sorted(all_scored) == sorted(first_turns)


def write(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def task_of(folder, spec, monkeypatch, **keys):
    """Returns the task that the trainer would be given."""
    tasks = []
    with monkeypatch.context() as patch:
        patch.setattr(RUNS[spec["recipe"]], "train", lambda config, task, trial: tasks.append(task))
        run_trial(folder, spec, keys)
    return tasks[0]


def labelled(examples):
    pieces = zip(examples.starts, examples.lengths, examples.labels(slice(None)), strict=True)
    return Counter((tuple(examples.tokens[start : start + length]), label) for start, length, label in pieces)


def test_classify_pools_both_tables_and_tokenizes_them_once(tmp_path, monkeypatch):
    spec = samples.classify(tmp_path)
    more = sorted(samples.labelled_rows(30, seed=1), key=lambda row: row[1], reverse=True)  # its labels get other codes
    spec["data"]["validation"] = write(tmp_path / "more.csv", ("text", "label"), more)
    tasks = [task_of(tmp_path, spec, monkeypatch, folds=3, fold=fold, seed=fold) for fold in range(3)]
    assert len({task.prepared.folder for task in tasks}) == 1
    assert len({task.fingerprint for task in tasks}) == 3
    rows = [*samples.labelled_rows(90), *more]
    pool = Counter((tuple(tasks[0].tokenizer.encode(text)), tasks[0].classes.index(label)) for text, label in rows)
    assert sum((labelled(task.validation) for task in tasks), Counter()) == pool
    for task in tasks:
        assert labelled(task.examples) + labelled(task.validation) == pool
        assert not labelled(task.examples) & labelled(task.validation)
    by_class = [numpy.bincount(task.validation.labels(slice(None))) for task in tasks]
    assert numpy.ptp(by_class, axis=0).max() <= 1
    reshuffled = task_of(tmp_path, spec, monkeypatch, **{"folds": 3, "fold": 0, "data.split_seed": 1})
    assert labelled(reshuffled.validation) != labelled(tasks[0].validation)


def test_a_regression_spreads_its_targets_over_the_folds(tmp_path, monkeypatch):
    spec = samples.classify(tmp_path)
    spec["data"] |= {"task": "regression", "train": write(tmp_path / "a.csv", ("text", "label"), enumerate(range(60)))}
    for fold in range(3):
        targets = task_of(tmp_path, spec, monkeypatch, folds=3, fold=fold).validation.labels(slice(None))
        assert numpy.bincount(targets.astype(int) // 6).tolist() == [2] * 10


def test_gpt_cuts_one_long_text_into_stretches(tmp_path, monkeypatch):
    spec = samples.gpt(tmp_path)
    (tmp_path / "text.txt").write_text("".join(map(str, range(1000, 3000))))
    corpora = [task_of(tmp_path, spec, monkeypatch, folds=4, fold=fold, seed=fold).corpus for fold in range(4)]
    scored = [corpus.validation.stretches[0].tolist() for corpus in corpora]
    assert [len(tokens) for tokens in scored] == [2000] * 4
    assert numpy.concatenate(scored).tolist() == corpora[0].files["train"].open().tolist()
    assert [tokens.tolist() for tokens in corpora[1].train.stretches] == [scored[0], scored[2] + scored[3]]


def test_chat_scores_a_fold_of_two_tables_with_different_columns(tmp_path):
    spec = samples.chat(tmp_path)
    rows = [{"instruction": f"so {'the ' * at}", "output": "glad", "note": at} for at in range(12)]
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec["data"]["validation"] = str(tmp_path / "more.jsonl")
    outcomes = [run_trial(tmp_path, spec, {"folds": 2, "fold": fold}) for fold in range(2)]
    for outcome in outcomes:
        assert outcome.logged("data/train_examples") == outcome.logged("data/validation_examples") == {0: 36}
    assert outcomes[0].metrics["eval/loss"] != outcomes[1].metrics["eval/loss"]


@pytest.mark.parametrize("recipe", RUNS)
def test_only_trials_of_one_fold_share_their_steps(tmp_path, recipe):
    spec = {"name": "s", **getattr(samples, recipe)(tmp_path)}
    roots = {
        (fold, stop): load(spec, {"folds": 2, "fold": fold, "train.hard_stop": stop}).cells[0].first.root
        for fold in (0, 1)
        for stop in (2, 3)
    }
    assert roots[0, 2] == roots[0, 3] != roots[1, 2] == roots[1, 3]


@pytest.mark.parametrize("recipe", ["classify", "chat"])
def test_plan_refuses_folds_that_cannot_be_made_and_counts_the_keys_that_act(tmp_path, recipe):
    spec = {"name": "s", **getattr(samples, recipe)(tmp_path), "folds": 3}
    with pytest.raises(SpecError, match="would train on the fold that is held out"):
        load(spec, {"data.train_on_validation": True})
    header = ("text", "label") if recipe == "classify" else ("instruction", "output")
    with pytest.raises(SpecError, match=r"folds is 3, but the number of distinct \w+ is only 2"):
        load(spec, {"data.train": write(tmp_path / "few.csv", header, [("good", "glad"), ("bad", "sad")] * 5)})

    def id_with(keys):
        return load(spec, keys).cells[0].first.id

    assert id_with({"data.validation_fraction": 0.4}) == id_with({})
    spec["data"]["validation"] = write(tmp_path / "more.csv", header, samples.labelled_rows(9, seed=1))
    assert id_with({"data.split_seed": 1}) != id_with({})
