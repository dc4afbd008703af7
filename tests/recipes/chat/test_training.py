import csv
import json
import math

import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from orchestrator.core.errors import TrialError
from orchestrator.core.records import Report, Warned
from orchestrator.recipes.chat import base, export, run
from orchestrator.trial.worker_cache import WorkerCache
from tests.support.local import run_trial

FULL = {"lora.enabled": False}
MARKER_TOKENS = {"data.template": "markers", "data.add_marker_tokens": True}
AUGMENTED = {"augment": {"token_mask": 0.1, "skip_parent": 0.3, "random_parent": 0.3, "neftune_alpha": 5}}
BLEU = {"evaluation.metric": "bleu", "generation.max_new_tokens": 6}


@pytest.fixture
def built(monkeypatch):
    """The models that trials in this process have trained."""
    models, build = [], run.Chat.build_model
    monkeypatch.setattr(run.Chat, "build_model", lambda task: models.append(build(task)) or models[-1])
    return models


def artifact(outcome, name):
    return outcome.store.files.local(outcome.store.trial_folder("trial", "artifacts", name))


def read(outcome, name):
    with open(artifact(outcome, name), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "overrides",
    [{}, FULL, {"model.dtype": "int8"}, {"model.dtype": "int4"}, {"model.dtype": "bfloat16"}, {"lora.dora": True}],
    ids=str,
)
def test_training_lowers_perplexity(tmp_path, spec, overrides):
    first, last = (x.metrics for x in run_trial(tmp_path, spec, {**overrides, "train.eval_at_start": True}).of(Report))
    assert last["eval/perplexity"] < 0.7 * first["eval/perplexity"]


def test_loss_is_that_of_plain_transformers_on_each_unpadded_example(tmp_path, spec, bases, table):
    pairs = [("hi", "a long answer"), ("a much longer prompt", "no")]
    path = table([("instruction", "output"), *pairs], "two.csv")
    spec["data"] = {"train": path, "validation": path, "train_on_validation": True}
    spec["model"] = {"name": str(bases["gpt2"]), "dropout": 0}  # its positions are absolute, so padding would show
    model, tokenizer = AutoModelForCausalLM.from_pretrained(bases["gpt2"]), AutoTokenizer.from_pretrained(bases["gpt2"])
    losses = []
    for prompt, answer in pairs:
        before, after = tokenizer.encode(f"<|prompt|>{prompt}</s><|answer|>"), tokenizer.encode(f"{answer}</s>")
        losses.append(
            model(torch.tensor([before + after]), labels=torch.tensor([[-100] * len(before) + after])).loss.item()
        )
    by_token = (14 * losses[0] + 3 * losses[1]) / 17

    metrics = run_trial(tmp_path, spec, {"train.duration": 0}).metrics
    assert metrics["eval/loss"] == pytest.approx(by_token)
    assert metrics["eval/perplexity"] == pytest.approx(math.exp(by_token), rel=1e-5)
    assert metrics["eval/perplexity_per_example"] == pytest.approx(sum(map(math.exp, losses)) / 2, rel=1e-5)
    for kind, expected in (("token", by_token), ("sample", sum(losses) / 2)):
        outcome = run_trial(tmp_path, spec, {"train.duration": 1, "train.loss": kind})
        assert outcome.logged("train/loss")[1] == pytest.approx(expected)


def test_a_reused_base_keeps_no_trace_and_loads_once(tmp_path, spec, monkeypatch):
    fresh = run_trial(tmp_path, spec)
    whole = run_trial(tmp_path, spec, FULL).weights
    kept, loads, load = WorkerCache(), [], base.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(base.AutoModelForCausalLM, "from_pretrained", lambda *x, **y: loads.append(x) or load(*x, **y))
    for earlier in (
        FULL,
        {"lora.unfreeze": ["norm", "q_proj.weight"], "lora.dora": True},
        {**MARKER_TOKENS, "lora.unfreeze": "embed"},
        {**FULL, "model.freeze": "embed", "train.load.path": str(whole)},
        {**FULL, "train.strategy": "zero3"},
    ):
        run_trial(tmp_path, spec, earlier, kept=kept)
        kept._values.pop("mesh", None)  # each local trial has a new process group
        assert run_trial(tmp_path, spec, kept=kept).metrics == fresh.metrics
    assert len(loads) == 1


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_reused_quantised_base_gives_the_same_score(tmp_path, spec, dtype):
    kept = WorkerCache()
    first = run_trial(tmp_path, spec, {"model.dtype": dtype}, kept=kept).metrics
    alone = run_trial(tmp_path, spec, {"model.dtype": dtype, **FULL, "train.duration": 0}, kept=kept).metrics
    run_trial(tmp_path, spec, {"model.dtype": dtype, "lora.unfreeze": "norm", "lora.dora": True, **BLEU}, kept=kept)
    assert run_trial(tmp_path, spec, {"model.dtype": dtype}, kept=kept).metrics == first
    assert alone["eval/loss"] > first["eval/loss"]


