"""The result depends on the batch, never on how it is laid over workers, passes and shards."""

import pytest
import torch

from orchestrator.core.records import Warned
from tests.support.local import run_trial

# Under SGD a wrongly scaled gradient shows, where Adam would hide it.
SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.3, "optimizer.momentum": 0.5, "train.grad_clip": 0.5}


def assert_same(found, expected, tolerance=1e-4):
    assert found.logged("train/loss") == pytest.approx(expected.logged("train/loss"), abs=tolerance)
    assert found.logged("train/grad_norm") == pytest.approx(expected.logged("train/grad_norm"), abs=tolerance)
    assert found.metrics == pytest.approx(expected.metrics, rel=tolerance)
    torch.testing.assert_close(found.tensors(), expected.tensors(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("recipe", ["gpt", "classify"])
@pytest.mark.parametrize(
    ("workers", "layout"),
    [
        (1, {"train.micro_batch_size": 3, "train.activation_checkpointing": True, "train.loader_workers": 1}),
        (2, {"train.micro_batch_size": 1}),
        (2, {"train.strategy": "zero2", "train.micro_batch_size": 3}),
        (2, {"train.strategy": "zero3", "train.micro_batch_size": 1, "train.activation_checkpointing": True}),
    ],
)
def test_layouts_agree(tmp_path, request, recipe, workers, layout):
    spec = request.getfixturevalue(recipe)
    assert_same(run_trial(tmp_path, spec, SGD | layout, workers=workers), run_trial(tmp_path, spec, SGD))


def test_a_last_batch_with_fewer_examples_than_workers(tmp_path, classify):
    options = SGD | {"train.batch_size": 40, "train.drop_last": False, "train.duration": "2 epochs"}
    alone = run_trial(tmp_path, classify, options)
    assert list(alone.logged("train/loss")) == [1, 2, 3, 4, 5, 6]  # 81 rows are 40, 40 and 1
    assert_same(run_trial(tmp_path, classify, options, workers=2), alone)


def test_the_loop_equals_a_plain_one(tmp_path, gpt):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options = {"train.shuffle": False, "optimizer.warmup": 2, "optimizer.schedule": "linear", "train.grad_clip": 0.3}
    start = run_trial(tmp_path, gpt, {"train.duration": 0}).weights
    model = AutoModelForCausalLM.from_pretrained(start)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(start).encode((tmp_path / "text.txt").read_text()))
    groups = [
        {"params": [x for x in model.parameters() if (x.ndim > 1) == bool(d)], "weight_decay": d} for d in (0.1, 0)
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups, betas=(0.9, 0.95)), {}, []
    for step, factor in enumerate([0.5, 1, 1, 0.775, 0.55, 0.325], start=1):
        rows = torch.stack([tokens[16 * row : 16 * row + 17] for row in range(7 * step - 7, 7 * step)])
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * factor
        optimizer.step()
        losses[step] = loss.item()
    assert min(norms) > 0.3  # so every step is clipped, not only the first
    ours = run_trial(tmp_path, gpt, options | {"train.micro_batch_size": 2})
    assert ours.logged("train/loss") == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "zero3")])
def test_a_resume_in_mid_epoch_is_exact(tmp_path, gpt, workers, strategy):
    options = {"model.dropout": 0.1, "train.batch_size": 256, "train.duration": 10, "train.strategy": strategy}
    whole = run_trial(tmp_path, gpt, options, workers=workers)
    paused = run_trial(tmp_path, gpt, options, workers=workers, pause_at=5)
    resumed = run_trial(tmp_path, gpt, options, workers=workers, resume=paused)
    assert list(resumed.logged("train/loss")) == [6, 7, 8, 9, 10]  # an epoch has four steps
    assert paused.logged("train/loss") | resumed.logged("train/loss") == whole.logged("train/loss")
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["adam", "adamw8bit", "muon", "sgd", "rmsprop", "adadelta"])
def test_every_optimizer_resumes_exactly(tmp_path, gpt, name):
    options = {"optimizer.name": name, "optimizer.momentum": 0.5, "model.width": 48}
    whole = run_trial(tmp_path, gpt, options)
    resumed = run_trial(tmp_path, gpt, options, resume=run_trial(tmp_path, gpt, options, pause_at=2))
    assert whole.metrics["eval/loss"] < whole.logged("train/loss")[1]
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), atol=0, rtol=0)


@pytest.mark.parametrize(("before", "after"), [((2, "zero3"), (1, "ddp")), ((1, "ddp"), (2, "zero2"))])
def test_a_checkpoint_continues_under_another_layout(tmp_path, classify, before, after):
    paused = run_trial(tmp_path, classify, SGD | {"train.strategy": before[1]}, workers=before[0], pause_at=4)
    resumed = run_trial(tmp_path, classify, SGD | {"train.strategy": after[1]}, workers=after[0], resume=paused)
    assert "random state was not restored" in resumed.of(Warned)[0].text
    torch.testing.assert_close(resumed.tensors(), run_trial(tmp_path, classify, SGD).tensors(), atol=1e-4, rtol=0)
