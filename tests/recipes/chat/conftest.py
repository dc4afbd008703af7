import csv
import json
import random

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedTokenizerFast

CHARACTERS = [*map(chr, range(32, 127)), "\n", "é", "→"]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m['role'][0] }}:{{ m['content'] | trim }}<end>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def make_tokenizer(template=None, **special):
    """Each character is a token, so that a test can spell out tokens as text."""
    vocabulary = {token: at for at, token in enumerate(["</s>", "<unk>", "<s>", "<end>", *CHARACTERS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated"), decoders.Fuse()
    core.add_special_tokens(["</s>", "<unk>", "<s>", "<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token="</s>", **special)


@pytest.fixture
def tokenizer():
    """It has a chat template, and neither a pad nor an unknown token."""
    return make_tokenizer(TEMPLATE)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """Folders with a tiny model each. Only `gpt2` ties its embeddings, and only `llama` has a chat template."""
    shared = {"vocab_size": len(make_tokenizer()), "bos_token_id": 2, "eos_token_id": 3, "initializer_range": 0.1}
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
    folders = {}
    for name, config, template in (
        ("llama", LlamaConfig(**shared, **sizes, intermediate_size=64, tie_word_embeddings=False), TEMPLATE),
        ("gpt2", GPT2Config(**shared, **sizes), None),
    ):
        folders[name] = tmp_path_factory.mktemp(name)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folders[name])
        make_tokenizer(template, unk_token="<unk>").save_pretrained(folders[name])
    return folders


@pytest.fixture
def table(tmp_path):
    """Writes rows as CSV or JSON Lines, by the name's ending."""

    def write(rows, name="train.csv"):
        with open(tmp_path / name, "w", newline="", encoding="utf-8") as file:
            if name.endswith(".jsonl"):
                file.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                csv.writer(file).writerows(rows)
        return str(tmp_path / name)

    return write


@pytest.fixture
def spec(bases, table):
    """Twelve conversations of two turns, of which three are held out. A reply repeats its prompt's last word."""
    generator, rows = random.Random(0), [("id", "parent_id", "instruction", "output", "category")]
    for at in range(24):
        words = generator.choices(["red", "green", "sky", "no"], k=generator.randint(1, 3))
        rows.append((at, at - 1 if at % 2 else "", " ".join(words), f"it is {words[-1]}", "ab"[at % 2]))
    return {
        "recipe": "chat",
        "model": {"name": str(bases["llama"])},
        "data": {"train": table(rows), "parent_id": "parent_id", "validation_fraction": 0.25, "max_length": 96},
        "train": {"duration": 4, "batch_size": 5, "eval_every": "100%"},
        "optimizer": {"lr": 0.01},
    }
