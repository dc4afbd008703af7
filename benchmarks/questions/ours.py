"""Our spec for each question. Each is a plain one: it states the workload, and sets no range, ladder or scheduler."""

from benchmarks.questions import workloads as w

RECOMMENDED = {"search": "recommended"}
LAST_LOSS = {"objective": {"minimize": "eval/loss", "at": "last"}}
GPT = {
    "recipe": "gpt",
    "data": {"train": "train.txt", "validation": "validation.txt", "tokenizer": "char"},
    **LAST_LOSS,
}
GPT |= {"model": {"depth": w.DEPTH, "heads": w.HEADS, "context": w.CONTEXT}, "train.eval_batch_size": 32}


def searching(seed, space):
    """Return the keys that search a space on a proxy, until less than the benchmark's tolerance is left to gain."""
    return {"seed": seed, "space": space, "proxy": "auto", "search": {"tolerance": f"{w.TOLERANCE:.0%}", "seed": seed}}


def lora(seed):
    """The rank is searched, as the peer searches it."""
    data = {"train": "train.csv", "validation": "validation.csv", "prompt_start": w.PROMPT, "answer_start": w.ANSWER}
    spec = {"recipe": "chat", "model.name": w.LORA_MODEL, "data": data, **LAST_LOSS}
    spec |= {"lora": {"alpha": w.LORA_ALPHA, "dropout": 0}, "optimizer.warmup": f"{w.LORA_WARMUP:.0%}"}
    spec |= {"train": {"duration": w.LORA_STEPS, "batch_size": w.LORA_BATCH, "eval_every": "100%"}}
    return spec | searching(seed, {"lora.r": {"choice": w.RANKS}, "optimizer.lr": RECOMMENDED})


def lengths(seed):
    """Nothing is searched. The runs share their flat part, which is one stretch that a second slot cannot shorten."""
    cooldown = {"schedule": "wsd", "decay": f"{w.COOLDOWN:.0%}", "decay_shape": "sqrt", "min_lr_ratio": 0}
    spec = GPT | {"seed": seed, "model.width": w.LENGTHS_WIDTH, "space": {"train.duration": w.LENGTHS}}
    spec |= {"optimizer": {"lr": w.LENGTHS_RATE, "warmup": w.LENGTHS_WARMUP, **cooldown}}
    return spec | {"train.batch_size": w.LENGTHS_BATCH, "train.eval_every": max(w.LENGTHS)}


def wide(seed):
    """Under muP, the proxy is a narrower model. The scale of the logits is tuned beside that of the weights."""
    spec = GPT | {"model.width": w.WIDE, "model.parametrization": "mup", "model.base_width": w.NARROW}
    spec |= {"train": {"duration": w.WIDE_STEPS, "batch_size": w.WIDE_BATCH, "eval_every": "100%"}}
    spec |= {"optimizer.warmup": f"{w.WIDE_WARMUP:.0%}"}
    tuned = ("optimizer.lr", "model.init_std", "model.output_multiplier")
    return spec | searching(seed, dict.fromkeys(tuned, RECOMMENDED))
