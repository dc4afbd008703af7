"""What FSDP2 sends, and pretrained models that are sharded as they are read."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.distributed import fsdp

from orchestrator.core.errors import TrialError
from orchestrator.recipes.chat import base
from orchestrator.spec.loading import load
from orchestrator.training import dry_run, pretrained
from orchestrator.training.sharding import ShardedStrategy
from orchestrator.trial.worker_cache import memory_in_use
from tests.support import samples
from tests.support.local import run_trial
from tests.training.test_layouts import SGD, assert_same

SPY = """
import orchestrator, torch
from torch.utils._python_dispatch import TorchDispatchMode

class Calls(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.namespace == "c10d" and ("gather" in str(operation) or "scatter" in str(operation)):
            self.seen.append(("gather" in str(operation), arguments[1].dtype))
        return operation(*arguments, **(options or {}))

class Spy(orchestrator.Callback):
    def before_step(self, trainer):
        self.calls = Calls()
        self.calls.seen = []
        self.calls.__enter__()

    def before_update(self, trainer):
        self.calls.__exit__(None, None, None)
        assert set(self.calls.seen) == {(True, torch.bfloat16), (False, torch.float32)}
        gathers = sum(gather for gather, _ in self.calls.seen)
        trainer.record("gathers", gathers)
        trainer.record("reductions", len(self.calls.seen) - gathers)
"""


@pytest.mark.parametrize(
    ("strategy", "every", "gathers", "reductions"),
    [("zero2", None, 3, 3), ("zero3", None, 24, 3), ("zero3", "micro_batch", 24, 12)],
)
def test_a_step_of_four_passes_over_three_units(tmp_path, gpt, strategy, every, gathers, reductions):
    (tmp_path / "spy.py").write_text(SPY)
    options = SGD | {"train.precision": "bf16", "train.micro_batch_size": 1}
    layout = {"train.strategy": strategy, "train.reduce_gradients": every}
    found = run_trial(
        tmp_path, gpt, options | layout | {"train.callbacks.spy.class": f"{tmp_path}/spy.py:Spy"}, workers=2
    )
    assert (found.logged("gathers")[2], found.logged("reductions")[2]) == (gathers, reductions)
    assert found.logged("train/loss") == pytest.approx(run_trial(tmp_path, gpt, SGD).logged("train/loss"), abs=0.02)
    assert {tensor.dtype for tensor in found.tensors().values()} == {torch.float32}


def test_fp16_scales_its_loss_over_shards(tmp_path, gpt):
    found = run_trial(tmp_path, gpt, SGD | {"train.precision": "fp16", "train.strategy": "zero3"}, workers=2)
    assert found.logged("train/loss") == pytest.approx(run_trial(tmp_path, gpt, SGD).logged("train/loss"), abs=0.02)


@pytest.mark.parametrize("tuning", [{"lora.enabled": False}, {"lora.dora": True, "lora.dropout": 0}], ids=str)
def test_a_16_bit_model_in_several_files_is_sharded_into_the_same_weights(tmp_path, tuning):
    spec = samples.chat(tmp_path, "bfloat16")
    assert len(list((tmp_path / "llama").glob("*.safetensors"))) > 1
    sharded = run_trial(tmp_path, spec, SGD | tuning | {"train.strategy": "zero3"}, workers=2)
    assert_same(sharded, run_trial(tmp_path, spec, SGD | tuning))


@pytest.fixture
def encoder(tmp_path, classify):
    folder = classify["model"]["name"]
    transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder)).half().save_pretrained(folder)
    return classify | {"model": {"name": folder}}


def test_a_pretrained_encoder_is_sharded_with_the_same_new_head(tmp_path, encoder):
    sharded = run_trial(tmp_path, encoder, SGD | {"train.strategy": "zero2"}, workers=2)
    assert_same(sharded, run_trial(tmp_path, encoder, SGD))


def test_a_worker_never_holds_the_whole_model_on_the_host(tmp_path, monkeypatch):
    spec = samples.chat(tmp_path, "bfloat16", hidden_size=512, intermediate_size=1536, num_hidden_layers=16)
    config = load({"name": "s", **spec}, {"train.strategy": "zero3"}).cells[0].first.config
    held, shard = [], fsdp.fully_shard
    monkeypatch.setattr(fsdp, "fully_shard", lambda *x, **y: (held.append(memory_in_use(trim=True)), shard(*x, **y)))
    with dry_run._fake_group(8) as mesh:
        trial = SimpleNamespace(device=torch.device("cpu"), rank=0, world_size=8, cached=lambda *_: mesh)
        trial.context = SimpleNamespace(task=SimpleNamespace(file_identities={}))
        origin, before = pretrained.ModelSource(trial, "model.name", config.model.name), memory_in_use(trim=True)
        model = base.build(config, origin, pretrained.architecture(config.model), trial)
        task = SimpleNamespace(blocks=pretrained.layers_of, autocast=True)
        ShardedStrategy(config, task, model, trial, SimpleNamespace(gather=lambda x: [x]), "fp32")
    whole = 4 * sum(x.numel() for x in model.parameters())
    assert whole > 2e8 and len(held) == 17 and max(held) - before < 0.4 * whole


def test_no_kernel_comes_from_the_hub(tmp_path, encoder, monkeypatch):
    def fetch(*_, **__):
        raise OSError("This node is offline.")

    monkeypatch.setattr(transformers.modeling_utils, "kernelize", fetch)
    chat = samples.chat(tmp_path)
    assert all("eval/loss" in run_trial(tmp_path, spec).metrics for spec in (encoder, chat))
    with pytest.raises(TrialError, match="flash-attn is not installed"):
        run_trial(tmp_path, chat, {"model.attention": "flash_attention_2"})
