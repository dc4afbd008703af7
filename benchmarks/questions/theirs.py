"""The peer: Optuna over independent trials at full size, in two processes. It writes each trial to trials.jsonl.

It has every saving that is known to help: one import before the fork, the base model and tokens kept, a plain loop
with fused AdamW, logits only where there is a label, evaluations only where the pruner looks, no tracker, and our
workers' setting of malloc.
"""

import copy
import csv
import json
import math
import multiprocessing
import sys
import time
from pathlib import Path

import optuna
import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.questions import workloads as w
from orchestrator.core.platforms import keep_freed_memory

# Each with the sixteenths of a run at which it looks.
PRUNERS = {
    "halving": (optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=4), (1, 4)),
    "gentle halving": (optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=3), (2, 6)),
    "median": (optuna.pruners.MedianPruner(n_startup_trials=1), (1, 2, 4, 8)),
    "none": (optuna.pruners.NopPruner(), ()),
}


def cosine(steps, warmup, floor):
    def factor(step):
        if step <= warmup:
            return step / warmup
        return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    return factor


def train(trial, model, optimizer, factor, steps, loss_at, evaluate, looks, clip=None):
    rate, rungs = optimizer.defaults["lr"], {steps * x // 16: x for x in looks}
    for step in range(1, steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = rate * factor(step)
        loss_at(step - 1).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if step in rungs or step == steps:
            with torch.no_grad():
                loss = evaluate()
            trial.report(loss, rungs.get(step, 16))
            if pruned := step < steps and trial.should_prune():
                break
    row = {"params": trial.params, "steps": step, "loss": None if pruned else loss, "time": time.time()}
    with open("trials.jsonl", "a") as file:
        print(json.dumps(row), file=file)
    if pruned:
        raise optuna.TrialPruned
    model.save_pretrained(f"weights/{trial.number}")
    return loss


def shuffled(count, steps, batch, seed):
    generator = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(count, generator=generator) for _ in range(math.ceil(steps * batch / count))]
    return torch.cat(epochs)[: steps * batch].view(steps, batch)


def lora(seed, looks):
    import peft

    tokenizer = transformers.AutoTokenizer.from_pretrained(w.LORA_MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(w.LORA_MODEL, dtype="float32")

    def read(name):
        with open(name, encoding="utf-8") as file:
            rows, end = list(csv.DictReader(file)), tokenizer.eos_token
        prompts = tokenizer([w.PROMPT + row["instruction"] + end + w.ANSWER for row in rows]).input_ids
        return list(zip(prompts, tokenizer([row["output"] + end for row in rows]).input_ids, strict=True))

    examples, held_out = read("train.csv"), sorted(read("validation.csv"), key=lambda x: len(x[0]) + len(x[1]))
    order = shuffled(len(examples), w.LORA_STEPS, w.LORA_BATCH, seed)

    def losses(model, rows):
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(x + y) for x, y in rows], batch_first=True)
        learned = torch.zeros_like(tokens, dtype=torch.bool)
        for at, (prompt, answer) in enumerate(rows):
            learned[at, len(prompt) : len(prompt) + len(answer)] = True
        hidden = model.get_base_model().base_model(tokens, use_cache=False).last_hidden_state
        logits = model.get_output_embeddings()(hidden[:, :-1][learned[:, 1:]])
        return cross_entropy(logits, tokens[learned], reduction="none")

    def objective(trial):
        rank, rate = trial.suggest_categorical("rank", w.RANKS), trial.suggest_float("lr", *w.LORA_RATES, log=True)
        torch.manual_seed(seed)
        adapter = peft.LoraConfig(r=rank, lora_alpha=w.LORA_ALPHA, target_modules="all-linear")
        model = peft.get_peft_model(copy.deepcopy(base), adapter)
        trained = [x for x in model.parameters() if x.requires_grad]
        parts = range(0, len(held_out), w.LORA_BATCH)
        return train(
            trial,
            model,
            torch.optim.AdamW(trained, rate, weight_decay=0, fused=True),
            cosine(w.LORA_STEPS, round(w.LORA_WARMUP * w.LORA_STEPS), 0),
            w.LORA_STEPS,
            lambda step: losses(model, [examples[at] for at in order[step]]).mean(),
            lambda: torch.cat([losses(model, held_out[at : at + w.LORA_BATCH]) for at in parts]).mean().item(),
            looks,
        )

    return objective


