"""No conversation is both trained on and scored."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.data.tables import Files
from orchestrator.recipes.chat import prepared
from orchestrator.spec.loading import load
from tests.recipes.chat.conftest import TEMPLATE, make_tokenizer
from tests.recipes.chat.test_tokens import spelled, template

HEADER = ("instruction", "output")
TREE_HEADER = ("id", "parent_id", *HEADER)
TOKENIZER = make_tokenizer(TEMPLATE)


def conversation(words):
    return {"messages": [{"role": role, "content": word} for word in words for role in ("user", "assistant")]}


def examples_of(folder, tables, **keys):
    prepared.write({name: Files(path) for name, path in tables.items()}, template(TOKENIZER, **keys), folder)
    splits = [prepared.Prepared(folder, name) for name in ("train", "validation")]
    return [[spelled(TOKENIZER, split[index]) for index in range(len(split))] for split in splits]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.lists(st.text("abA", min_size=1, max_size=3), min_size=1, max_size=30), st.integers(0, 9))
def test_our_own_split_keeps_copies_and_beginnings_together(tmp_path, table, rows, seed):
    path = table([conversation(words) for words in [*rows, "x", "y"]], "train.jsonl")
    keys = {"messages": "messages", "validation_fraction": 0.4, "split_seed": seed}
    train, validation = examples_of(tmp_path, {"train": path}, **keys)
    assert len(train) + len(validation) == len(rows) + 2
    for scored in map(str.lower, validation):
        assert not any(scored.startswith(trained) or trained.startswith(scored) for trained in map(str.lower, train))


def test_copies_of_a_tree_stay_together(tmp_path, table):
    rows = [(at, at - 1 if at % 2 else "", f"{at // 2 % 5}-{at % 2}", "a") for at in range(40)]
    path = table([TREE_HEADER, *rows])
    train, validation = examples_of(tmp_path, {"train": path}, parent_id="parent_id", validation_fraction=0.4)
    assert (len(train), len(validation)) == (24, 16) and set(train).isdisjoint(validation)


def test_validation_rows_that_training_has_are_left_out_and_counted(tmp_path, table):
    train = table([HEADER, ("one", "a"), ("two", "b")])
    validation = table([HEADER, ("One ", "a"), ("two", "other"), ("three", "b")], "validation.csv")
    _, scored = examples_of(tmp_path, {"train": train, "validation": validation})
    assert scored == ["<s>u:two<end>\n<s>a:[other<end>]", "<s>u:three<end>\n<s>a:[b<end>]"]
    [warning] = prepared.warnings(tmp_path)
    assert warning.startswith("1 of 3 rows")


def test_an_earlier_answer_that_was_trained_on_is_only_context(tmp_path, table):
    train = table([TREE_HEADER, (1, "", "q", "a"), (2, 1, "r", "b")])
    validation = table([TREE_HEADER, (7, 8, "r", "c"), (8, "", "q", "a"), (9, "", "r", "b")], "validation.csv")
    _, scored = examples_of(tmp_path, {"train": train, "validation": validation}, parent_id="parent_id")
    assert scored == ["<s>u:q<end>\n<s>a:a<end>\n<s>u:r<end>\n<s>a:[c<end>]", "<s>u:r<end>\n<s>a:[b<end>]"]


def test_the_beginning_of_a_training_conversation_is_not_scored(tmp_path, table):
    tables = {"train": table([conversation("ab")], "a.jsonl"), "validation": table([conversation("a")], "b.jsonl")}
    with pytest.raises(TrialError, match="1 of 1 rows"):
        examples_of(tmp_path, tables, messages="messages")


def test_plan_tells_of_the_overlap_and_refuses_a_whole_one(spec, table):
    rows = [HEADER, ("one", "a"), ("two", "b")]
    spec["data"] = {"train": table(rows), "validation": table([*rows, ("three", "c")], "validation.csv")}
    assert any("2 of 3 rows" in str(warning) for warning in load({"name": "x", **spec}, {}).warnings)
    with pytest.raises(SpecError, match="2 of 2 rows"):
        load({"name": "x", **spec}, {"data.validation": spec["data"]["train"]})


@pytest.mark.parametrize(("column", "values"), [("split", ("train", "test")), ("label", (True, False))])
def test_rows_that_the_table_sets_apart_stop_the_sweep(spec, table, column, values):
    rows = [{"instruction": f"q{at}", "output": "a", column: values[at % 2]} for at in range(4)]
    spec["data"] = {"train": table(rows, "train.jsonl")}
    with pytest.raises(SpecError, match=rf'train.jsonl:2: .*data.ignore_columns: \["{column}"\]'):
        load({"name": "x", **spec}, {})
    assert not load({"name": "x", **spec}, {"data.ignore_columns": [column]}).warnings
