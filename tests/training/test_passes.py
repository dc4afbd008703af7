"""What a training pass costs: waits for the device, plans for attention, and memory."""

import threading

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.recipes.chat import lora_layers, tuning
from orchestrator.recipes.chat.saved_settings import Adapter
from orchestrator.recipes.chat.sections import Lora
from orchestrator.training import activation_memory, devices, head_loss, pretrained, strategies
from orchestrator.training.allocations import AllocationCounter
from orchestrator.training.trainer import Trainer
from tests.support import samples
from tests.support.local import run_trial
from tests.training.test_padding import tiny

# Each of these hands a tensor's values to the host, or gives a shape that depends on them.
WAITING_OPERATIONS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "unique", "is_nonzero")


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        has_boolean_index = name == "index" and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if name in WAITING_OPERATIONS or has_boolean_index:
            self.seen.append(name)
        return operation(*args, **(kwargs or {}))


def sweep_spec(folder, recipe):
    spec = samples.classify(folder) | {"train": {"batch_size": 6, "duration": 12, "eval_every": "50%"}}
    rows = [f"{text} " * (1 + at % 4) + f",{label}\n" for at, (text, label) in enumerate(samples.labelled_rows(90))]
    (folder / "train.csv").write_text("text,label\n" + "".join(rows))
    if recipe == "chat":
        spec |= {"recipe": "chat", "model": {"name": str(samples.tiny_llama(folder / "llama"))}}
        spec |= {"data.prompt": "text", "data.answer": "label"}
    return spec


@pytest.fixture
def gpu_layout(monkeypatch):
    monkeypatch.setattr(devices.Device, "typical_flops", devices.Gpu.typical_flops)
    monkeypatch.setattr(devices.Device, "weight_read_tokens", devices.Gpu.weight_read_tokens)


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        ("classify", {}),
        ("classify", {"train.micro_batch_size": 1}),
        ("classify", {"data.padding": "max_length"}),
        ("chat", {}),
        ("chat", {"lora.enabled": False, "train.loss": "sample", "train.grad_clip": 1}),
        ("chat", {"augment.neftune_alpha": 5, "train.activation_checkpointing": True}),
        ("chat", {"augment.token_mask": 0.1, "data.template": "markers", "data.add_marker_tokens": True}),
    ],
    ids=str,
)
def test_a_training_step_never_waits_for_the_device(tmp_path, monkeypatch, gpu_layout, recipe, keys):
    waits = Waits()
    train_step = Trainer._train_step
    to_list = torch.Tensor.tolist

    training_thread = threading.current_thread()

    def watched_to_list(tensor):
        if threading.current_thread() is training_thread:  # metrics are read on another, for which no step waits
            waits.seen.append("tolist")
        return to_list(tensor)

    def watched_step(trainer, data):
        with waits, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", watched_to_list)
            train_step(trainer, data)
            torch.ones(1).item()  # so that each step is known to have been watched

    monkeypatch.setattr(Trainer, "_train_step", watched_step)
    run_trial(tmp_path, sweep_spec(tmp_path, recipe), keys)
    assert waits.seen == ["_local_scalar_dense"] * 12


