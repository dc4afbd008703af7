"""The models and their data, made on the spot so that nothing is downloaded."""

import csv
import random
from pathlib import Path

import numpy
import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

WARM_STEPS = 3  # are not timed: they compile, and fill the allocator
EXPERIMENT = Path(__file__).parents[2] / "experiments" / "gpt_111m.yaml"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 128_256}
TINY_LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_LLAMA |= {"vocab_size": 500}


def _tokenizer(folder, size):
    """Each word is a token."""
    words = ["</s>", "<unk>", *(f"w{number}" for number in range(size - 2))]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
    wrapped.save_pretrained(folder)
    return str(folder)


def _train(steps, **keys):
    return {**keys, "duration": WARM_STEPS + steps, "eval_every": "never", "checkpoint_every": "never"}


def _gpt(folder, model, vocabulary, train):
    folder.mkdir()
    length = (train["batch_size"] * train["duration"] * 2 + 40) * model["context"]
    numpy.random.default_rng(0).integers(vocabulary, size=length, dtype=numpy.uint16).tofile(folder / "tokens.bin")
    data = {"train": str(folder / "tokens.bin"), "tokenizer": _tokenizer(folder / "tokenizer", vocabulary)}
    return {"recipe": "gpt", "model": {**model, "vocab_size": vocabulary}, "data": data, "train": train}


def gpt(folder, tiny):
    """The 111M experiment's model, batch and micro batch, on random tokens."""
    if tiny:
        model = {"depth": 2, "width": 32, "heads": 2, "context": 32}
        return _gpt(folder / "gpt", model, 500, _train(3, batch_size=4, micro_batch_size=2))
    written = yaml.safe_load(EXPERIMENT.read_text())
    return _gpt(folder / "gpt", {**written["model"], "context": 2048}, 50_257, _train(10, **written["train"]))


def small_gpt(folder, tiny):
    """A trial that is too small to fill a GPU."""
    model = {"depth": 2 if tiny else 4, "width": 32 if tiny else 256, "heads": 4, "context": 32 if tiny else 256}
    return _gpt(folder / "small", model, 512, _train(3 if tiny else 300, batch_size=16))


def lora(folder, tiny, device):
    """Llama 3.2 1B's shape in bf16, and conversations of 100 to 500 tokens, of which the answers are learned."""
    sizes, generator, folder = TINY_LLAMA if tiny else LLAMA_1B, random.Random(0), folder / "llama"
    shape = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
    _tokenizer(folder, shape.vocab_size)
    train = _train(3 if tiny else 30, batch_size=4 if tiny else 16)

    def text():
        count = generator.randint(5, 20) if tiny else generator.randint(50, 250)
        return " ".join(f"w{generator.randrange(shape.vocab_size - 2)}" for _ in range(count))

    with open(table := folder.with_name("chat.csv"), "w", newline="") as file:
        rows = [(text(), text()) for _ in range(2 * train["batch_size"] * train["duration"])]
        csv.writer(file).writerows([("instruction", "output"), *rows])
    return {
        "recipe": "chat",
        "model": {"name": str(folder), "dtype": "bfloat16"},
        "data": {"train": str(table), "max_length": 512},
        "lora": {"r": 16, "alpha": 32, "dropout": 0.05},
        "train": train,
    }
