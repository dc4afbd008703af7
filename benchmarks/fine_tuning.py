"""How fast `chat` and `classify` train beside other trainers, and how preparing their data grows with its size.

python benchmarks/fine_tuning.py DATA [chat | emotion | mnli | preparing]... [--earlier CHECKOUT] [--rounds N]

DATA has chat/chat.csv, emotion/train.csv and mnli/train.csv. CHECKOUT is another commit's files. TRL takes part where
it is installed. Two contenders run at a time, on one thread each, and are timed over one epoch of the same examples.
"""

import argparse
import csv
import importlib.util
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
SMOLLM, DISTILBERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"
COLUMNS = {"emotion": {"text": "text"}, "mnli": {"text": "premise", "text_pair": "hypothesis"}}
EXAMPLES = {"chat": 48, "emotion": 640, "mnli": 384}
CLOCK = """
import time
from orchestrator import Callback

class Clock(Callback):
    def before_train(self, trainer):
        self.began = time.perf_counter()

    def after_step(self, trainer):
        if trainer.step == trainer.total_steps:
            print("\\nSECONDS", time.perf_counter() - self.began)
"""
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}  # this one and packing change the steps' batches
PEERS = {
    "Trainer": {},
    "Trainer, grouped by length": BY_LENGTH,
    "SFTTrainer, padding-free": {"padding_free": True, "max_length": None},
    "SFTTrainer, packing": {"packing": True, "per_device_train_batch_size": 4},
    "SFTTrainer, packing, a row a pass": {
        "packing": True,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
    },
    "SFTTrainer, an example a pass": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
}


def rows_of(data, workload):
    """A chat row is a turn with all its ancestors."""
    with open(data / ("chat/chat.csv" if workload == "chat" else f"{workload}/train.csv"), encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    if workload != "chat":
        return rows
    by_id = {row["id"]: row for row in rows}

    def messages(row):
        own = [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["output"]}]
        return messages(by_id[row["parent_id"]]) + own if row["parent_id"] in by_id else own

    return [{"messages": messages(row)} for row in rows]


def write(path, rows):
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def spec_of(workload, path):
    data = {"train": str(path), **({"messages": "messages"} if workload == "chat" else COLUMNS[workload])}
    if workload == "chat":
        return {"recipe": "chat", "model.name": SMOLLM, "data": data}
    return {"recipe": "classify", "model.name": DISTILBERT, "data": data}


