"""An export behaves as it was scored, and what was saved is what is loaded."""

import json
import shutil

import peft
import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from orchestrator.core.errors import SpecError, TrialError
from orchestrator.recipes.chat import token_rows
from orchestrator.recipes.chat.stop_token import TokenSwap
from orchestrator.spec.loading import load
from tests.recipes.chat.conftest import TEMPLATE, make_tokenizer
from tests.support.local import run_trial, score_test

TRAIN = [(f"{thing} {number}?", "red") for thing in ("cat", "dog", "sky") for number in range(4)]
VALIDATION = [("the cat?", "red"), ("a dog?", "green")]
FULL = {"lora.enabled": False}
MARKER_TOKENS = {"data.template": "markers", "data.add_marker_tokens": True}
EOS, BOS, END = 0, 2, 3


def make_base(folder, model_type="llama", *, stops_at=END, tied=False, template=TEMPLATE, adds_bos=False, spoil=None):
    tokenizer = make_tokenizer(template, unk_token="<unk>", bos_token="<s>")
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "$A $B", [("<s>", BOS)])
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": BOS, "eos_token_id": stops_at, "pad_token_id": None}
    shape = AutoConfig.for_model(
        model_type, **sizes, **heads, **tokens, tie_word_embeddings=tied, initializer_range=0.1
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(shape)
    head = model.get_output_embeddings()
    with torch.no_grad():
        if head.bias is not None:
            head.bias.normal_()
        if spoil:
            head.weight[END] = spoil(head.weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def qa(table):
    header = ("instruction", "output")
    data = {"train": table([header, *TRAIN]), "validation": table([header, *VALIDATION], "validation.csv")}
    train = {"duration": 4, "batch_size": 4, "eval_every": "100%"}
    return {"recipe": "chat", "data": data, "train": train, "optimizer.lr": 0.01}


def load_export(folder, **options):
    is_adapter = (folder / "adapter_config.json").exists()
    kind = peft.AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
    return kind.from_pretrained(folder, **{"dtype": torch.float32, **options}).eval()


def tokens_of(tokenizer, question, answer=None):
    messages = [{"role": "user", "content": question}]
    if answer:
        messages.append({"role": "assistant", "content": answer})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=not answer)["input_ids"]


@torch.no_grad()
def plain_loss(model, folder):
    """Scores each answer and the one token after it, with nothing of ours."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    losses = []
    for question, answer in VALIDATION:
        start = len(tokens_of(tokenizer, question))
        tokens = torch.tensor(tokens_of(tokenizer, question, answer)[: start + len(answer) + 1])
        logits = model(tokens[None]).logits[0].float()
        losses.append(torch.nn.functional.cross_entropy(logits[start - 1 : -1], tokens[start:], reduction="none"))
    return torch.cat(losses).mean().item()


def plain_answer(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokens_of(tokenizer, "cat 1?")])
    return tokenizer.decode(model.generate(input_ids=prompt, max_new_tokens=12)[0, prompt.shape[1] :])


KINDS = {
    "lora": ({}, {"lora.r": 8, "lora.alpha": 5}),
    "rslora": ({}, {"lora.rslora": True}),
    "dora on the head": ({}, {"lora.dora": True, "lora.targets": ["q_proj", "lm_head"]}),
    "unfrozen weights": ({}, {"lora.unfreeze": ["model.norm", "0.mlp.up_proj.weight"]}),
    "full": ({}, FULL),
    "full, with marker tokens": ({"tied": True}, FULL | MARKER_TOKENS),
    "markers after a BOS": ({"template": None, "adds_bos": True, "stops_at": EOS}, {"data.prompt_start": "Q:"}),
    "marker tokens": ({"stops_at": EOS}, MARKER_TOKENS),
    "marker tokens, tied": ({"stops_at": EOS, "tied": True}, MARKER_TOKENS),
    "marker tokens, unfrozen": ({"tied": True}, MARKER_TOKENS | {"lora.unfreeze": "embed_tokens"}),
    "another stop": ({"stops_at": EOS}, {}),
    "another stop, tied": ({"stops_at": EOS, "tied": True}, {}),
    "another stop, which is the BOS": ({"stops_at": BOS, "adds_bos": True}, {}),
    "another stop, adapted embeddings": ({"stops_at": EOS}, {"lora.targets": ["embed_tokens", "v_proj", "lm_head"]}),
    "another stop, a head with a bias": ({"stops_at": EOS, "model_type": "phi"}, {}),
    "another stop, scaled embeddings": ({"stops_at": EOS, "model_type": "gemma", "tied": True}, {}),
    "a template without an end": ({"template": TEMPLATE.replace("<end>{{ '\\n' }}", ""), "stops_at": EOS}, {}),
}


@pytest.mark.parametrize(("base", "keys"), KINDS.values(), ids=KINDS)
def test_an_export_has_its_score_wherever_it_is_loaded(tmp_path, qa, base, keys):
    qa["model.name"] = make_base(tmp_path / "base", **base)
    trained = run_trial(tmp_path, qa, keys)
    score = pytest.approx(trained.metrics["eval/loss"], abs=1e-4)
    model = load_export(trained.weights)
    assert plain_loss(model, trained.weights) == score
    if isinstance(model, peft.PeftModel):
        assert plain_loss(model.merge_and_unload(), trained.weights) == score

    for key in ("model.name", "train.load.path"):  # neither is told how the weights were trained
        again = run_trial(tmp_path, qa, {key: str(trained.weights), "train.duration": 0, "seed": 1})
        assert again.metrics["eval/loss"] == score
        assert plain_loss(load_export(again.weights), again.weights) == score

    as_test = {"data.test": qa["data"]["validation"], "data.validation": None}
    assert score_test(tmp_path, qa, trained.weights, keys | as_test).metrics["loss"] == score


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_an_adapter_has_its_score_on_a_base_that_is_held_alike(tmp_path, qa, dtype):
    trained = run_trial(tmp_path, qa, {"model.name": make_base(tmp_path / "base"), "model.dtype": dtype})
    options = {
        "bfloat16": {"dtype": torch.bfloat16},
        "int8": {"quantization_config": BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)},
        "int4": {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")},
    }
    model = load_export(trained.weights, device_map="cpu", **options[dtype])
    assert plain_loss(model, trained.weights) == pytest.approx(trained.metrics["eval/loss"], abs=0.02)


SPOILERS = {
    "trained": None,
    "zero": lambda weight: 0,
    "like a spare token": lambda weight: weight[1],
    "the mean": lambda weight: weight.mean(0),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_an_untrained_end_token_is_told_from_a_trained_one(tmp_path, spoil):
    model = AutoModelForCausalLM.from_pretrained(make_base(tmp_path, spoil=spoil))
    assert token_rows.untrained_tokens(model, [BOS, END], range(4)) == ([END] if spoil else [])


@pytest.mark.parametrize(
    ("base", "keys"),
    [({"stops_at": EOS}, {}), ({"stops_at": EOS}, FULL), ({"spoil": SPOILERS["like a spare token"]}, {})],
    ids=["another stop", "full", "untrained"],
)
def test_an_export_stops_after_its_answer_also_when_merged_and_saved(tmp_path, qa, base, keys):
    qa["model.name"] = make_base(tmp_path / "base", **base)
    folder = run_trial(tmp_path, qa, {**keys, "train.duration": 40}).weights
    model = load_export(folder)
    assert plain_answer(model, folder) == "red<end>"
    if isinstance(model, peft.PeftModel):
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        assert plain_answer(model, folder) == "red<end>"
    model.generation_config = GenerationConfig.from_pretrained(folder)
    assert plain_answer(model, folder) == "red<end>"


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"])
@pytest.mark.parametrize("is_in_vocabulary", [True, False])
def test_two_tokens_of_a_real_tokenizer_trade_their_ids(tmp_path, hub_model, name, is_in_vocabulary):
    tokenizer = AutoTokenizer.from_pretrained(hub_model(name))
    tokenizer.add_tokens(["<|a|>", "<|b|>", "<|c|>"], special_tokens=True)
    swap = TokenSwap(end_of_turn=1 if is_in_vocabulary else len(tokenizer) - 2, base_stop=0)
    text = f"One {tokenizer.decode([0, 1])} two<|a|><|b|><|c|>"
    tokenizer.save_pretrained(tmp_path)
    swap.apply_to_saved_tokenizer(tmp_path)
    swapped = AutoTokenizer.from_pretrained(tmp_path)
    assert swapped.encode(text) == [swap.new_id(token) for token in tokenizer.encode(text)]
    assert swapped.decode(swapped.encode(text)) == text and len(swapped) == len(tokenizer)


def test_trained_token_rows_resume_exactly_and_shard(tmp_path, qa):
    qa |= {"model.name": make_base(tmp_path / "base", stops_at=EOS, tied=True), "lora.dropout": 0}
    whole = run_trial(tmp_path, qa).tensors()
    resumed = run_trial(tmp_path, qa, resume=run_trial(tmp_path, qa, pause_at=2)).tensors()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    sharded = run_trial(tmp_path, qa, {"train.strategy": "zero3"}, workers=2).tensors()
    torch.testing.assert_close(sharded, whole, rtol=1e-3, atol=1e-4)


def test_a_checkpoint_keeps_its_adapter(tmp_path, qa):
    qa["model.name"] = make_base(tmp_path / "base", stops_at=EOS)
    keys = {"lora.r": 2, "lora.alpha": 7, "lora.targets": ["v_proj"], "lora.unfreeze": "model.norm"}
    trained = run_trial(tmp_path, qa, {**keys, "train.hard_stop": 3})
    again = run_trial(
        tmp_path, qa, {"train.load": {"path": str(trained.checkpoint), "trainer": False}, "train.duration": 0}
    )
    assert again.metrics["eval/loss"] == trained.metrics["eval/loss"]
    with pytest.raises(TrialError, match="trained with other special tokens"):
        run_trial(tmp_path, qa, {"train.load.path": str(trained.checkpoint), **MARKER_TOKENS})


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": r".*\.1\..*_proj", "modules_to_save": ["lm_head"]},
        {"target_modules": ["k_proj"], "trainable_token_indices": [END, 50]},
    ],
    ids=["patterns", "a saved head", "trained tokens"],
)
def test_an_adapter_that_peft_saved_keeps_its_score(tmp_path, qa, options):
    base = make_base(tmp_path / "base")
    model = peft.get_peft_model(load_export(tmp_path / "base"), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.1)
    model.save_pretrained(tmp_path / "adapter")
    loaded = run_trial(tmp_path, qa, {"model.name": str(tmp_path / "adapter"), "train.duration": 0})
    assert loaded.metrics["eval/loss"] == pytest.approx(plain_loss(model.eval(), base), abs=1e-5)


@pytest.fixture
def adapter(tmp_path, qa):
    qa["model.name"] = make_base(tmp_path / "base")
    trained = run_trial(tmp_path, qa, {"lora.r": 8, "lora.targets": ["q_proj", "v_proj"], "train.duration": 1})
    return shutil.copytree(trained.weights, tmp_path / "adapter")


@pytest.mark.parametrize("key", ["model.name", "train.load.path"])
def test_plan_refuses_each_setting_that_conflicts_by_name(qa, adapter, key):
    conflicts = {"lora.r": 4, "lora.alpha": 32, "lora.rslora": True, "lora.dora": True, "lora.enabled": False}
    for conflict, value in {**conflicts, "lora.targets": ["q_proj"]}.items():
        with pytest.raises(SpecError, match=f"{conflict} .* the adapter in"):
            load({"name": "x", **qa}, {key: str(adapter), conflict: value})
    load({"name": "x", **qa}, {key: str(adapter), "lora.r": 8, "lora.targets": ["v_proj", "q_proj"]})


def test_a_whole_model_takes_no_lora_keys_through_the_load_path(tmp_path, qa):
    base = make_base(tmp_path / "base")
    with pytest.raises(SpecError, match="lora.r is set, but .* holds a whole model.*give it as model.name"):
        load({"name": "x", **qa}, {"model.name": base, "train.load.path": base, "lora.r": 4})
    with pytest.raises(SpecError, match="model.dtype is int8, so give .* as model.name"):
        load({"name": "x", **qa}, {"model.name": base, "train.load.path": base, "model.dtype": "int8"})


def test_an_adapters_base_counts_in_the_id_and_can_be_moved(tmp_path, qa, adapter):
    def trial_id(**model):
        return load({"name": "x", **qa}, {"model": {"name": str(adapter), **model}}).cells[0].first.id

    before = trial_id()
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(SpecError, match="model.base.* is not there"):
        trial_id()
    assert trial_id(base=str(moved)) == before
    make_base(moved, stops_at=EOS)
    assert trial_id(base=str(moved)) != before


def test_an_adapter_for_another_hub_model_is_refused(qa, adapter):
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "maker/small"}))
    with pytest.raises(SpecError, match="model.name is maker/small-instruct, but the adapter .* is for maker/small"):
        load({"name": "x", **qa}, {"model.name": "maker/small-instruct", "train.load.path": str(adapter)})
