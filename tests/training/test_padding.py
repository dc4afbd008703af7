import dataclasses
import itertools
import math
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.recipes.chat import forward
from orchestrator.recipes.chat.examples import Conversations, loss_weights
from orchestrator.recipes.chat.templates import Encoded
from orchestrator.recipes.classify import data, packing
from orchestrator.training import attention, head_loss, padding, pretrained
from orchestrator.training.examples import real_tokens
from orchestrator.training.padding import Layout
from tests.support import samples
from tests.support.local import run_trial

LENGTHS = [23, 4, 9, 1, 12, 7, 6]
PACKED = Layout(packs=True, max_width=32)
SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
SIZES |= {"intermediate_size": 32, "max_position_embeddings": 34, "bos_token_id": 2, "eos_token_id": 3}
lengths = st.lists(st.integers(1, 60), min_size=1, max_size=40)


def tiny(kind, model_type, kernel, **more):
    torch.manual_seed(0)
    shape = transformers.AutoConfig.for_model(model_type, **SIZES, **more, initializer_range=0.1)
    return kind.from_config(shape, attn_implementation=kernel).eval()


def differences(model, losses_of):
    """The greatest, between packed and padded rows, in an example's loss and in a gradient."""
    found = []
    for layout in (Layout(), PACKED):
        model.zero_grad()
        (losses := losses_of(layout)).mean().backward()
        found.append((losses, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])))
    return max((padded - packed).abs().max().item() for padded, packed in zip(*found, strict=True))


def chat_difference(model):
    """Compares transformers' own attention and logits on padded rows with ours on one packed row."""
    generator = numpy.random.default_rng(0)
    examples = [Encoded(generator.integers(40, size=n).tolist(), [at >= n / 3 for at in range(n)]) for n in LENGTHS]
    template = SimpleNamespace(tokenizer=SimpleNamespace(pad_token_id=1, unk_token_id=0, mask_token_id=None))

    def losses(layout):
        layout = dataclasses.replace(layout, one_row=True)
        batch = Conversations(None, template, layout).collate(examples, seeds=range(len(examples)))
        assert (len(batch["input_ids"]) == 1) == layout.packs and real_tokens(batch) == sum(LENGTHS)
        if layout.packs:
            assert attention.install(model)
        in_chunks = layout.packs and not forward.changes_its_logits(model.config)
        run = forward.Forward(model, 5, head_gives_logits=in_chunks)
        with torch.no_grad():
            totals, counts = forward.example_losses(run(model, batch), batch).unbind(1)
        summed = run(model, batch | {"weights": loss_weights(batch, by_sample=True)})
        return torch.cat([totals / counts.clamp(min=1), summed[None] / len(examples)])

    return differences(model, losses)


@pytest.mark.parametrize("model_type", sorted(forward.SEPARABLE))
def test_packed_conversations_give_the_padded_losses_and_gradients(model_type, monkeypatch):
    monkeypatch.setattr(head_loss, "LOSS_CHUNK", 40 * 7)
    more = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 5}
    assert chat_difference(tiny(transformers.AutoModelForCausalLM, model_type, "sdpa", **more)) < 1e-5


def test_a_model_that_cannot_part_examples_would_show():
    model = tiny(transformers.AutoModelForCausalLM, "lfm2", "sdpa", num_key_value_heads=1, full_attn_idxs=[1])
    assert chat_difference(model) > 1e-2


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", sorted(packing.SEPARABLE))
def test_packed_texts_give_the_padded_losses_and_gradients(model_type, kernel):
    model = tiny(transformers.AutoModelForSequenceClassification, model_type, kernel)
    generator, examples = numpy.random.default_rng(0), object.__new__(data.Labelled)
    examples.tokens, examples.segments = generator.integers([[12], [2]], size=(2, sum(LENGTHS)))  # with pad tokens
    examples.starts, examples.lengths, examples.pad = numpy.cumsum([0, *LENGTHS[:-1]]), numpy.array(LENGTHS), 1
    examples.has_segments, examples._task = model_type in ("bert", "electra"), "regression"
    examples._codes = generator.integers(2, size=len(LENGTHS))

    def losses(layout):
        examples.layout = layout
        labels = (batch := examples.batch(range(len(LENGTHS)))).pop("labels").long()
        last = pretrained.layers_of(model)[-1]
        logits = packing.logits(model, model.config, last, batch) if layout.packs else model(**batch).logits
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    assert differences(model, losses) < 1e-5


