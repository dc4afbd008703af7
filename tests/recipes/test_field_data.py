"""Tables that the first release misread: what is learned from them now, and which stored trials are stale."""

import dataclasses
import functools
import json
import shutil

import pytest
import yaml

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.core.history import History
from orchestrator.core.records import Warned
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.staleness import Staleness
from orchestrator.recipes.chat.prepared import Prepared
from orchestrator.spec.loading import load
from orchestrator.store.sweeps import SweepStore
from tests.support.local import run_trial

TALK = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
PLAIN = {"instruction": "q", "output": "a"}


@pytest.mark.parametrize(
    ("recipe", "rows", "keys", "stale"),
    [
        ("chat", [PLAIN | {"input": "i", "system": "s"}], {}, False),
        ("chat", [PLAIN] * 100 + [PLAIN | {"input": "i"}], {}, True),
        ("chat", [PLAIN] * 100 + [PLAIN | {"source": "x"}], {}, False),
        ("chat", [{"instruction": TALK[:1], "output": TALK[1:]}], {}, True),
        ("chat", [{"m": TALK}], {"messages": "m"}, False),
        ("chat", [{"m": TALK, "s": "be"}], {"messages": "m", "system": "s"}, True),
        ("chat", [{"m": [TALK[0], TALK[1] | {"reasoning_content": "hm"}]}], {"messages": "m"}, True),
        ("chat", [{"m": [*TALK, TALK[0], TALK[1] | {"weight": 0}]}], {"messages": "m"}, True),
        ("classify", [{"text": "x", "label": -1}], {}, False),
        ("classify", [{"text": "x", "label": ["a"]}], {}, True),
        ("gpt", [{"text": "x"}], {}, False),
        ("gpt", [{"text": ["x"]}], {}, True),
    ],
)
def test_only_trials_on_misread_data_are_stale(tmp_path, recipe, rows, keys, stale):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 3))
    if recipe == "chat":  # the rows are copies of each other, so none can be held out
        validation = tmp_path / "b.jsonl"
        validation.write_text(path.read_text().replace('"q"', '"other"'))
        keys = keys | {"validation": str(validation)}
    trial = (
        load(
            {
                "name": "s",
                "recipe": recipe,
                "model.name" if recipe == "chat" else "seed": 1,
                "data": {"train": str(path), **keys},
            }
        )
        .cells[0]
        .first
    )
    record = TrialRecord(**dataclasses.asdict(trial.definition()))
    record.starts, record.step = 1, 5
    judge = functools.partial(Staleness, recipe, [], SweepStore(str(path.parent), "s"), History())
    assert bool(judge().reasons(record, trial)) == bool(judge().reasons(record)) == stale
    for table in tmp_path.glob("*.jsonl"):
        table.unlink()
    assert ["to be checked" in x for x in judge().reasons(record)] == [True] * (recipe != "gpt")
    record.revision = trial.recipe.revision
    assert not judge().reasons(record)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def case(real_data, here, hub_model):
    def run(name, overrides=None):
        shutil.copytree(real_data / "cases/field" / name, here, dirs_exist_ok=True)
        shutil.rmtree(here / "store", ignore_errors=True)
        spec = yaml.safe_load((here / "spec.yaml").read_text())
        overrides = {"model.name": hub_model(spec["model.name"]), "train.duration": 0, **(overrides or {})}
        outcome = run_trial(here, spec, overrides)
        outcome.said = " ".join(x.text for x in outcome.of(Warned))
        if spec["recipe"] == "chat":
            from transformers import AutoTokenizer

            [entry] = here.glob("store/.cache/chat-*/**/train.tokens")
            splits = [Prepared(entry.parent, name) for name in ("train", "validation")]
            decode = AutoTokenizer.from_pretrained(outcome.weights).decode
            outcome.texts = [
                decode(split[at].tokens).replace("<|endoftext|>", "") for split in splits for at in range(len(split))
            ]
        return outcome

    return run


def test_real_chat_cases(case, real_data):
    first = "<|prompt|>What is 0 plus one?<|answer|>It is 1."
    late = json.loads((real_data / "cases/field/chat-late-column/late_column.jsonl").read_text().splitlines()[-1])
    assert any(late["input"] in text for text in case("chat-late-column").texts)
    assert first in case("chat-message-lists").texts and first in case("chat-shards").texts
    assert f"<|system|>Answer like a pirate.{first}" in case("chat-system-column").texts
    assert "reasoning_content" in case("chat-reasoning").said
    with pytest.raises(TrialError, match="tool call"):
        case("chat-tool-calls")
    with pytest.raises(SpecError, match="data.skip_invalid"):
        case("chat-one-bad-row")
    assert case("chat-one-bad-row", {"data.skip_invalid": True}).logged("data/train_skipped") == {0: 1}
    for name in ("wrapped.json", "alpaca.jsonl.zst", "alpaca.parquet.gzip", "repr.csv"):
        keys = {"data.train": name} | ({"data.messages": "messages"} if name == "repr.csv" else {})
        assert first in case("chat-containers", keys).texts


def test_real_classify_cases(case):
    def classes(outcome):
        return list(json.loads((outcome.weights / "config.json").read_text())["label2id"])

    assert classes(case("classify-multi-label")) == ["anger", "joy"]
    with pytest.raises(SpecError, match="data.labels"):
        case("classify-minus-one")
    assert len(classes(case("classify-minus-one", {"data.labels": [-1, 0, 1, 2]}))) == 4
    for keys in ({"data.labels": [0, 1, 2]}, {"data.train": "minus1.parquet"}):
        assert (
            "2 rows are left out" in (outcome := case("classify-minus-one", keys)).said and len(classes(outcome)) == 3
        )