def ours(workload, scratch):
    from tests.support.local import run_trial

    keys = {"train.eval_every": "never", "train.callbacks.clock.class": f"{scratch}/clock.py:Clock"}
    keys["data.validation"] = str(scratch / "rows.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        run_trial(folder, spec_of(workload, scratch / "rows.jsonl"), keys)


def chat_parts(transformers, rows):
    """Our defaults, and our tokens and labels."""
    import peft

    from orchestrator.recipes.chat import layouts, sections, templates

    data, tokenizer = sections.Data(messages="messages"), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    template, examples = templates.build(tokenizer, data), []
    for row in rows:
        tokens, labelled, _ = template.encode("", layouts.turns_of(row, data, print))
        examples.append(
            {"input_ids": tokens, "labels": [x if y else -100 for x, y in zip(tokens, labelled, strict=True)]}
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear")
    options = {"per_device_train_batch_size": 8, "gradient_checkpointing": True, "max_grad_norm": 0}
    return peft.get_peft_model(model, adapter), tokenizer, examples, options


def classify_parts(transformers, rows, workload):
    tokenizer, classes = transformers.AutoTokenizer.from_pretrained(DISTILBERT), sorted({x["label"] for x in rows})
    examples = [
        {**tokenizer(*(row[x] for x in COLUMNS[workload].values())), "labels": classes.index(row["label"])}
        for row in rows
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, num_labels=len(classes))
    return model, tokenizer, examples, {"per_device_train_batch_size": 32}


def theirs(name, workload, scratch):
    import datasets
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_epoch_end(self, *_, **__):
            print("\nSECONDS", time.perf_counter() - self.began)

    rows = [json.loads(line) for line in (scratch / "rows.jsonl").read_text().splitlines()]
    parts = chat_parts(transformers, rows) if workload == "chat" else classify_parts(transformers, rows, workload)
    model, tokenizer, examples, options = parts
    options |= {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "use_cpu": True, "bf16": False}
    given = {"train_dataset": datasets.Dataset.from_list(examples), "processing_class": tokenizer, "callbacks": [Clock]}
    if name.startswith("SFT"):
        import trl

        settings = trl.SFTConfig(str(scratch / "out"), **{"max_length": 512, **options, **PEERS[name]})
        trl.SFTTrainer(model, settings, **given).train()
        return
    given |= {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)} if workload == "chat" else {}
    transformers.Trainer(
        model, transformers.TrainingArguments(str(scratch / "out"), **options, **PEERS[name]), **given
    ).train()


def prepare(workload, scratch):
    """What the first trial does, without a model. Prints the seconds, and the peak MB."""
    import transformers

    from orchestrator.data.tables import Files
    from orchestrator.recipes.chat import prepared, sections, templates
    from orchestrator.recipes.classify import config, data

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM if workload == "chat" else DISTILBERT)
    tables, began = {"train": Files(str(scratch / "rows.jsonl"))}, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if workload == "chat":
            prepared.write(tables, templates.build(tokenizer, sections.Data(messages="messages")), Path(folder))
        else:
            data.write(tables, config.Data(**COLUMNS[workload]), tokenizer, 512, Path(folder))
        print("SECONDS", time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


def child(name, workload, scratch, root=ROOT):
    paths = os.pathsep.join([str(root), *filter(None, [os.environ.get("PYTHONPATH")])])
    quiet = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, __file__, "--child", name, workload, str(scratch)]
    done = subprocess.run(command, env={**os.environ, **quiet, "PYTHONPATH": paths}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
    return list(map(float, done.stdout.rpartition("SECONDS")[2].partition("\n")[0].split()))


def race(data, workload, scratch, earlier, rounds):
    write(scratch / "rows.jsonl", random.Random(0).sample(rows_of(data, workload), EXAMPLES[workload]))
    (scratch / "clock.py").write_text(CLOCK)
    has_trl = workload == "chat" and importlib.util.find_spec("trl")
    names = ["ours", *["earlier"] * bool(earlier), *(x for x in PEERS if has_trl or not x.startswith("SFT"))]
    rates = {name: [] for name in names}

    def run(name):
        [seconds] = child(name, workload, scratch, earlier if name == "earlier" else ROOT)
        rates[name].append(EXAMPLES[workload] / seconds)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, names * rounds))
    for name, own in rates.items():
        rate, ratio = statistics.median(own), statistics.median(rates["ours"]) / statistics.median(own)
        spread = f"{min(own):.3g} to {max(own):.3g}"
        print(f"{workload}, {name}: {rate:.3g} examples a second ({spread}). Ours: {ratio:.2f} times", flush=True)


def preparing(data, scratch):
    for workload, fewer in (("chat", 10_000), ("mnli", 100_000)):
        for count in (fewer, 10 * fewer):
            write(scratch / "rows.jsonl", itertools.islice(itertools.cycle(rows_of(data, workload)), count))
            seconds, peak = child("prepare", workload, scratch)
            size = (scratch / "rows.jsonl").stat().st_size / 1e6
            print(f"{workload}, {count:,} rows, {size:.0f} MB: {seconds:.1f} s, a peak of {peak:.0f} MB", flush=True)


def main():
    if sys.argv[1:2] == ["--child"]:
        name, workload, scratch = sys.argv[2], sys.argv[3], Path(sys.argv[4])
        own = {"ours": ours, "earlier": ours, "prepare": prepare}
        return own[name](workload, scratch) if name in own else theirs(name, workload, scratch)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=[*EXAMPLES, "preparing"])
    parser.add_argument("--earlier", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in given.parts:
            if part == "preparing":
                preparing(given.data, Path(scratch))
            else:
                race(given.data, part, Path(scratch), given.earlier, given.rounds)
    return None


if __name__ == "__main__":
    main()
