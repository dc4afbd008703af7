"""Small specs of the built-in recipes that need no download."""

import csv
import json
import random
from pydoc_data.topics import topics

WORDS = {"glad": ["good", "fine", "great"], "sad": ["bad", "poor", "awful"], "torn": ["maybe", "unsure", "odd"]}
FILLER = ["the", "day", "was", "and", "we", "felt", "so"]


def gpt(folder):
    (folder / "text.txt").write_text("".join(topics.values())[:20_000], encoding="ascii", errors="replace")
    return {
        "recipe": "gpt",
        "data": {"train": str(folder / "text.txt"), "tokenizer": "char"},
        "model": {"depth": 2, "width": 16, "heads": 2, "context": 16},
        "train": {"duration": 6, "batch_size": 7, "eval_every": 3},
        "optimizer": {"lr": 0.01},
    }


def labelled_rows(count, seed=0):
    """Texts of unequal length, in each of which one word gives the label away."""
    generator = random.Random(seed)
    labels = generator.choices(sorted(WORDS), k=count)
    return [
        (" ".join([*generator.choices(FILLER, k=generator.randint(0, 9)), generator.choice(WORDS[x])]), x)
        for x in labels
    ]


def tiny_bert(folder):
    """A folder with a config and a vocabulary, and no weights."""
    folder.mkdir(exist_ok=True)
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *FILLER,
        *(x for words in WORDS.values() for x in words),
    ]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"vocab_size": len(vocabulary), "max_position_embeddings": 32}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    (folder / "config.json").write_text(json.dumps({"model_type": "bert", **sizes, **dropout}))
    return folder


def classify(folder):
    with open(folder / "train.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *labelled_rows(90)])
    return {
        "recipe": "classify",
        "model": {"name": str(tiny_bert(folder / "bert")), "pretrained": False},
        "data": {"train": str(folder / "train.csv")},
        "train": {"duration": 6, "batch_size": 7, "eval_every": 3},
        "optimizer": {"lr": 0.01},
    }


def tiny_llama(folder, dtype="float32", **sizes):
    """A folder with weights, and a tokenizer that knows the words of `labelled_rows`."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["</s>", "<unk>", *FILLER, *WORDS, *(x for own in WORDS.values() for x in own)]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, **sizes}
    shape = transformers.LlamaConfig(**sizes, vocab_size=len(words), tie_word_embeddings=True, initializer_range=0.1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(shape, dtype=getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size=model.get_memory_footprint() // 2)
    return folder


def chat(folder, dtype="float32", **sizes):
    with open(folder / "chat.csv", "w", newline="") as file:
        csv.writer(file).writerows([("instruction", "output"), *labelled_rows(60)])
    return {
        "recipe": "chat",
        "model": {"name": str(tiny_llama(folder / "llama", dtype, **sizes))},
        "data": {"train": str(folder / "chat.csv"), "validation_fraction": 0.1, "max_length": 32},
        "train": {"duration": 4, "batch_size": 6, "eval_every": "100%"},
        "optimizer": {"lr": 0.01},
    }