def test_plain_transformers_loads_a_full_fine_tune(tmp_path, spec, bases, built):
    overrides = {"model.name": str(bases["gpt2"]), "model.freeze": "wpe", "generation.stop": "###"}
    outcome = run_trial(tmp_path, spec, {**FULL, **MARKER_TOKENS, **overrides})
    loaded, tokens = AutoModelForCausalLM.from_pretrained(outcome.weights), torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(loaded(tokens).logits, built[0].eval()(tokens).logits)
    original = AutoModelForCausalLM.from_pretrained(bases["gpt2"]).transformer
    assert torch.equal(loaded.transformer.wpe.weight, original.wpe.weight)
    assert not torch.equal(loaded.transformer.ln_f.weight, original.ln_f.weight)
    assert (loaded.config.eos_token_id, loaded.config.pad_token_id) == (0, 1)  # the tokenizer's
    settings = GenerationConfig.from_pretrained(outcome.weights)
    assert (settings.max_new_tokens, settings.stop_strings) == (256, ["###"])
    messages = [{"role": "user", "content": "hi"}]
    text = AutoTokenizer.from_pretrained(outcome.weights).apply_chat_template(messages, tokenize=False)
    assert text == "<|prompt|>hi</s><|answer|>"


def test_resume_with_every_augmentation_is_exact_and_saves_only_the_adapter(tmp_path, spec):
    whole = run_trial(tmp_path, spec, AUGMENTED)
    paused = run_trial(tmp_path, spec, AUGMENTED, pause_at=2)
    stored = torch.distributed.checkpoint.FileSystemReader(paused.checkpoint).read_metadata().state_dict_metadata
    assert stored and all("lora_" in key for key in stored)
    torch.testing.assert_close(
        run_trial(tmp_path, spec, AUGMENTED, resume=paused).tensors(), whole.tensors(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "zero3")])
def test_the_layout_changes_neither_weights_nor_predictions(tmp_path, spec, workers, strategy):
    common = {**AUGMENTED, **BLEU, "lora.dropout": 0, "optimizer.name": "sgd", "train.loss": "sample"}
    common |= {"data.padding_quantile": 0.6, "train.duration": 2, "data.leaves_only": True}
    plain = run_trial(tmp_path, spec, {**common, "train.activation_checkpointing": False})
    expected = plain.tensors(), [row["prediction"] for row in read(plain, "predictions-step-2.csv")]
    other = run_trial(
        tmp_path, spec, {**common, "train.micro_batch_size": 1, "train.strategy": strategy}, workers=workers
    )
    torch.testing.assert_close(other.tensors(), expected[0])
    assert [row["prediction"] for row in read(other, "predictions-step-2.csv")] == expected[1]


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "temperature": 1.5, "top_k": 20}], ids=str)
def test_beams_and_sampling_repeat_and_stop(tmp_path, spec, options):
    overrides = {**BLEU, **{f"generation.{key}": x for key, x in options.items()}, "generation.stop": "s"}
    first, second = (
        [row["prediction"] for row in read(run_trial(tmp_path, spec, overrides), "predictions-step-4.csv")]
        for _ in range(2)
    )
    assert first == second and any(first) and not any("s" in text for text in first)


def test_tables(tmp_path, spec):
    outcome = run_trial(tmp_path, spec, {"data.leaves_only": True, "data.max_length": 50})
    rows = read(outcome, "predictions-step-4.csv")
    assert list(rows[0]) == [
        "id",
        "parent_id",
        "instruction",
        "output",
        "category",
        "reference",
        "prediction",
        "score",
        "explanation",
    ]
    assert len(rows) == 3 and all(row["parent_id"] and row["reference"] == row["output"] for row in rows)
    scores = pyarrow.parquet.read_table(artifact(outcome, "predictions-step-4.parquet"))["score"].to_pylist()
    assert float(read(outcome, "best-step-4.csv")[0]["score"]) == min(scores)
    assert float(read(outcome, "worst-step-4.csv")[0]["score"]) == max(scores)
    first = read(outcome, "first-batch.csv")
    assert len(first) == 5 and all(row["learned"].endswith("<end>") and "<s>" not in row["learned"] for row in first)
    assert all(row["text"].startswith("<s>u:") and int(row["tokens"]) <= 50 for row in first)
    cut = int(outcome.logged("data/train_cut")[0])
    assert f"{cut} of 9 train examples were cut to data.max_length, 50." in [x.text for x in outcome.of(Warned)]


