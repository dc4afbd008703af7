"""`{search: recommended}` becomes an ordinary searched axis in each cell, from the recipe's prior."""

import json

import pytest

from orchestrator.planning.summary import plan_summary
from orchestrator.recipes.function.recipe import FunctionRecipe
from orchestrator.recipes.pretrained_size import rough_parameters
from orchestrator.recipes.prior import Prior
from orchestrator.spec import writing
from orchestrator.spec.loading import load
from tests.support.simulation import Simulation

RATE = {"optimizer.lr": {"search": "recommended"}}
GPT = {"name": "s", "recipe": "gpt", "data": {"train": "text.txt", "tokenizer": "char"}, "model.heads": 4}
CHAT = {"name": "s", "recipe": "chat", "model.name": "Qwen/Qwen3-8B", "data.train": "chat.csv"}
CLASSIFY = {"name": "s", "recipe": "classify", "data.train": "train.csv"}


@pytest.fixture(autouse=True)
def data(specs):
    specs.folder.write("chat.csv", "instruction,output\nSay yes.,Yes.\nSay no.,No.\n")


def centres(spec, key="optimizer.lr"):
    return [planned.first.params[key] for planned in load(spec).cells]


def test_each_cell_has_its_own_range_and_starts_at_its_centre_and_neighbours():
    narrow, wide = load(GPT | {"space": {"model.width": [100, 1000], **RATE}}).cells
    assert [point["optimizer.lr"] for point in narrow.starts] == [0.01, 0.03, 0.0033]
    assert narrow.cell.searched["optimizer.lr"].ends() == [0.00033, 0.3]
    assert wide.first.params == {"model.width": 1000, "optimizer.lr": 0.001}


def test_under_mup_the_base_width_decides():
    mup = {"model.parametrization": "mup", "model.base_width": 32}
    assert centres(GPT | mup | {"space": {"model.width": [64, 512], **RATE}}) == [0.031, 0.031]


def test_the_rate_follows_the_kind_of_tuning():
    methods = {
        "reference": {"lora.r": 16, "lora.alpha": 32},
        "scaled": {"lora.r": 16, "lora.alpha": "${calc:8 * lora.r}"},
        "rslora": {"lora.r": 16, "lora.alpha": 32, "lora.rslora": True},
        "defaults": {},
        "full": {"lora.enabled": False},
        "sgd": {"lora.enabled": False, "optimizer.name": "sgd"},
    }
    reference, scaled, rslora, defaults, full, sgd = centres(CHAT | {"space": {"method": {"grid": methods}, **RATE}})
    assert 3e-4 <= reference <= 5e-4
    assert 2e-4 <= defaults <= 6e-4
    assert scaled == rslora == pytest.approx(reference / 2, rel=0.05)
    assert full == pytest.approx(reference / 10)
    assert sgd == pytest.approx(full * 100)


def test_a_smaller_encoder_gets_a_higher_rate():
    names = ["google/bert_uncased_L-2_H-128_A-2", "bert-base-uncased", "FacebookAI/roberta-large"]
    assert centres(CLASSIFY | {"space": {"model.name": names, **RATE}}) == [0.00058, 0.00005, 0.000021]


def test_a_prior_sees_the_centre_of_another():
    both = RATE | {"lora.r": {"search": "recommended"}}
    assert centres(CHAT | {"space": both}, "lora.r") == [16]
    assert centres(CHAT | {"space": both}) == centres(CHAT | {"lora.r": 16, "space": RATE})


def test_each_searched_variant_has_its_centre_tried_before_any_neighbour():
    methods = {"full": {"lora.enabled": False, **RATE}, "lora": {"lora.r": 16, "lora.alpha": 32, **RATE}}
    [planned] = load(CHAT | {"space": {"method": {"choice": methods}}}).cells
    full, lora, *neighbours = planned.starts
    assert lora["method=1/optimizer.lr"] == pytest.approx(10 * full["method=0/optimizer.lr"])
    assert [point["method"] for point in neighbours] == [0, 0, 1, 1]


def test_given_starts_come_first_and_are_completed_from_the_centre():
    space = RATE | {"optimizer.weight_decay": {"search": "recommended"}}
    [planned] = load(GPT | {"model.width": 100, "space": space, "search.start": {"optimizer.lr": 0.002}}).cells
    assert [tuple(point.values()) for point in planned.starts[:2]] == [(0.002, 0.1), (0.01, 0.1)]


def test_where_may_rule_the_centre_out():
    [planned] = load(GPT | {"model.width": 100, "space": RATE, "where": "optimizer.lr < 0.005"}).cells
    assert planned.starts == [{"optimizer.lr": 0.0033}]


