"""Measures how fast `chat` and `classify` train beside other trainers.

python benchmarks/fine_tuning.py DATA [chat | emotion | mnli]... [--earlier CHECKOUT] [--rounds N]

DATA has chat/chat.csv, emotion/train.csv and mnli/train.csv. CHECKOUT is another commit's files. TRL takes part where
it is installed. Two contenders run at a time, on one thread each, and are timed over one epoch of the same examples.
Conversations have at most 512 tokens, so that no contender cuts any.
"""

import argparse
import csv
import functools
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"
COLUMNS = {"emotion": {"text": "text"}, "mnli": {"text": "premise", "text_pair": "hypothesis"}}
EXAMPLES = {"chat": 48, "emotion": 640, "mnli": 384}
MAX_LENGTH = 512
IGNORED_LABEL = -100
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
    "SFTTrainer, two examples a pass, grouped by length": {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        **BY_LENGTH,
    },
    "SFTTrainer, an example a pass": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
}


class PeerSetup(NamedTuple):
    """What another trainer needs to do the same work as ours."""

    model: object
    tokenizer: object
    examples: list[dict]
    training_arguments: dict


def load_rows(data, workload):
    """Return a workload's rows. A chat row is one turn with all its ancestors, as a list of messages."""
    path = data / ("chat/chat.csv" if workload == "chat" else f"{workload}/train.csv")
    with open(path, encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    if workload != "chat":
        return rows
    rows_by_id = {row["id"]: row for row in rows}

    def messages_up_to(row):
        parent = rows_by_id.get(row["parent_id"])
        earlier = messages_up_to(parent) if parent else []
        prompt = {"role": "user", "content": row["instruction"]}
        answer = {"role": "assistant", "content": row["output"]}
        return [*earlier, prompt, answer]

    return [{"messages": messages_up_to(row)} for row in rows]


@functools.cache
def chat_tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


def fits_in_max_length(row):
    return len(chat_tokenizer().apply_chat_template(row["messages"])["input_ids"]) <= MAX_LENGTH


def write_json_lines(path, rows):
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def train_with_ours(workload, scratch):
    """Train one epoch with this project's recipe. The Clock callback prints the seconds."""
    from tests.support.local import run_trial

    path = str(scratch / "rows.jsonl")
    if workload == "chat":
        spec = {"recipe": "chat", "model.name": SMOLLM, "data": {"train": path, "messages": "messages"}}
    else:
        spec = {"recipe": "classify", "model.name": DISTILBERT, "data": {"train": path, **COLUMNS[workload]}}
    overrides = {
        "train.eval_every": "never",
        "train.callbacks.clock.class": f"{scratch}/clock.py:Clock",
        "data.validation": str(scratch / "validation.jsonl"),
    }
    with tempfile.TemporaryDirectory() as folder:
        run_trial(folder, spec, overrides)


def chat_setup(rows):
    """Return a LoRA model with the chat recipe's defaults, and examples with that recipe's tokens and labels."""
    import peft
    import transformers

    from orchestrator.recipes.chat import layouts, sections, templates

    data = sections.Data(messages="messages")
    tokenizer = chat_tokenizer()
    template = templates.build(tokenizer, data)
    examples = []
    for row in rows:
        tokens, labelled, _ = template.encode("", layouts.turns_of(row, data, print))
        labels = [token if is_labelled else IGNORED_LABEL for token, is_labelled in zip(tokens, labelled, strict=True)]
        examples.append({"input_ids": tokens, "labels": labels})
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear")
    return PeerSetup(
        model=peft.get_peft_model(model, adapter),
        tokenizer=tokenizer,
        examples=examples,
        training_arguments={"per_device_train_batch_size": 8, "gradient_checkpointing": False, "max_grad_norm": 0},
    )


def classify_setup(rows, workload):
    """Return a classifier and its tokenized examples, with the classify recipe's batch size."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    classes = sorted({row["label"] for row in rows})
    examples = []
    for row in rows:
        texts = [row[column] for column in COLUMNS[workload].values()]
        examples.append({**tokenizer(*texts), "labels": classes.index(row["label"])})
    return PeerSetup(
        model=transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, num_labels=len(classes)),
        tokenizer=tokenizer,
        examples=examples,
        training_arguments={"per_device_train_batch_size": 32},
    )


def train_with_peer(name, workload, scratch):
    """Train one epoch with one of the PEERS, and print the seconds."""
    import datasets
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_epoch_end(self, *_, **__):
            print("\nSECONDS", time.perf_counter() - self.began)

    rows = [json.loads(line) for line in (scratch / "rows.jsonl").read_text().splitlines()]
    setup = chat_setup(rows) if workload == "chat" else classify_setup(rows, workload)
    arguments = {
        "output_dir": str(scratch / "out"),
        "num_train_epochs": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
        **setup.training_arguments,
        **PEERS[name],
    }
    inputs = {
        "train_dataset": datasets.Dataset.from_list(setup.examples),
        "processing_class": setup.tokenizer,
        "callbacks": [Clock],
    }
    if name.startswith("SFT"):
        import trl

        arguments.setdefault("max_length", MAX_LENGTH)
        trainer = trl.SFTTrainer(setup.model, trl.SFTConfig(**arguments), **inputs)
    else:
        if workload == "chat":
            inputs["data_collator"] = transformers.DataCollatorForSeq2Seq(setup.tokenizer)
        trainer = transformers.Trainer(setup.model, transformers.TrainingArguments(**arguments), **inputs)
    trainer.train()


def run_as_child(name, workload, scratch):
    """Do the work of a process that `measure_in_child` started."""
    if name in ("ours", "earlier"):
        train_with_ours(workload, scratch)
    else:
        train_with_peer(name, workload, scratch)


def measure_in_child(name, workload, scratch, checkout=ROOT):
    """Run one measurement in a new process on one thread, and return the numbers that it printed after SECONDS."""
    import_paths = [str(checkout), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": os.pathsep.join(path for path in import_paths if path),
    }
    command = [sys.executable, __file__, "--child", name, workload, str(scratch)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{name} failed:\n{child.stderr[-3000:]}")
    _, _, after_marker = child.stdout.rpartition("SECONDS")
    return [float(number) for number in after_marker.splitlines()[0].split()]


def compare_trainers(data, workload, scratch, earlier_checkout, rounds, peers):
    """Print how many examples a second each trainer does on the same sample of a workload."""
    rows = load_rows(data, workload)
    if workload == "chat":
        rows = list(filter(fits_in_max_length, rows))
    sample = random.Random(0).sample(rows, EXAMPLES[workload])
    write_json_lines(scratch / "rows.jsonl", sample)
    write_json_lines(scratch / "validation.jsonl", [row for row in rows[:20] if row not in sample])
    (scratch / "clock.py").write_text(CLOCK)
    includes_trl = workload == "chat" and importlib.util.find_spec("trl")
    names = ["ours", "earlier"] if earlier_checkout else ["ours"]
    names += [name for name in peers if includes_trl or not name.startswith("SFT")]
    rates_by_name = {name: [] for name in names}

    def measure(name):
        checkout = earlier_checkout if name == "earlier" else ROOT
        [seconds] = measure_in_child(name, workload, scratch, checkout)
        rates_by_name[name].append(len(sample) / seconds)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(measure, names * rounds))
    our_rate = statistics.median(rates_by_name["ours"])
    for name, rates in rates_by_name.items():
        rate = statistics.median(rates)
        spread = f"{min(rates):.3g} to {max(rates):.3g}"
        print(
            f"{workload}, {name}: {rate:.3g} examples a second ({spread}). Ours: {our_rate / rate:.2f} times",
            flush=True,
        )


def main():
    if sys.argv[1:2] == ["--child"]:
        name, workload, scratch = sys.argv[2:]
        run_as_child(name, workload, Path(scratch))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(EXAMPLES))
    parser.add_argument("--earlier", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", default="", help="only those whose name contains this")
    arguments = parser.parse_args()
    peers = [name for name in PEERS if arguments.peers in name]
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            compare_trainers(arguments.data, part, Path(scratch), arguments.earlier, arguments.rounds, peers)


if __name__ == "__main__":
    main()