def pretraining(seed, looks):
    texts = [Path(f"{name}.txt").read_text(encoding="utf-8") for name in ("train", "validation")]
    codes, kind = {x: at for at, x in enumerate(sorted(set("".join(texts))))}, transformers.GPT2LMHeadModel
    examples, held_out = (torch.tensor([codes[x] for x in text]).unfold(0, w.CONTEXT + 1, w.CONTEXT) for text in texts)
    shape = {"vocab_size": len(codes), "n_positions": w.CONTEXT, "n_layer": w.DEPTH, "n_head": w.HEADS}
    shape |= {"activation_function": "gelu", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}

    def run(trial, width, init_std, rate, factor, steps, batch):
        torch.manual_seed(seed)
        model = kind(transformers.GPT2Config(n_embd=width, initializer_range=init_std, **shape))
        groups = [
            {"params": [x for x in model.parameters() if (x.ndim > 1) == decays], "weight_decay": 0.1 * decays}
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)
        order = shuffled(len(examples), steps, batch, seed)

        def loss(rows):
            return cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())

        def evaluate():
            return sum(loss(rows).item() * len(rows) for rows in held_out.split(32)) / len(held_out)

        return train(trial, model, optimizer, factor, steps, lambda at: loss(examples[order[at]]), evaluate, looks, 1.0)

    return run


def lengths(seed, looks):
    run = pretraining(seed, looks)

    def objective(trial):
        steps = trial.suggest_categorical("steps", w.LENGTHS)

        def factor(step):
            cooled = max(step - steps * (1 - w.COOLDOWN), 0) / (steps * w.COOLDOWN)
            return min(step / w.LENGTHS_WARMUP, 1 - math.sqrt(min(cooled, 1)))

        return run(trial, w.LENGTHS_WIDTH, 0.02, w.LENGTHS_RATE, factor, steps, w.LENGTHS_BATCH)

    return objective


def wide(seed, looks):
    run, factor = pretraining(seed, looks), cosine(w.WIDE_STEPS, round(w.WIDE_WARMUP * w.WIDE_STEPS), 0.1)

    def objective(trial):
        rate = trial.suggest_float("lr", *w.WIDE_RATES, log=True)
        init_std = trial.suggest_float("init_std", *w.INIT_STDS, log=True)
        return run(trial, w.WIDE, init_std, rate, factor, w.WIDE_STEPS, w.WIDE_BATCH)

    return objective


def main(question, seed, pruner_name):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    keep_freed_memory()
    pruner, looks = PRUNERS[pruner_name]
    objective = {"lora": lora, "lengths": lengths, "wide": wide}[question](seed, looks)
    trials = len(w.LENGTHS) if question == "lengths" else w.TRIALS

    def study(slot):
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("journal"))
        sampler = optuna.samplers.TPESampler(seed=seed * w.SLOTS + slot, n_startup_trials=6, constant_liar=True)
        return optuna.create_study(storage=storage, study_name="s", sampler=sampler, pruner=pruner, load_if_exists=True)

    def work(slot):
        own = study(slot)
        while sum(x.state.name != "WAITING" for x in own.get_trials(deepcopy=False)) < trials:
            own.optimize(objective, 1)

    first = study(0)
    for steps in reversed(w.LENGTHS) if question == "lengths" else ():  # the longest first, so that both end together
        first.enqueue_trial({"steps": steps})
    processes = [multiprocessing.get_context("fork").Process(target=work, args=[slot]) for slot in range(w.SLOTS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