@given(lengths, st.integers(1, 128))
def test_packing_keeps_each_example_whole_and_never_grows_a_pass(own, widest):
    real = numpy.arange(max(own)) < numpy.array(own)[:, None]
    tokens = numpy.arange(1, real.size + 1).reshape(real.shape)
    if packed := Layout(True, max_width=widest).arrange({"tokens": tokens}, real, {}):
        (rows, width), flat = packed["tokens"].shape, numpy.append(packed["tokens"], 0)
        assert (flat[packed["slots"]] == tokens * real).all() and (flat > 0).sum() == sum(own)
        assert all(len(set(slots[:n] // width)) == 1 for slots, n in zip(packed["slots"], own, strict=True))
        assert rows * width <= real.size and width <= max(widest, *own)


@given(lengths, st.integers(1, 4), st.integers(1, 40), st.sampled_from([0, 30, math.inf]))
def test_groups_hold_each_example_once_and_within_the_micro_batch(own, workers, most, overhead):
    groups = Layout(pass_cost=overhead).passes(own, workers, most)
    assert sorted(itertools.chain(*groups)) == list(range(len(own)))
    assert all(0 < len(group[::workers]) <= most for group in groups)
    if math.isinf(overhead):
        assert len(groups) == math.ceil(math.ceil(len(own) / workers) / most)
    if overhead == 0 and workers == 1:
        assert all(len({own[at] for at in group}) == 1 for group in groups)


def test_a_compiler_sees_a_few_widths():
    assert [padding.fixed_widths(x) for x in (512, 100, 24)] == [(64, 128, 256, 512), (32, 56, 100), (24,)]
    assert [padding.width_for(x, (64, 128)) for x in (1, 64, 65)] == [64, 64, 128]


@pytest.fixture
def batches(monkeypatch):
    """The shapes of all passes, each with whether it was packed."""
    from orchestrator.training import strategies

    seen, move = [], strategies.to_device
    monkeypatch.setattr(
        strategies, "to_device", lambda x, device: seen.append((*x["input_ids"].shape, "slots" in x)) or move(x, device)
    )
    return seen


def curve(outcome):
    return [
        *outcome.logged("train/loss").values(),
        *outcome.logged("train/grad_norm").values(),
        *outcome.metrics.values(),
    ]


@pytest.mark.parametrize("packs", [True, False])
def test_classify_trains_as_with_padding(tmp_path, batches, monkeypatch, packs):
    spec = samples.classify(tmp_path) | {"optimizer": {"lr": 1e-3}, "train": {"batch_size": 20, "duration": 6}}
    padded = run_trial(tmp_path, spec, {"data.padding": "max_length"})
    assert {shape[1:] for shape in batches} == {(32, False)}
    batches.clear()
    if not packs:
        monkeypatch.setattr(Layout, "choose", lambda *_: Layout(pass_cost=5))
    assert curve(run_trial(tmp_path, spec)) == pytest.approx(curve(padded), abs=1e-5)
    assert any(shape[2] for shape in batches) == packs and (packs or len(batches) > 12)


@pytest.mark.parametrize(
    "keys", [{}, {"train.loss": "sample", "augment.neftune_alpha": 5, "train.micro_batch_size": 12}]
)
def test_chat_trains_as_with_padding(tmp_path, batches, keys):
    spec = samples.classify(tmp_path) | {"recipe": "chat", "model": {"name": str(samples.tiny_llama(tmp_path / "m"))}}
    keys = {"data.prompt": "text", "data.answer": "label", "data.max_length": 48, "lora.dropout": 0, **keys}
    keys |= {"optimizer.lr": 1e-3, "train.batch_size": 20, "data.validation_fraction": 0.2}
    rows = [f"{text} " * (1 + at % 3) + f",{label}\n" for at, (text, label) in enumerate(samples.labelled_rows(90))]
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(rows))
    padded = run_trial(tmp_path, spec, {**keys, "data.padding_quantile": 0})
    assert {shape[1:] for shape in batches} == {(48, False)}
    assert curve(run_trial(tmp_path, spec, keys)) == pytest.approx(curve(padded), rel=1e-5, abs=1e-5)
    assert any(shape[2] for shape in batches)


def test_other_models_run_in_groups_also_on_two_workers(tmp_path, batches):
    samples.tiny_llama(tmp_path / "m")
    tiny(transformers.AutoModelForCausalLM, "bloom", "eager").save_pretrained(tmp_path / "m")
    (tmp_path / "rows.csv").write_text("text,label\n" + f"{'the ' * 300},glad\nthe,sad\nthe day,sad\nday,torn\n" * 9)
    spec = {"recipe": "chat", "model.name": str(tmp_path / "m"), "lora.dropout": 0, "train.duration": 2}
    spec |= {"data": {"train": str(tmp_path / "rows.csv"), "prompt": "text", "answer": "label"}, "train.batch_size": 32}
    spec |= {"train.eval_every": "never", "optimizer.lr": 1e-3}
    (tmp_path / "m/config.json").write_text(
        (tmp_path / "m/config.json").read_text().replace('"max_position_embeddings": 34,', "")
    )
    alone = run_trial(tmp_path, spec)
    assert len(batches) == 4 and not any(shape[2] for shape in batches)
    assert curve(run_trial(tmp_path, spec, workers=2)) == pytest.approx(curve(alone), abs=1e-5)


def test_a_repository_that_brings_its_own_code_is_not_packed():
    shape = SimpleNamespace(model_type="llama", auto_map={"AutoModel": "own.Model"})
    assert [pretrained.is_stock(shape, SimpleNamespace(trust_remote_code=x), {"llama"}) for x in (0, 1)] == [
        True,
        False,
    ]


def test_short_examples_share_a_pass_and_long_ones_part():
    layout = Layout(True, pass_cost=50, hidden_size=576, max_width=2048)
    assert [len(layout.passes(own, 1, 32)) for own in ([40, *range(8, 30)], [512, 500, 330, 320, 310])] == [1, 2]
