"""Muon, and optimizers by their class."""

import copy

import pytest
import torch

import orchestrator
from orchestrator.core.errors import TrialError
from orchestrator.recipes.gpt import model
from orchestrator.recipes.gpt.config import Model
from orchestrator.training import optimizers
from orchestrator.training.sections.optimizer import Optimizer
from tests.support.local import run_trial
from tests.training.test_layouts import assert_same

# It keeps state in every place that it can, and has other weights for evaluation, as real ones do.
ODD = """
import collections, torch

class Odd(torch.optim.Optimizer):
    def __init__(self, params, lr, growth=1.0, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "growth": growth, "gain": 1.0, "training": False})
        for group in self.param_groups:
            group["steps"] = torch.zeros(())

    def _switch(self, training):
        for group in self.param_groups:
            if group["training"] != training:
                group["training"] = training
                for x in group["params"]:
                    x.data.mul_(0.5 if training else 2)

    def train(self):
        self._switch(True)

    def eval(self):
        self._switch(False)

    @torch.no_grad()
    def step(self):
        self.state["k"] = k = self.state.get("k", 0) + 1
        for group in self.param_groups:
            group["steps"] += 1
            assert group["training"]
            group["gain"] *= group["growth"]
            for x in group["params"]:
                state = self.state[x]
                state["past"], state["count"] = state.get("past", collections.deque(maxlen=2)), state.get("count", 0) + 1
                state["past"].append(x.grad * k / (1 + group["steps"]))
                x -= group["lr"] * group["gain"] * sum(state["past"]) / len(range(state["count"]))
"""


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest():
    ours = model.GPT(Model(depth=1, width=8, heads=2, context=4), 10)
    model.initialize(ours, seed=0)
    theirs, names = copy.deepcopy(ours), optimizers.block_matrices(ours, ours.blocks)
    assert names == {f"blocks.0.{x}.weight" for x in ("qkv", "attention_out", "mlp_in", "mlp_out")}
    parts = [[x for name, x in theirs.named_parameters() if (name in names) is inside] for inside in (True, False)]
    steps = {
        ours: [optimizers.build_optimizer(dict(ours.named_parameters()), Optimizer(name="muon", lr=0.01), names)],
        theirs: [
            torch.optim.Muon(parts[0], 0.01, 0.0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(parts[1], 0.01, weight_decay=0.0, fused=True),
        ],
    }
    for gpt, own in [*steps.items()] * 3:
        gpt(torch.arange(4)[None]).square().sum().backward()
        for optimizer in own:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("strategy", ["zero3", "pipeline"])
def test_muon_orthogonalizes_whole_matrices_under_any_strategy(tmp_path, gpt, strategy):
    options = {"optimizer.name": "muon", "optimizer.eps": 0.01, "train.duration": 3}
    spread = run_trial(tmp_path, gpt, options | {"train.strategy": strategy}, workers=2)
    assert_same(spread, run_trial(tmp_path, gpt, options), tolerance=2e-3)  # it iterates in 16 bits


def test_an_installed_class_is_the_named_optimizer(tmp_path, classify):
    by_class = {"optimizer.class": "torch.optim.SGD", "optimizer.args": {"momentum": 0.5}, "optimizer.lr": 0.3}
    named = {"optimizer.name": "sgd", "optimizer.momentum": 0.5, "optimizer.lr": 0.3}
    assert_same(run_trial(tmp_path, classify, by_class), run_trial(tmp_path, classify, named), tolerance=1e-7)


@pytest.mark.parametrize("pause_at", [2, 3])
def test_all_the_state_of_a_class_survives_a_pause(tmp_path, gpt, pause_at):
    (tmp_path / "odd.py").write_text(ODD)
    options = {"optimizer.class": f"{tmp_path}/odd.py:Odd", "optimizer.args.growth": 1.5}
    resumed = run_trial(tmp_path, gpt, options, resume=run_trial(tmp_path, gpt, options, pause_at=pause_at))
    torch.testing.assert_close(resumed.tensors(), run_trial(tmp_path, gpt, options).tensors(), atol=0, rtol=0)
    loaded = run_trial(tmp_path, gpt, {"train.load.path": str(resumed.weights), "train.duration": 0})
    assert loaded.metrics["eval/loss"] == resumed.metrics["eval/loss"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer.class": "torch.optim.Adamm"}, "Did you mean Adam"),
        ({"optimizer.class": "lion_pytorch.Lion"}, "cannot be found"),
        ({"optimizer.class": "Lion"}, "must be PACKAGE"),
        ({"optimizer.class": "torch.optim.SGD", "optimizer.args.lr": 1}, "would be overruled"),
    ],
)
def test_mistakes_are_found_by_the_plan(folder, gpt, keys, message):
    with pytest.raises(orchestrator.SpecError, match=message):
        orchestrator.plan({"name": "s", **gpt}, keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer.class": "torch.optim.SGD", "optimizer.args.speed": 1}, "speed"),
        ({"optimizer.class": "torch.optim.Rprop"}, "has no weight decay"),
        ({"optimizer.class": "torch.nn.Linear"}, "not a subclass"),
    ],
)
def test_a_class_that_cannot_do_what_is_asked(tmp_path, gpt, keys, message):
    with pytest.raises(TrialError, match=message):
        run_trial(tmp_path, gpt, keys)


def test_every_report_has_the_size_the_tokens_and_the_flops(tmp_path, gpt):
    found = run_trial(tmp_path, gpt)
    parameters, tokens = sum(x.numel() for x in found.tensors().values()), 6 * 7 * 16
    sizes = [found.metrics[name] for name in ("model/parameters", "train/tokens", "train/flops")]
    assert sizes == [parameters, tokens, (6 * parameters + 12 * 2 * 16 * 16) * tokens]