def test_dropout_reaches_llama(tmp_path, spec, built):
    run_trial(tmp_path, spec, {"model.dropout": 0.15, "train.duration": 0})
    assert built[0].model.layers[0].self_attn.attention_dropout == 0.15


def test_dropout_warns_where_the_model_has_none(tmp_path, spec, monkeypatch):
    monkeypatch.setattr(base, "DROPOUT_FIELDS", ("hidden_dropout",))
    outcome = run_trial(tmp_path, spec, {"model.dropout": 0.15, "train.duration": 0})
    assert any("model.dropout has no effect" in event.text for event in outcome.of(Warned))


def test_random_weights_follow_the_seed_and_are_saved_with_the_adapter(tmp_path, spec):
    one, other = (run_trial(tmp_path, spec, {"model.pretrained": False, "seed": x}).tensors() for x in (0, 1))
    assert not torch.equal(one["base_model.model.lm_head.weight"], other["base_model.model.lm_head.weight"])


def test_the_shared_evaluators_work(tmp_path, spec, table):
    text = table([{"text": "it is red"}, {"text": "it is"}], "text.jsonl")
    questions = table([{"question": "it is", "choices": ["red", "QQQ"], "answer": 0}], "questions.jsonl")
    evaluators = {"a": {"type": "lm", "sources": {"x": text}}, "b": {"type": "choice", "tasks": {"y": questions}}}
    metrics = run_trial(tmp_path, spec, {"train.evaluators": evaluators, **FULL}).metrics
    assert metrics["eval/a/x/perplexity"] < 50 and metrics["eval/b/y/accuracy"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lora.targets": ["q_proj", "v_prj"]}, "no layer is named 'v_prj'.*Did you mean v_proj"),
        ({"lora.unfreeze": "wte"}, "lora.unfreeze: no parameter's name contains 'wte'"),
        ({**FULL, "model.freeze": "wte"}, "model.freeze: no parameter's name contains 'wte'"),
        ({"model.dtype": "int8", "lora.unfreeze": "q_proj"}, "only quantised weights"),
        ({"data.max_length": 129}, "at most 128 tokens"),
        ({"evaluation.metric": "bleu"}, "generation.max_new_tokens is 256"),
    ],
)
def test_what_only_the_model_can_tell_fails_before_training(tmp_path, spec, overrides, message):
    with pytest.raises(TrialError, match=message):
        run_trial(tmp_path, spec, overrides)


def test_a_checkpoint_must_fit_on_the_disk(tmp_path):
    with pytest.raises(TrialError, match="A checkpoint needs .* MiB"):
        export.check_disk(2**62, tmp_path)


@pytest.mark.long
def test_pythia_learns_from_real_conversations(tmp_path, real_data, hub_model):
    data = {"train": str(real_data / "data/chat/chat.csv"), "parent_id": "parent_id", "max_length": 64}
    spec = {"recipe": "chat", "model": {"name": hub_model("EleutherAI/pythia-14m")}, "data": data}
    train = {"duration": 10, "eval_at_start": True, "eval_every": "100%"}
    outcome = run_trial(tmp_path, spec, {"train": train, "optimizer.lr": 0.0002, "data.validation_fraction": 0.03})
    assert outcome.metrics["eval/perplexity"] < outcome.of(Report)[0].metrics["eval/perplexity"]
    assert json.loads((outcome.weights / "adapter_config.json").read_text())["r"] == 4


@pytest.mark.parametrize(
    ("dtype", "precision"), [("bfloat16", "bf16"), ("float16", "bf16"), ("int4", "bf16"), ("bfloat16", "fp32")]
)
def test_adapters_train_alike_in_any_precision(tmp_path, spec, dtype, precision):
    options = {"model.dtype": dtype, "lora.dropout": 0, "evaluation.metric": "bleu", "generation.max_new_tokens": 3}
    found = run_trial(tmp_path, spec, options | {"train.precision": precision}).logged("train/loss")
    assert found == pytest.approx(run_trial(tmp_path, spec, options).logged("train/loss"), abs=0.05)
