"""muP keeps each part's output at one size over the widths, and changes nothing about what is exported."""

import math

import numpy
import pytest
import torch
from transformers import AutoModelForCausalLM

import orchestrator
from orchestrator.recipes.gpt import model
from orchestrator.recipes.gpt.config import Model
from orchestrator.recipes.gpt.parametrization import Parametrization
from orchestrator.training import optimizers
from orchestrator.training.sections.optimizer import Optimizer
from tests.support import samples
from tests.support.local import run_trial
from tests.training.test_layouts import assert_same

MUP = {"parametrization": "mup", "base_width": 4, "base_depth": 1, "init_std": 0.3}
MUP |= {"input_multiplier": 3, "output_multiplier": 6}
FLAT = 0.2


def built(shape, options):
    gpt, form = model.GPT(shape, 32), Parametrization(shape)
    model.initialize(gpt, seed=0)
    parameters, matrices = dict(gpt.named_parameters()), optimizers.block_matrices(gpt, gpt.blocks)
    return gpt, optimizers.build_optimizer(
        parameters, options, matrices, lambda x: form.optimizer_multipliers(x, options.name)
    )


def coordinates(shape, optimizer="adamw", steps=10):
    """The mean size of each part's output, over some steps at a high rate."""
    gpt, optimizer = built(shape, Optimizer(name=optimizer, lr=0.01))
    sizes, generator = {}, torch.Generator().manual_seed(0)

    def note(name, output):
        sizes.setdefault(name, []).append(output.abs().mean().item())

    for part in ("qkv", "attention_out", "mlp_in", "mlp_out"):
        getattr(gpt.blocks[-1], part).register_forward_hook(lambda _, __, output, part=part: note(part, output))
    gpt.blocks[0].register_forward_pre_hook(lambda _, inputs: note("embeddings", inputs[0]))
    gpt.norm.register_forward_pre_hook(lambda _, inputs: note("stream", inputs[0]))
    for _ in range(steps):
        tokens = (torch.randint(32, (4, 1), generator=generator) + torch.arange(9)) % 32
        note("logits", logits := gpt(tokens[:, :-1]))
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: numpy.mean(values[steps // 2 :]) for name, values in sizes.items()}


def slopes(key, values, optimizer="adamw", **shape):
    found = [coordinates(Model(context=8, **{**shape, key: value}), optimizer) for value in values]
    return {name: numpy.polyfit(numpy.log(values), numpy.log([x[name] for x in found]), 1)[0] for name in found[0]}


@pytest.mark.parametrize("tied", [True, False])
def test_the_coordinate_check_over_width(tied):
    shape = {"depth": 2, "heads": 4, "tie_embeddings": tied, "init_std": 0.08}
    under_mup = slopes("width", [64, 128, 256, 512], **shape, parametrization="mup", base_width=64)
    standard = slopes("width", [64, 128, 256, 512], **shape)
    assert max(map(abs, under_mup.values())) < FLAT, under_mup
    assert standard["stream"] > 1 and standard["mlp_out"] > 1


def test_the_coordinate_check_under_muon():
    found = slopes(
        "width", [32, 64, 128], "muon", depth=1, heads=2, init_std=0.08, parametrization="mup", base_width=32
    )
    assert max(found.values()) < FLAT and found["stream"] > -FLAT, found


def test_the_coordinate_check_over_depth():
    shape = {"width": 32, "heads": 2, "parametrization": "mup", "base_width": 32}
    assert abs(slopes("depth", [2, 4, 8, 16], **shape, base_depth=2)["stream"]) < FLAT
    assert slopes("depth", [2, 4, 8, 16], **shape)["stream"] > 0.5


def test_the_factors_that_a_coordinate_check_cannot_see():
    shape = Model(depth=4, width=128, heads=2, context=8, parametrization="mup", base_width=32, base_depth=2)
    gpt, optimizer = built(shape, Optimizer(lr=0.01, weight_decay=0.1, eps=1e-8))
    groups = {
        id(x): [group[key] for key in ("lr", "weight_decay", "eps")]
        for group in optimizer.param_groups
        for x in group["params"]
    }
    block = gpt.blocks[0]
    assert groups[id(block.mlp_out.weight)] == pytest.approx([0.0025, 0.4, 1e-8 / 8], abs=0)
    assert groups[id(block.qkv.bias)] == groups[id(block.mlp_norm.weight)] == [0.01, 0, 1e-8 / 8]
    assert groups[id(gpt.tokens.weight)] == [0.01, 0.1, 1e-8]
    deviations = [x.weight.std().item() for x in (gpt.tokens, block.qkv, block.mlp_out)]
    assert deviations == pytest.approx([0.02, 0.01, 0.01], rel=0.05)


@pytest.mark.parametrize("shape", [{}, {"bias": False, "tie_embeddings": False}])
def test_the_export_gives_the_trained_models_logits(tmp_path, shape):
    spec = samples.gpt(tmp_path)
    spec["model"] |= MUP | shape
    (tmp_path / "peek.py").write_text(
        "import torch, orchestrator\n"
        "class Peek(orchestrator.Callback):\n"
        "    def after_train(self, trainer):\n"
        f"        torch.save(trainer.model(torch.arange(12)[None]).detach(), {str(tmp_path / 'logits')!r})\n"
    )
    trained = run_trial(tmp_path, spec, {"train.callbacks.peek.class": f"{tmp_path}/peek.py:Peek"})
    theirs = AutoModelForCausalLM.from_pretrained(trained.weights)(torch.arange(12)[None]).logits
    torch.testing.assert_close(theirs, torch.load(tmp_path / "logits"), atol=1e-5, rtol=1e-5)
    for other in ({}, {"model.parametrization": "standard"}, {"model.output_multiplier": 1}):
        loaded = run_trial(tmp_path, spec, {"train.load.path": str(trained.weights), "train.duration": 0, **other})
        assert math.isclose(loaded.metrics["eval/loss"], trained.metrics["eval/loss"], rel_tol=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "pipeline"])
def test_every_strategy_trains_the_same_model(tmp_path, strategy):
    spec = samples.gpt(tmp_path)
    spec["model"] |= MUP
    spec["optimizer"] |= {"eps": 0.01}  # else Adam turns the rounding of a gradient near zero into a whole step
    assert_same(run_trial(tmp_path, spec, {"train.strategy": strategy}, workers=2), run_trial(tmp_path, spec))


def test_its_keys_are_checked(folder):
    spec = {"name": "s", **samples.gpt(folder.folder)}
    with pytest.raises(orchestrator.SpecError, match=r"needs model\.base_width"):
        orchestrator.plan(spec, ["model.parametrization=mup"])
    with pytest.raises(orchestrator.SpecError, match="no rules for sgd"):
        orchestrator.plan(spec, ["model.parametrization=mup", "model.base_width=8", "optimizer.name=sgd"])
    idle = orchestrator.plan(spec, ["model.base_width=8"])
    assert "no effect without" in idle.warnings[0] and idle.trials[0]["id"] == orchestrator.plan(spec).trials[0]["id"]