@pytest.mark.parametrize(("recipe", "keys"), [("classify", {}), ("chat", {"evaluation.metric": "bleu"})], ids=str)
def test_no_shape_reaches_the_kernel_that_plans_for_each(tmp_path, monkeypatch, gpu_layout, recipe, keys):
    attend = torch.nn.functional.scaled_dot_product_attention
    shapes = {True: set(), False: set()}

    def watched(query, key, *args, **kwargs):
        shapes[torch.backends.cuda.cudnn_sdp_enabled()].add((query.shape, key.shape))
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    limit = {"generation.max_new_tokens": 3} if keys else {}
    run_trial(tmp_path, sweep_spec(tmp_path, recipe), keys | limit)
    assert not shapes[True] and len(shapes[False]) > 8
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_activations_are_recomputed_only_where_memory_needs_it(tmp_path, monkeypatch):
    spec = sweep_spec(tmp_path, "chat") | {"lora.dropout": 0}
    passes = []
    move = strategies.to_device
    recompute = strategies.checkpoint

    def note_pass(batch, device):
        if "weights" in batch:
            passes.append({"tokens": batch["input_ids"].numel(), "examples": len(batch["lengths"]), "again": False})
        return move(batch, device)

    def note_recomputing(*args, **kwargs):
        passes[-1]["again"] = True
        return recompute(*args, **kwargs)

    monkeypatch.setattr(strategies, "to_device", note_pass)
    monkeypatch.setattr(strategies, "checkpoint", note_recomputing)
    roomy = run_trial(tmp_path, spec)
    assert len(passes) == 12 and not any(made["again"] for made in passes)

    typical = sorted(made["tokens"] // made["examples"] for made in passes)[6]
    passes.clear()
    monkeypatch.setattr(activation_memory, "tokens_that_fit", lambda *_: typical)
    tight = run_trial(tmp_path, spec)
    assert {made["again"] for made in passes} == {True, False}
    assert all(made["again"] == (made["tokens"] > typical) for made in passes)
    assert all(made["examples"] == 1 for made in passes if made["again"])
    assert tight.logged("train/loss") == pytest.approx(roomy.logged("train/loss"), abs=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("uses_lora", [True, False])
def test_the_estimate_of_activations_is_near_what_blocks_keep(model_type, uses_lora):
    model = tiny(transformers.AutoModelForCausalLM, model_type, "sdpa", num_key_value_heads=2, head_dim=16)
    if uses_lora:
        tuning.attach_adapter(model, Lora(), Adapter.from_keys(Lora()))
        for name, module in model.named_modules():
            module.training = name.endswith(("proj", "attn", "fc", "dense", "value", "4h", "_h"))  # LoRA's dropout
    counter = AllocationCounter()
    counter.add([*model.parameters(), *model.buffers()])
    weights = counter.current
    with counter.counting():
        output = model.base_model(torch.ones(8, 32, dtype=torch.int64), use_cache=False)
    estimate = activation_memory.bytes_per_token(pretrained.layers_of(model), value_bytes=4)
    kept = (counter.current - weights) / output.last_hidden_state.shape[:2].numel()
    assert 0.35 < kept / estimate < 1 / activation_memory.ACTIVATION_SHARE


def test_the_loss_never_holds_all_logits(monkeypatch):
    rows, vocabulary = 512, 1000
    monkeypatch.setattr(head_loss, "LOSS_CHUNK", 16 * vocabulary)
    torch.manual_seed(0)
    head = torch.nn.Linear(8, vocabulary)
    hidden = torch.randn(rows, 8, requires_grad=True)
    labels = torch.randint(vocabulary, (rows,))
    weights = torch.rand(rows)
    inputs = [hidden, *head.parameters()]
    counter = AllocationCounter()
    with counter.counting():
        loss = head_loss.weighted_loss(head, vocabulary, inputs[1:], hidden, labels, weights)
        gradients = torch.autograd.grad(loss * 3, inputs)
    assert counter.peak < rows * vocabulary * 4 / 4
    plain = (torch.nn.functional.cross_entropy(head(hidden), labels, reduction="none") * weights).sum()
    torch.testing.assert_close(
        [loss, *gradients], [plain, *torch.autograd.grad(plain * 3, inputs)], atol=1e-4, rtol=1e-5
    )


def test_lora_dropout_on_a_cpu_drops_its_share_without_bias():
    torch.manual_seed(0)
    dropped, kept_share = lora_layers._drop_on_cpu(torch.ones(1001, 999), 0.05)
    assert kept_share == pytest.approx(0.95, abs=1e-4)
    assert dropped.mean() == pytest.approx(kept_share, abs=1e-3)
    assert dropped.flatten()[3::4].mean() == pytest.approx(kept_share, abs=2e-3)  # the bits with a word's sign


def test_a_16_bit_base_under_autocast_makes_no_32_bit_copy_of_a_layers_input():
    model = tiny(transformers.AutoModelForCausalLM, "llama", "sdpa").bfloat16()
    tuning.attach_adapter(model, Lora(), Adapter.from_keys(Lora()))
    layer = model.model.layers[0].mlp.up_proj.train()
    copies = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            copies.append((result.dtype, result.numel()))
            return result

    inputs = torch.ones(1, 100, 32, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), Copies():
        layer(inputs)
    assert (torch.bfloat16, 3200) in copies and (torch.float32, 3200) not in copies
