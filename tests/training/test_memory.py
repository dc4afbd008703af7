"""The dry run, the plan's estimate, and the loss over a vocabulary."""

import json
import os

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import orchestrator
from orchestrator.recipes.gpt import model
from orchestrator.training import losses
from orchestrator.training.allocations import AllocationCounter
from tests.support import samples
from tests.support.servers import ROOT

slow = pytest.mark.skipif(not os.environ.get("SWEEP_TEST_LARGE"), reason="run `make test-large`")
GIB = 2**30
H100 = {"resources.accelerator": "gpu", "resources.accelerator_type": "H100"}


def dry(size="111m", **overrides):
    planned = orchestrator.plan(ROOT / f"experiments/gpt_{size}.yaml", H100 | overrides)
    planned.details.run_dry()
    return planned.to_json()


@pytest.mark.parametrize("size", ["111m", "13b", pytest.param("70b", marks=slow), pytest.param("175b", marks=slow)])
def test_the_experiments_fit_their_workers_and_the_estimate_knows(folder, size):
    found = dry(size)
    assert found["dry_run"]["peak"] < 0.8 * 80e9  # a fifth is left for what a dry run cannot see
    assert found["memory_per_worker"] == pytest.approx(found["dry_run"]["peak"], rel=0.2)


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.precision": "fp32", "train.micro_batch_size": 2},
        {"resources.workers": 4, "train.activation_checkpointing": True, "optimizer.name": "sgd"},
        {"resources.workers": 8, "train.strategy": "zero2", "model.width": 3072, "train.micro_batch_size": 1},
        {"resources.workers": 8, "train.strategy": "zero3", "model.width": 3072, "model.context": 256},
    ],
    ids=str,
)
def test_the_estimate_follows_the_layout(folder, overrides):
    found = dry(**overrides)
    assert found["memory_per_worker"] == pytest.approx(found["dry_run"]["peak"], rel=0.2)


def test_weights_fall_in_step_with_the_workers_and_are_never_all_gathered(folder):
    shape = {"model.depth": 12, "model.context": 64, "model.vocab_size": 512, "train.reduce_gradients": "micro_batch"}
    for workers in (8, 64):
        found = dry("13b", **shape, **{"resources.workers": workers})
        assert found["dry_run"]["weights"] == pytest.approx(4 * found["parameters"] / workers, rel=0.01)
    assert found["dry_run"]["peak"] < 2 * found["parameters"]  # less than the weights alone in 16 bits


def test_allocations_are_those_that_torchs_profiler_sees(tmp_path):
    net, inputs = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6))), torch.ones(4096, 256)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as real:
        net(inputs).sum().backward()
    real.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event.get("name") == "[memory]"]
    net.zero_grad()
    (counted := AllocationCounter()).add(list(net.parameters()), inputs)
    before = counted.current
    with counted.counting():
        net(inputs).sum().backward()
    assert counted.peak - before == pytest.approx(max(totals), rel=0.2)


def test_the_command_runs_pretrained_models_dry_and_warns_of_what_will_not_fit(folder):
    folder.write("chat.yaml", samples.chat(folder.folder) | {"resources": {"accelerator": "cpu", "memory": "1kB"}})
    finished = folder.sweep("plan", "chat.yaml", "--dry-run", "train.strategy=zero3", "resources.workers=2")
    assert "In a dry run of" in finished.out and "will not fit" in finished.err
    planned = orchestrator.plan({"name": "c", **samples.classify(folder.folder)})
    planned.details.run_dry()
    assert planned["dry_run"]["optimizer"] == pytest.approx(2 * planned["dry_run"]["weights"], rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_in_chunks_is_torchs(monkeypatch, dtype):
    monkeypatch.setattr(losses, "LOSS_CHUNK", 100)
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 8, dtype=dtype, requires_grad=True), torch.randn(37, 8, dtype=dtype)
    labels, weights = torch.tensor([0, 36, -100, 5, 5, 1, -100, 2, 3]), torch.rand(9)
    expected = torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels, reduction="none")
    gradient = torch.autograd.grad(expected @ weights, hidden)[0]
    monkeypatch.setattr(torch, "compile", lambda function: function)
    for compiled in (False, True):
        logits = model.aligned_linear(hidden, weight)
        found = losses.cross_entropy(logits, labels, compiled)
        assert logits.shape == (9, 64) and found.dtype == torch.float32
        torch.testing.assert_close(found, expected)
        tolerance = 1e-5 if dtype == torch.float32 else 0.03
        torch.testing.assert_close(torch.autograd.grad(found @ weights, hidden)[0], gradient, atol=tolerance, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(losses.cross_entropy(hidden @ weight.T, labels), expected)


def test_the_loss_in_chunks_saves_most_of_the_gpts_logits(folder, monkeypatch):
    chunked = dry()["dry_run"]["peak"]
    monkeypatch.setattr(losses, "LOSS_CHUNK", 2**60)
    assert dry()["dry_run"]["peak"] - chunked > 5 * GIB


def test_every_shape_is_run_dry_and_a_model_that_cannot_be_is_named(folder):
    spec = {"name": "c", **samples.classify(folder.folder), "space": {"model.overrides.hidden_size": [16, 64, 32]}}
    (planned := orchestrator.plan(spec)).details.run_dry()
    assert planned["dry_run"]["trial"] == planned.trials[1]["id"]
    with pytest.raises(orchestrator.SpecError, match="cannot follow this model.*attention heads"):
        orchestrator.plan(spec, {"space.model.overrides.hidden_size": [15]}).details.run_dry()
