"""For those who have the hardware: `make test-gpu` or `make test-trainium`. Only the last test needs Ray.

test_neuron.py runs Trainium's on a stand-in.
"""

import pytest
import torch
import transformers

from orchestrator.core.errors import MicroBatchTooLarge
from orchestrator.recipes.chat import scores
from orchestrator.training import attention
from orchestrator.training.losses import cross_entropy
from orchestrator.worker.fingerprints.fingerprint import Fingerprint
from orchestrator.worker.fingerprints.libraries import LibraryGlobals
from tests.support import samples
from tests.support.local import run_trial
from tests.training.test_padding import tiny

devices = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("neuron", marks=pytest.mark.trainium)]
)
EXACT = {"train.precision": "fp32", "optimizer.name": "sgd", "optimizer.lr": 0.1}
TWICE = """
import torch, orchestrator

class Twice(orchestrator.Callback):
    def before_train(self, trainer):
        self.seen = []  # what the first block's attention gave, in the forward pass and in the recomputation
        trainer.model.blocks[0].mlp_norm.register_forward_pre_hook(lambda _, given: self.seen.append(given[0].detach().cpu()))

    def before_step(self, trainer):
        self.seen.clear()

    def before_update(self, trainer):
        trainer.record("same", len(self.seen) == 2 and torch.equal(*self.seen))
"""


@devices
@pytest.mark.parametrize("recipe", ["gpt", "classify"])
@pytest.mark.parametrize("options", [EXACT, {}, {"train.precision": "fp16"}, {"train.compile": True}], ids=str)
def test_the_device_agrees_with_the_cpu(tmp_path, request, device, recipe, options):
    spec = request.getfixturevalue(recipe)
    expected = run_trial(tmp_path, spec, {**options, "train.precision": "fp32", "train.compile": False}).logged(
        "train/loss"
    )
    found = run_trial(tmp_path, spec, options, device=device).logged("train/loss")
    assert found == pytest.approx(expected, abs=1e-3 if options is EXACT else 0.1)


@devices
@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])
def test_two_devices_agree_with_one_and_resume(tmp_path, gpt, device, strategy):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    options = {**EXACT, "train.strategy": strategy}
    paused = run_trial(tmp_path, gpt, options, workers=2, device=device, pause_at=2)
    resumed = run_trial(tmp_path, gpt, options, workers=2, device=device, resume=paused)
    assert resumed.metrics == pytest.approx(run_trial(tmp_path, gpt, EXACT, device=device).metrics, rel=1e-3)


@devices
def test_dropout_is_drawn_anew_after_an_evaluation_and_alike_in_a_recomputation_and_a_resume(tmp_path, gpt, device):
    (tmp_path / "same.txt").write_text("ab" * 2000)  # so that only dropout sets two steps apart
    frozen = {"data.train": str(tmp_path / "same.txt"), "optimizer.lr": 0, "train.eval_every": 1}
    options = {**EXACT, "model.dropout": 0.3}
    assert len(set(run_trial(tmp_path, gpt, options | frozen, device=device).logged("train/loss").values())) == 6
    options["train.activation_checkpointing"] = True
    paused = run_trial(tmp_path, gpt, options, device=device, pause_at=2)
    resumed = run_trial(tmp_path, gpt, options, device=device, resume=paused)
    assert resumed.metrics == pytest.approx(run_trial(tmp_path, gpt, options, device=device).metrics, rel=1e-5)
    (tmp_path / "twice.py").write_text(TWICE)
    options["train.callbacks.twice.class"] = f"{tmp_path}/twice.py:Twice"
    assert set(run_trial(tmp_path, gpt, options, device=device).logged("same").values()) == {1}


@devices
def test_lora_on_a_pretrained_model_agrees_with_the_cpu(tmp_path, device):
    spec = samples.chat(tmp_path) | {"lora": {"dropout": 0}}
    expected = run_trial(tmp_path, spec).logged("train/loss")
    assert run_trial(tmp_path, spec, device=device).logged("train/loss") == pytest.approx(expected, abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_loss_in_chunks_is_torchs(compiled):
    logits = torch.randn(2048, 50_304, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(50_257, [2048], device="cuda")
    found = cross_entropy(logits, labels, compiled)
    expected = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits)[0] for x in (found, expected)))


