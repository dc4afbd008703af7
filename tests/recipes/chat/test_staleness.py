"""Only the stored `chat` trials whose score a fix changes are stale, and the others are still found."""

import dataclasses
import json

import numpy
import pytest
from safetensors.numpy import save_file
from tokenizers import processors

from orchestrator.core.history import History
from orchestrator.core.trial_record import TrialRecord
from orchestrator.outcomes.staleness import Staleness
from orchestrator.spec.loading import load
from orchestrator.store.sweeps import SweepStore
from tests.recipes.chat.conftest import TEMPLATE, make_tokenizer

RELEASED_REVISION = 2
ROWS = [f"q{number},a" for number in range(20)]
TABLES = {"train.csv": ROWS, "copies.csv": ROWS * 2, "other.csv": ["new,a"], "overlap.csv": ["new,a", "q0,a"]}
TABLES["bos.csv"] = ["<s>one,a", "<s>two,a"]
# Each model's chat template, whether its tokenizer adds a BOS, and the token at which it stops.
MODELS = {"plain": (None, False, 0), "bos": (None, True, 0), "chat": (TEMPLATE, True, 3), "base": (TEMPLATE, True, 0)}
SPEC = {"name": "s", "recipe": "chat", "model.name": "./plain", "data.train": "train.csv"}
TRAIN_CUT = "3 of 19 train examples were cut to data.max_length, 8."


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in TABLES.items():
        (tmp_path / name).write_text("\n".join(["instruction,output", *rows]))
    for name, (template, adds_bos, stop) in MODELS.items():
        tokenizer = make_tokenizer(template)
        if adds_bos:
            tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "$A $B", [("<s>", 2)])
        tokenizer.save_pretrained(tmp_path / name)
        (tmp_path / name / "config.json").write_text(json.dumps({"eos_token_id": stop}))
    for alpha in (16, 32):
        adapter = tmp_path / f"alpha{alpha}"
        adapter.mkdir()
        (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": alpha}))
        save_file({"base_model.model.q.lora_A.weight": numpy.zeros(1)}, adapter / "adapter_model.safetensors")
    return tmp_path


def released_record(keys, warning=None):
    trial = load(SPEC, keys).cells[0].first
    record = TrialRecord(**dataclasses.asdict(trial.definition()), starts=1, step=5, revision=RELEASED_REVISION)
    record.config["data"]["max_length"] = keys.get("data.max_length", 512)
    record.warnings = {warning: warning} if warning else {}
    return record


@pytest.mark.parametrize(
    ("keys", "warning", "reason"),
    [
        ({}, None, None),
        ({}, TRAIN_CUT, "were cut"),
        ({"data.text": "instruction", "data.max_length": 8}, TRAIN_CUT, None),
        ({"data.text": "instruction", "data.max_length": 8}, TRAIN_CUT.replace("train", "validation"), "were cut"),
        ({"data.padding_quantile": 0.5}, None, "were cut"),
        ({"data.train": "copies.csv"}, None, "copies"),
        ({"data.train": "copies.csv", "data.validation": "other.csv"}, None, None),
        ({"data.validation": "overlap.csv"}, None, "copies"),
        ({"model.name": "./bos"}, None, "BOS"),
        ({"model.name": "./bos", "data.prompt_start": "<s>Q"}, None, None),
        ({"model.name": "./bos", "data.text": "instruction"}, None, None),
        ({"model.name": "./bos", "data.text": "instruction", "data.train": "bos.csv"}, None, "BOS"),
        ({"model.name": "./chat"}, None, None),
        ({"model.name": "./base"}, None, "would not stop"),
        ({"model.name": "./base", "lora.enabled": False}, None, None),
        ({"data.add_marker_tokens": True}, None, "special token"),
        ({"train.load.path": "alpha16"}, None, None),
        ({"train.load.path": "alpha32"}, None, "lost its scale"),
    ],
    ids=str,
)
def test_a_trial_is_stale_only_where_its_keys_or_its_files_show_a_change(folder, keys, warning, reason):
    staleness = Staleness("chat", [], SweepStore(str(folder / "runs"), "s"), History())
    reasons = staleness.reasons(released_record(keys, warning))
    assert [reason in text for text in reasons] == ([True] if reason else [])


@pytest.mark.parametrize(
    ("warning", "revision", "is_found"), [(None, RELEASED_REVISION, True), (TRAIN_CUT, 2, False), (None, 7, False)]
)
def test_the_former_default_length_finds_a_trial_only_where_it_made_no_difference(folder, warning, revision, is_found):
    record = released_record({}, warning)
    record.revision = revision
    history = History()
    history.trials[record.id] = record
    spec = load(SPEC, {"data.max_length": 512})
    spec.defer_to(history)
    assert (spec.cells[0].first.id == record.id) == is_found


def test_former_defaults_that_change_no_result_change_no_id(folder):
    def ids(**space):
        return [planned.first.id for planned in load(SPEC | {"space": space}, {}).cells]

    [plain] = ids()
    assert ids(**{"train.activation_checkpointing": [True, False]})[0] == plain
    loading = {"train.load.path": ["alpha16"]}
    assert ids(**loading, **{"train.load.strategy": ["if_available"]}) == ids(**loading)
