"""What `proxy: auto` stands for in each built-in recipe."""

import pytest

from orchestrator.recipes import registry
from orchestrator.spec.loading import load
from orchestrator.spec.proxy_rungs import plan_rungs
from orchestrator.spec.trials import defaults_of
from tests.support import samples

MUP = {"model.parametrization": "mup", "model.base_width": 32}


def rungs(name, values, axes=("optimizer.lr",)):
    recipe = registry.load(name)
    return recipe.cheaper_versions(defaults_of(recipe) | values, axes)


def test_a_shorter_run_has_its_whole_schedule_and_evaluates_no_more_often():
    values = {"train.duration": 1600, "optimizer.warmup": "50 steps", "optimizer.decay": "20%"}
    assert rungs("gpt", values) == [
        {"train.duration": "100 steps", "optimizer.warmup": "4 steps", "train.eval_every": "100%"},
        {"train.duration": "400 steps", "optimizer.warmup": "13 steps", "train.eval_every": "50%"},
    ]


@pytest.mark.parametrize(
    ("name", "duration", "shorter"),
    [
        ("classify", "2 epochs", ["0.125 epochs", "0.5 epochs"]),
        ("chat", "128 steps", ["8 steps", "32 steps"]),
        ("chat", "100 steps", ["25 steps"]),
        ("chat", "20 steps", []),
        ("chat", "0 steps", []),
        ("gpt", "1.6B tokens", ["100000000 tokens", "400000000 tokens"]),
        ("gpt", "1M tokens", []),
    ],
)
def test_each_unit_is_scaled_and_a_run_of_too_few_steps_is_left_out(name, duration, shorter):
    assert [rung["train.duration"] for rung in rungs(name, {"train.duration": duration})] == shorter


def test_no_axis_is_set():
    assert rungs("gpt", {}, axes=["train.duration"]) == []
    assert rungs("gpt", {}, axes=["train"]) == []
    assert rungs("gpt", {"optimizer.warmup": 100}, axes=["optimizer.warmup"]) == []
    assert rungs("gpt", {}, axes=["optimizer.warmup", "train.eval_every"])[0] == {"train.duration": "625 steps"}


def test_where_the_epochs_are_an_axis_there_are_fewer_rows():
    assert rungs("classify", {"data.sample": 0.5}, ["train.duration"]) == [
        {"data.sample": 1 / 32},
        {"data.sample": 1 / 8},
    ]
    assert rungs("chat", {"train.duration": 500}, ["train.duration"]) == []
    assert rungs("chat", {"data.sample_splits": ["validation"]}, ["train.duration"]) == []


def test_a_run_that_goes_on_from_a_saved_step_is_not_shortened():
    assert rungs("gpt", MUP | {"train.load.path": "/saved"}) == []
    assert rungs("gpt", MUP | {"train.load.path": "/saved", "train.load.trainer": False}) == rungs("gpt", {})


def test_answers_are_generated_for_a_sample():
    assert [rung["data.sample"] for rung in rungs("chat", {"evaluation.metric": "bleu"})] == [0.25, 0.25]
    assert "data.sample" not in rungs("chat", {})[0]


@pytest.mark.parametrize(
    ("width", "heads", "shapes"),
    [
        (256, 4, [(32, 4), (64, 4)]),
        (768, 12, [(96, 4), (192, 4)]),
        (12288, 96, [(1536, 12), (3072, 24)]),
        (100, 1, [(32, 1)]),
    ],
)
def test_under_mup_the_model_narrows_and_its_heads_divide_it(width, heads, shapes):
    narrow = rungs("gpt", MUP | {"model.width": width, "model.heads": heads})
    assert narrow == [{"model.width": width, "model.heads": heads} for width, heads in shapes]


def test_under_mup_the_run_shortens_where_the_model_cannot_narrow():
    assert rungs("gpt", MUP, axes=["model.width"]) == rungs("gpt", {})
    assert rungs("gpt", MUP | {"model.width": 48, "model.heads": 4}) == rungs("gpt", {})


def test_a_length_from_the_environment_is_shortened_too(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPS", "200")
    spec = samples.gpt(tmp_path) | {"name": "s", "train": {"duration": "${env:STEPS}"}, "proxy": "auto"}
    [plan] = plan_rungs(load(spec | {"space": {"optimizer.lr": {"search": "recommended"}}}))
    assert plan.rung["values"]["train.duration"] == "50 steps"
