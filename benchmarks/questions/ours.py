"""Our spec for each question. The last sweep of each holds only runs at full size."""

import statistics

from benchmarks.questions import workloads as w

LAST_LOSS = {"objective": {"minimize": "eval/loss", "at": "last"}}
GPT = {
    "recipe": "gpt",
    "data": {"train": "train.txt", "validation": "validation.txt", "tokenizer": "char"},
    **LAST_LOSS,
}
GPT |= {"model": {"depth": w.DEPTH, "heads": w.HEADS, "context": w.CONTEXT}, "train.eval_batch_size": 32}


def lora(seed):
    """Tunes on runs of a sixteenth of the length, and trains the winner on both cores."""
    data = {"train": "train.csv", "validation": "validation.csv", "prompt_start": w.PROMPT, "answer_start": w.ANSWER}
    base = {"recipe": "chat", "model.name": w.LORA_MODEL, "data": data, "seed": seed, **LAST_LOSS}
    base |= {"lora": {"alpha": w.LORA_ALPHA, "dropout": 0}, "optimizer.warmup": f"{w.LORA_WARMUP:.0%}"}
    base |= {"train": {"batch_size": w.LORA_BATCH, "activation_checkpointing": False, "eval_every": "100%"}}
    short = base | {"train.duration": w.LORA_STEPS // 16, "checkpoints.save": "none"}
    short |= {"data.sample": 0.5, "data.sample_splits": ["validation"]}
    short |= {"space": {"lora.r": w.RANKS, "optimizer.lr": {"loguniform": w.LORA_RATES}}}
    short |= {"search": {"trials": 4, "share_cells": True, "seed": seed}}
    tuned = {key: f"${{best:short,{key}}}" for key in ("lora.r", "optimizer.lr")}
    return base | tuned | {"needs": {"short": short}, "train.duration": w.LORA_STEPS, "resources.workers": w.SLOTS}


def lengths(seed):
    """The runs share their flat part. That is one stretch, which a second core does not shorten by much."""
    cooldown = {"schedule": "wsd", "decay": f"{w.COOLDOWN:.0%}", "decay_shape": "sqrt", "min_lr_ratio": 0}
    spec = GPT | {"seed": seed, "model.width": w.LENGTHS_WIDTH, "space": {"train.duration": w.LENGTHS}}
    spec |= {"optimizer": {"lr": w.LENGTHS_RATE, "warmup": w.LENGTHS_WARMUP, **cooldown}}
    return spec | {"train.batch_size": w.LENGTHS_BATCH, "train.eval_every": max(w.LENGTHS)}


def wide(seed):
    """Under muP, tunes the rate on the narrow model, and trains the wide one once, on both cores.

    The narrow model cannot tell initial scales apart, so those are compared at twice its width.
    """
    base = GPT | {"seed": seed, "model.parametrization": "mup", "model.base_width": w.NARROW}
    base |= {
        "train": {"duration": w.WIDE_STEPS, "batch_size": w.WIDE_BATCH},
        "optimizer.warmup": f"{w.WIDE_WARMUP:.0%}",
    }
    base |= {"train.eval_every": "100%", "model.init_std": statistics.geometric_mean(w.INIT_STDS)}
    narrow = base | {"model.width": w.NARROW, "model.output_multiplier": 2, "checkpoints.save": "none"}
    narrow |= {"space": {"optimizer.lr": {"logrange": [0.002, 0.064], "count": 6}}}
    scales = base | {"needs": {"narrow": narrow}, "model.width": 2 * w.NARROW, "checkpoints.save": "none"}
    scales |= {"optimizer.lr": "${best:narrow,optimizer.lr}"}
    scales |= {"space": {"model.init_std": [0.05, 0.07, 0.1, 0.14], "model.output_multiplier": [2, 4]}}
    tuned = {key: f"${{best:scales,{key}}}" for key in ("optimizer.lr", *scales["space"])}
    return base | tuned | {"needs": {"scales": scales}, "model.width": w.WIDE, "resources.workers": w.SLOTS}
