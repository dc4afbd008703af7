"""What the built-in recipes reach, and how fast.

python benchmarks/training.py speed | memory TEXT | characters TEXT | choice FOLDER | auto TEXT
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import orchestrator
from tests.support import samples
from tests.support.local import run_trial

BERT = "google/bert_uncased_L-2_H-128_A-2"


def speed(scratch):
    """The same model, batches, optimizer and clipping, on one thread. Each is timed from its step 10 to its last."""
    import csv

    import torch
    import transformers

    torch.set_num_threads(1)
    steps, rows = 70, samples.labelled_rows(32 * 70)
    with open(scratch / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    (scratch / "clock.py").write_text(
        "import time, orchestrator\nclass Clock(orchestrator.Callback):\n    times = []\n"
        "    def after_step(self, trainer): self.times.append(time.perf_counter())\n"
    )
    spec = {"recipe": "classify", "model.name": BERT, "train.callbacks.clock.class": f"{scratch}/clock.py:Clock"}
    spec |= {"data": {"train": str(scratch / "rows.csv"), "validation": str(scratch / "rows.csv")}}
    spec |= {"train.duration": steps, "train.shuffle": False, "train.eval_every": "never"}

    def ours():
        run_trial(scratch, spec)
        return sys.modules["clock"].Clock.times[-steps:]

    def theirs():
        times, tokenizer = [], transformers.AutoTokenizer.from_pretrained(BERT)

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                times.append(time.perf_counter())

        data = [{**tokenizer(text), "labels": sorted(samples.WORDS).index(label)} for text, label in rows]
        options = {"max_steps": steps, "per_device_train_batch_size": 32, "logging_steps": 10, "save_strategy": "no"}
        options |= {"train_sampling_strategy": "sequential", "disable_tqdm": True, "report_to": [], "use_cpu": True}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=3)
        arguments = transformers.TrainingArguments(str(scratch), **options)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return times

    found = {"ours": [], "Trainer": []}
    for _ in range(3):
        for name, run in (("ours", ours), ("Trainer", theirs)):
            times = run()
            found[name].append(32 * (steps - 10) / (times[-1] - times[9]))
    for name, rates in found.items():
        print(f"{name}: {statistics.median(rates):.0f} examples a second ({min(rates):.0f} to {max(rates):.0f})")


def small_gpt(text, **changes):
    spec = {"recipe": "gpt", "data": {"train": os.path.abspath(text), "tokenizer": "char"}}
    return spec | {"model": {"depth": 2, "width": 96, "heads": 4, "context": 64}, **changes}


def memory(scratch, text):
    for copies in (10, 100):
        with open(scratch / f"{copies}.txt", "wb") as file:
            for _ in range(copies):
                file.write(Path(text).read_bytes())
        spec = small_gpt(
            scratch / f"{copies}.txt", train={"duration": 20, "batch_size": 16}, **{"data.validation_fraction": 0.001}
        )
        code = f"from tests.support.local import run_trial; run_trial({str(scratch)!r}, {spec!r})"
        process = subprocess.Popen(
            [sys.executable, "-c", code], cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(f"{copies * os.path.getsize(text) / 1e6:.0f} MB of text: a peak of {usage.ru_maxrss / 1e3:.0f} MB")


def characters(scratch, text):
    spec = small_gpt(text, train={"duration": 800, "batch_size": 32, "eval_every": "50%"}, optimizer={"lr": 8e-3})
    print(f"{run_trial(scratch, spec).metrics['eval/loss']:.3f} nats a character")


def choice(scratch, folder):
    (scratch / "one.csv").write_text("instruction,output\nHello,Hi\n")
    spec = {"recipe": "chat", "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora.enabled": False}
    spec |= {"data": {"train": str(scratch / "one.csv"), "validation": str(scratch / "one.csv")}, "train.duration": 0}
    evaluator = {
        "type": "choice",
        "tasks": "fast",
        "root": os.path.abspath(folder),
        "limit": int(os.environ.get("ROWS", 10**6)),
    }
    metrics = run_trial(scratch, {**spec, "train.evaluators.choice": evaluator, "train.eval_batch_size": 16}).metrics
    print(json.dumps({key: round(value, 3) for key, value in metrics.items() if "/choice/" in key}, indent=1))


def auto(scratch, text):
    """A real sweep of a tiny GPT, with and without the scheduler."""
    spec = small_gpt(
        text, model={"depth": 1, "width": 32, "heads": 2, "context": 32}, train={"duration": 200, "batch_size": 16}
    )
    spec |= {
        "space": {"optimizer.lr": {"loguniform": [1e-4, 1e-1]}, "optimizer.weight_decay": {"loguniform": [1e-3, 1]}}
    }
    spec |= {"data.validation_fraction": 0.01, "search.trials": 20, "store": str(scratch), "tracking": False}
    for seed in range(3):
        found = {}
        for scheduler in ("none", "auto"):
            options = {"name": f"{scheduler}-{seed}", "scheduler": scheduler, "search.seed": seed}
            trials = orchestrator.run({**spec, **options}, progress=False).trials
            found[scheduler] = trials[0]["score"], sum(trial["last_step"] or 0 for trial in trials)
        (plain, all_steps), (loss, steps) = found.values()
        print(
            f"seed {seed}: {loss:.4f} against {plain:.4f} ({loss / plain - 1:+.2%}), on {steps / all_steps:.0%} of the steps",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        commands = {command.__name__: command for command in (speed, memory, characters, choice, auto)}
        commands[sys.argv[1]](Path(folder), *sys.argv[2:])
