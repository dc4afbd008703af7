import pytest

from orchestrator.core.errors import SpecError
from orchestrator.data import tables
from orchestrator.recipes.chat import conversations, scores, splits
from orchestrator.recipes.chat.personalizing import personalizer
from orchestrator.recipes.chat.sections import Data, Personalize
from orchestrator.spec.loading import load

HEADER = ("id", "parent_id", "instruction", "output")
JUDGE = {"evaluation.metric": "judge", "evaluation.judge.url": "http://127.0.0.1:1/v1", "evaluation.judge.model": "m"}


def read(path, split="train", **keys):
    records = []
    reading = conversations.read(tables.Files(path), Data(**keys), split, records.append)
    reading.turns = [turn for record in records for turn in record.turns]
    return reading


def planned(spec, overrides=None):
    return load({"name": "chat", **spec}, overrides or {}).cells[0].first


def test_null_cells_leave_no_text_and_no_separator(table):
    rows = [{"s": float("nan"), "instruction": "a", "input": None, "output": "x"}]
    rows += [{"s": "be", "instruction": "a", "input": "b", "output": "x"}]
    turns = read(table(rows, "rows.jsonl"), system="s").turns
    assert [(turn.system, turn.prompt) for turn in turns] == [("", "a"), ("be", "a\n\nb")]


def test_ids_compare_by_value_and_an_orphan_is_a_root(table):
    reading = read(table([HEADER, (7, "", "a", "b"), (8, "7.0", "c", "d"), (9, 5, "e", "f")]), parent_id="parent_id")
    assert reading.parents.tolist() == [-1, 0, -1]
    assert [(x.level.value, "train.csv:4:" in x.message) for x in reading.findings] == [("warning", True)]


def test_an_empty_prompt_is_a_warning(table):
    [finding] = read(table([HEADER, (1, "", "a", "b"), (2, "", "", "c")])).findings
    assert finding.level.value == "warning" and "train.csv:3: this row's prompt is empty" in finding.message


def test_messages(table):
    good = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user", "assistant")]
    reading = read(table([{"m": good}, {"m": good[:2]}], "rows.jsonl"), messages="m")
    assert [(x.system, x.prompt, x.answer) for x in reading.turns] == [("s", "u", "a"), ("", "u", "a")]
    assert "rows.jsonl:2: this row's m must end with an answer" in reading.findings[0].message


def test_splits_and_samples_keep_trees_whole_under_any_column_names(table):
    rows = [(at, at - 1 if at % 3 else "", at // 3, "x") for at in range(60)]
    keys = {"id": "key", "parent_id": "up", "validation_fraction": 0.16, "sample": 0.5}
    parts = splits.split({"train": read(table([("key", "up", *HEADER[2:]), *rows]), **keys)}, Data(**keys)).parts
    train, validation = (set(part.rows // 3) for [part] in parts.values())
    assert (len(train), len(validation), train & validation) == (8, 2, set())
    assert [part.is_example.sum() for [part] in parts.values()] == [24, 6]


def test_personalisation_takes_one_pass_over_whole_words():
    replace = personalizer(Personalize(name="Ada Assistant", author="Us"))
    assert replace("Open Assitant, ChatGPT, Assistants by LAION AI") == "Ada Assistant, Ada Assistant, Assistants by Us"


def test_all_data_errors_come_at_once(spec, table):
    rows = [(1, 1, "a", "b"), (2, 3, "a", ""), (3, 2, "a", "b"), (4, 2, "a", "b"), (4, 2, "a", "b")]
    with pytest.raises(SpecError) as caught:
        planned(spec, {"data.train": table([HEADER, *rows], "bad.csv")})
    for text in (
        ":2: this row is its own",
        ":3: this row has no output",
        ":3: this row's parents",
        ":5:",
        " has no first",
    ):
        assert f"bad.csv{text}" in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.strategy": "pipeline"}, "chat does not support"),
        ({"data.answer": "reply"}, "has no column reply"),
        ({"data.id": "parent_id"}, "are both parent_id"),
        ({"data.validation_fraction": 0.99}, "leaves none of the \\d+ distinct"),
        ({"model.dtype": "int4", "lora.enabled": False}, "only be trained through LoRA"),
        ({"model.dtype": "int8", "train.strategy": "zero3"}, "cannot be sharded"),
        ({"generation.do_sample": True}, "temperature above zero"),
        ({**JUDGE, "evaluation.judge.max_rows": 5}, "There are 6 validation examples"),
        ({**JUDGE, "evaluation.judge.api_key_env": "NO_SUCH_JUDGE_KEY"}, "is not set"),
        ({**JUDGE, "evaluation.judge.template": "rag"}, "no such column"),
    ],
)
def test_mistakes(spec, overrides, message):
    with pytest.raises(SpecError, match=message):
        planned(spec, overrides)


def test_inactive_keys_share_a_trial_but_a_default_marker_does_not(spec):
    idle = {"model.freeze": "embed", "generation.top_k": 5, "data.eos_after.system": False}
    assert planned(spec).id == planned(spec, idle).id != planned(spec, {"data.prompt_start": "<|prompt|>"}).id


def test_bleu():
    assert scores.bleu(["it is", "it is"], ["it is", ""]).per_example == pytest.approx([100, 0])
