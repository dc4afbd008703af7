"""The work that every runner in peers.py is given. Each keeps the same things between trials."""

import csv
import os
import random
import time

MODEL = "google/bert_uncased_L-2_H-128_A-2"
STEPS, BATCH, LENGTH = 10, 32, 32
_kept = {}


def _load():
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    if path := os.environ.get("BENCH_DATA"):
        with open(path, encoding="utf-8") as file:
            rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    else:  # which topic of Python's reference a line is from
        longest = sorted(topics, key=lambda name: -len(topics[name]))[:6]
        rows = [(line, name) for name in longest for line in topics[name].splitlines() if len(line) > 40]
    rows = random.Random(0).sample(rows, STEPS * BATCH + 256)
    classes = sorted({label for _, label in rows})
    options = {"padding": "max_length", "truncation": True, "max_length": LENGTH, "return_tensors": "pt"}
    data = dict(AutoTokenizer.from_pretrained(MODEL)([text for text, _ in rows], **options))
    data["labels"] = torch.tensor([classes.index(label) for _, label in rows])
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(classes)), data


def bert(x):
    import copy

    import torch

    torch.set_num_threads(1)
    base, data = _kept.get("bert") or _kept.setdefault("bert", _load())
    model = copy.deepcopy(base).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=10 ** (-4 + x))
    for start in range(0, STEPS * BATCH, BATCH):
        model(**{name: tensor[start : start + BATCH] for name, tensor in data.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model.eval()(**{name: tensor[-256:] for name, tensor in data.items()}).loss.item()


def work(kind, x):
    """Also notes when it began and ended, which is how every runner is timed alike."""
    began = time.time()
    loss = bert(x) if kind == "bert" else time.sleep(float(kind)) or (x - 0.3) ** 2
    with open(os.environ["BENCH_LOG"], "a") as log:
        print(os.getpid(), began, time.time(), file=log)
    return loss


def main(params, trial):
    return work(params["kind"], params["x"])