def test_a_baseline_keeps_the_search_of_its_cell_or_is_one_configuration():
    spec = GPT | {"space": {"model.width": [100, 200], **RATE}}
    assert centres(spec | {"baseline": {"model.width": 400}}) == [0.0025, 0.01, 0.005]
    assert not load(spec | {"baseline": {"model.width": 100, "optimizer.lr": 0.5}}).cells[0].cell.searched


def test_the_batch_size_of_a_gpt_follows_its_tokens():
    space = {"train.duration": ["100M tokens", "10B tokens"], "train.batch_size": {"search": "recommended"}}
    assert centres(GPT | {"space": space}, "train.batch_size") == [8, 128]


@pytest.mark.parametrize("scheduler", ["auto", "asha"])
def test_the_centre_and_its_neighbours_run_whole(tmp_path, monkeypatch, scheduler):
    def late_winner(params, step, state):
        return params["lr"] if step < 9 else -params["lr"]

    monkeypatch.setattr(FunctionRecipe, "priors", lambda self, values: {"params.lr": Prior.around(1, reach=30, step=3)})
    spec = {"space": {"params.lr": {"search": "recommended"}}, "scheduler": scheduler, "search.trials": 3}
    trials = Simulation(tmp_path, late_winner).run(spec).trials
    assert [trial["params"]["params.lr"] for trial in trials if trial["state"] == "completed"] == [3, 1, 0.33]


def test_the_stored_spec_keeps_the_form():
    assert writing.merged(load(GPT | {"space": RATE}).document)["space"] == RATE


def test_the_plan_shows_the_range_and_the_centre(specs):
    space = json.dumps({"model.width": [120, 240], **RATE, "optimizer.warmup": {"search": "recommended"}})
    text = " ".join(plan_summary(specs.gpt(f"space: {space}").details).split())
    assert "model.width=120 loguniform 0.00028 to 0.25, centre 0.0083" in text
    assert "optimizer.warmup recommended: choice of 1%, 2%, 5%, 10%, 15%, 30%, centre 10%" in text


def test_the_plan_names_a_searched_variant(specs):
    sizes = {name: {"model.width": width, **RATE} for name, width in (("small", 120), ("large", 240))}
    text = " ".join(plan_summary(specs.gpt(f"space: {json.dumps({'size': {'choice': sizes}})}").details).split())
    assert "size=large loguniform 0.00014 to 0.13, centre 0.0042" in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("space: {model.depth: {search: recommended}}", "has no prior for this key. With these settings it has one"),
        ("optimizer.class: torch.optim.NAdam\nspace: {optimizer.lr: {search: recommended}}", "has no prior"),
        ("space: {optimizer.lr: {search: recommended, factor: 3}}", "takes nothing else"),
        ("space: {optimizer.lr: {search: recomended}}", "the form is {search: recommended}"),
        ("optimizer.lr: {search: recommended}", "works only under `space`"),
        ("model.width: wide\nspace: {optimizer.lr: {search: recommended}}", "model.width"),
        ("model.parametrization: mup\nspace: {optimizer.lr: {search: recommended}}", "base_width"),
    ],
)
def test_mistakes(specs, text, expected):
    [error] = specs.errors(text, head="recipe: gpt\ndata: {train: text.txt, tokenizer: char}\n")
    assert expected in error


def test_your_own_code_has_no_priors_but_may_have_a_param_named_search(specs):
    [error] = specs.errors("space: {params.lr: {search: recommended}}")
    assert "space.params.lr: the recipe function has no prior for this key. Write a range" in error
    assert specs.params("space: {params: {search: [beam]}}") == [{"params.search": "beam"}]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
        ("Qwen/Qwen2.5-1.5B", 1.5e9),
        ("Qwen/Qwen3-30B-A3B", 30e9),
        ("mistralai/Mixtral-8x7B-v0.1", 7e9),
        ("someone/model-large-4bit", 2),
        ("7b/model", 1),
    ],
)
def test_the_size_in_a_name(name, size):
    assert rough_parameters(name, by_word={"large": 2}, otherwise=1) == size


def test_a_local_model_has_the_size_of_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 2, "n_embd": 10, "vocab_size": 100}))
    assert rough_parameters(str(tmp_path), by_word={}, otherwise=1) == 3400


def test_a_prior_refuses_a_centre_outside_its_values():
    with pytest.raises(ValueError, match="among its options"):
        Prior.among([1, 2], centre=3)
    with pytest.raises(ValueError, match="step <= reach"):
        Prior.around(1, reach=2, step=3)
