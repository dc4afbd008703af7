"""Real stages on real workers. Where a test needs one split, memory limits force it."""

import json

import pytest
import torch

from orchestrator.core.errors import TrialError
from orchestrator.training.pipeline.profiling import Profiler
from orchestrator.trial.worker_cache import WorkerCache
from tests.support.local import run_trial
from tests.training.test_layouts import SGD, assert_same

PIPELINE = {"train.strategy": "pipeline", "pipeline.profile.iterations": 1, "train.micro_batch_size": 2}
UNEQUAL = {"pipeline.devices": [{"name": "slow", "slowdown": 3}, {}]}
FIRST_IDLE = {"pipeline.devices": [{"memory_limit": 1e-6}, {}]}


def plan_of(outcome):
    return json.loads((outcome.checkpoint / "trainer.json").read_text())["strategy"]["plan"]


@pytest.mark.parametrize("recipe", ["gpt", "classify"])
@pytest.mark.parametrize("allocation", ["even", "dynamic", "optimal"])
def test_every_allocation_equals_one_worker(tmp_path, request, recipe, allocation):
    spec = request.getfixturevalue(recipe)
    split = run_trial(tmp_path, spec, SGD | PIPELINE | UNEQUAL | {"pipeline.allocation": allocation}, workers=2)
    assert_same(split, run_trial(tmp_path, spec, SGD))
    for name in ("forward", "backward", "update"):
        assert list(split.logged(f"pipeline/stage_0/{name}_seconds")) == [1, 2, 3, 4, 5, 6]


def test_three_stages_with_recomputation_and_a_last_batch_of_one(tmp_path, classify):
    options = SGD | {"train.batch_size": 40, "train.drop_last": False, "train.duration": "2 epochs"}
    layout = {"train.micro_batch_size": 9, "pipeline.allocation": "even", "train.activation_checkpointing": True}
    split = run_trial(tmp_path, classify, options | PIPELINE | layout, workers=3)
    assert split.logged("pipeline/stage_2/backward_seconds")
    assert_same(split, run_trial(tmp_path, classify, options))


def test_stages_may_run_against_the_order_of_ranks(tmp_path, gpt):
    # The position table makes the embeddings too large for rank 0, and the whole model too large for rank 1.
    options = SGD | {"model.context": 8192, "data.sequence_length": 16, "train.hard_stop": 6}
    alone = run_trial(tmp_path, gpt, options | PIPELINE)
    needed = plan_of(alone)["layers"]["embeddings"]["memory_mib"]
    devices = {"pipeline.devices": [{"memory_limit": needed * 0.9}, {"memory_limit": needed * 1.1}]}
    split = run_trial(tmp_path, gpt, options | PIPELINE | devices, workers=2)
    assert [stage["rank"] for stage in plan_of(split)["stages"]] == [1, 0]
    assert_same(split, run_trial(tmp_path, gpt, options))


def test_a_pause_continues_under_another_allocation_with_the_same_dropout(tmp_path, gpt):
    options = PIPELINE | {"model.dropout": 0.2, "model.tie_embeddings": False}
    paused = run_trial(tmp_path, gpt, options | FIRST_IDLE, workers=2, pause_at=2)
    assert [stage["rank"] for stage in plan_of(paused)["stages"]] == [1]
    resumed = run_trial(tmp_path, gpt, options | {"pipeline.allocation": "even"}, workers=2, resume=paused)
    whole = run_trial(tmp_path, gpt, options)
    assert paused.logged("train/loss") | resumed.logged("train/loss") == whole.logged("train/loss")
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), atol=0, rtol=0)
    assert whole.logged("train/loss") != run_trial(tmp_path, gpt, options | {"model.dropout": 0}).logged("train/loss")


def test_checkpoints_pass_between_strategies(tmp_path, gpt):
    even = SGD | PIPELINE | {"pipeline.allocation": "even"}
    first = run_trial(tmp_path, gpt, SGD, pause_at=1)
    second = run_trial(tmp_path, gpt, even, workers=2, resume=first, pause_at=1)
    third = run_trial(tmp_path, gpt, SGD | PIPELINE | FIRST_IDLE, workers=2, resume=second, pause_at=2)
    last = run_trial(tmp_path, gpt, SGD, resume=third)
    assert list(last.logged("train/loss")) == [5, 6]
    torch.testing.assert_close(last.tensors(), run_trial(tmp_path, gpt, SGD).tensors(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [{"pipeline.allocation": "even"}, FIRST_IDLE])
def test_all_stages_skip_a_step_that_overflows(tmp_path, classify, layout):
    options = SGD | {"train.precision": "fp16", "train.batch_size": 2, "train.micro_batch_size": 1}
    options |= {"model.overrides.initializer_range": 0.5, "optimizer.lr": 0.01}
    alone, split = (
        run_trial(tmp_path, classify, options),
        run_trial(tmp_path, classify, PIPELINE | options | layout, workers=2),
    )
    finite = [[x < float("inf") for x in run.logged("train/grad_norm").values()] for run in (alone, split)]
    assert finite[0] == finite[1] and set(finite[0]) == {True, False}
    torch.testing.assert_close(split.tensors(), alone.tensors(), atol=1e-3, rtol=0)


def test_a_warm_worker_profiles_each_thing_once(tmp_path, gpt, monkeypatch):
    timed, original, kept = [], Profiler._time, WorkerCache()
    monkeypatch.setattr(Profiler, "_time", lambda *x, **y: timed.append(1) or original(*x, **y))

    def timings(changes):
        timed.clear()
        run_trial(tmp_path, gpt, PIPELINE | {"train.duration": 1} | changes, kept=kept)
        return len(timed)

    assert timings({}) == 6  # five kinds of layer, and the device
    assert timings({"pipeline.allocation": "even", "optimizer.lr": 0.1, "seed": 1, "model.depth": 3}) == 0
    assert timings({"pipeline.devices": [{"slowdown": 2}]}) == 1
    assert timings({"model.width": 32}) == 6


def test_a_model_that_does_not_fit_fails_with_the_figures(tmp_path, gpt):
    with pytest.raises(TrialError, match=r"does not fit.* needs 0\.\d\d MiB.* have 0\.05 MiB"):
        run_trial(tmp_path, gpt, PIPELINE | {"pipeline.devices": [{"memory_limit": 0.05}]})


def test_exported_weights_are_evaluated_in_stages(tmp_path, gpt):
    options = {"train.precision": "bf16"}  # the activations at a cut then have two types
    trained = run_trial(tmp_path, gpt, options)
    options |= {"train.load.path": str(trained.weights), "train.duration": 0, "pipeline.allocation": "even"}
    split = run_trial(tmp_path, gpt, PIPELINE | options, workers=3)
    assert split.metrics["eval/loss"] == pytest.approx(trained.metrics["eval/loss"], abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("transfer", ["auto", "cpu"])
def test_two_gpus_equal_one(tmp_path, gpt, transfer):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = SGD | {"train.precision": "fp32", "pipeline.allocation": "even", "pipeline.transfer": transfer}
    split = run_trial(tmp_path, gpt, options | PIPELINE, workers=2, device="cuda")
    assert_same(split, run_trial(tmp_path, gpt, options, device="cuda"))