@pytest.mark.gpu
def test_running_out_of_memory_asks_for_a_smaller_pass(tmp_path, gpt):
    (tmp_path / "greedy.py").write_text(
        "import torch, orchestrator\n"
        "class Greedy(orchestrator.Callback):\n"
        "    def before_update(self, trainer): torch.empty(2**42, device='cuda')\n"
    )
    with pytest.raises(MicroBatchTooLarge) as caught:
        run_trial(tmp_path, gpt, {"train.callbacks.greedy.class": f"{tmp_path}/greedy.py:Greedy"}, device="cuda")
    assert caught.value.examples == 4


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float32], ids=str)
def test_packed_attention_on_the_gpu_is_that_of_each_example_alone(model_type, precision):
    more = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 5}
    model = tiny(transformers.AutoModelForCausalLM, model_type, "sdpa", **more).cuda()
    examples = [torch.randint(40, [1, length], device="cuda") for length in (23, 4, 1, 12)]

    def logits_and_gradient(run):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == torch.bfloat16):
            logits = run().float()
        logits.square().mean().backward()
        return logits, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    alone = logits_and_gradient(lambda: torch.cat([model(tokens).logits for tokens in examples], dim=1))
    assert attention.install(model)
    row = attention.PackedRow([23, 4, 1, 12], torch.tensor([0, 23, 27, 28, 40], dtype=torch.int32, device="cuda"))
    positions = torch.cat([torch.arange(length) for length in row.lengths])[None].cuda()
    inputs = {"position_ids": positions, "use_cache": False, **row.model_inputs()}
    packed = logits_and_gradient(lambda: model(torch.cat(examples, dim=1), **inputs).logits)
    for found, expected in zip(packed, alone, strict=True):
        assert (found - expected).norm() < (0.02 if precision == torch.bfloat16 else 1e-4) * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("gpt", {}),
        ("classify", {}),
        ("chat", {}),
        ("chat", {"model.dtype": "bfloat16", "augment.neftune_alpha": 5, "train.activation_checkpointing": True}),
        ("chat", {"augment.token_mask": 0.1, "data.template": "markers", "data.add_marker_tokens": True}),
        ("chat", {"lora.enabled": False}),
    ],
    ids=str,
)
def test_a_step_is_fused_and_never_waits_for_the_gpu(tmp_path, request, recipe, keys):
    spec = samples.chat(tmp_path) if recipe == "chat" else request.getfixturevalue(recipe)
    (tmp_path / "strict.py").write_text(
        "import torch, orchestrator\n"
        "class Strict(orchestrator.Callback):\n"
        "    def before_step(self, trainer): torch.cuda.set_sync_debug_mode('error' if trainer.step > 1 else 0)\n"
        "    def after_step(self, trainer): torch.cuda.set_sync_debug_mode(0); trainer.record('fused', trainer.optimizer.defaults['fused'])\n"
        "    def close(self, trainer): torch.cuda.set_sync_debug_mode(0)\n"
    )
    options = {"train.callbacks.strict.class": f"{tmp_path}/strict.py:Strict", "train.bookkeeping.async": False}
    assert run_trial(tmp_path, spec, options | keys | {"train.duration": 6}, device="cuda").logged("fused")[6] == 1


@pytest.mark.gpu
def test_the_gpu_generates_what_the_cpu_does(tmp_path, monkeypatch):
    answers = []
    monkeypatch.setattr(scores, "bleu", lambda predictions, _: answers.append(predictions) or scores.Scores({}, []))
    keys = {"train.duration": 0, "train.precision": "fp32", "evaluation.metric": "bleu", "generation.max_new_tokens": 4}
    spec = samples.chat(tmp_path)
    for device in ("cpu", "cuda"):
        run_trial(tmp_path, spec, keys, device=device)
    assert answers[0] == answers[1] and any(answers[0])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [3, 2**22 + 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_a_warm_worker_notices_a_write_to_a_tensor_on_the_gpu(size, dtype):
    on_device = torch.ones(size, dtype=dtype, device="cuda")
    pinned = torch.ones(size, dtype=dtype).pin_memory()
    no_libraries = LibraryGlobals(lambda file: False)

    fingerprint = Fingerprint([on_device, pinned], no_libraries)
    on_device.sum().item()
    assert not fingerprint.has_changed()
    on_device.data[-1] = 2
    assert fingerprint.has_changed()

    fingerprint = Fingerprint([pinned], no_libraries)
    pinned.copy_(on_device)  # the device writes to the host's memory
    assert fingerprint.has_changed()


@devices
def test_a_sweep_uses_the_device_and_frees_its_memory(folder, device):
    pytest.importorskip("ray")
    source = """
    import torch

    def main(params, trial):
        before = torch.cuda.memory_allocated() if trial.device.type == "cuda" else 0
        total = torch.ones(2**24, device=trial.device)
        torch.distributed.all_reduce(total)
        return {"loss": before, "accelerated": trial.device.type != "cpu"}
    """
    folder.function(source, space={"params.x": [1, 2, 3]}, limits={"concurrency": 1})
    assert [trial["metrics"] for trial in folder.run().trials] == [{"loss": 0, "accelerated": 1}] * 3
