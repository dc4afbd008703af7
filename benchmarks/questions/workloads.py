"""What both sides are given. Each may choose how to search, and nothing in here."""

import csv
import random
from pathlib import Path
from pydoc_data.topics import topics

SLOTS, TRIALS, TOLERANCE = 2, 24, 0.01

LORA_MODEL, RANKS, LORA_RATES, LORA_ALPHA = "EleutherAI/pythia-14m", [2, 8, 32], [1e-5, 1e-2], 16
LORA_STEPS, LORA_BATCH, LORA_WARMUP, LORA_HELD_OUT = 128, 4, 0.05, 40
PROMPT, ANSWER = "Question: ", "Answer: "
PROMPT_WORDS, ANSWER_WORDS = 24, 64

DEPTH, HEADS, CONTEXT, HELD_OUT_CHARACTERS = 2, 4, 64, 16_385
LENGTHS, LENGTHS_WIDTH, LENGTHS_BATCH, LENGTHS_RATE = list(range(200, 1800, 200)), 128, 16, 3e-3
LENGTHS_WARMUP, COOLDOWN = 50, 0.1
NARROW, WIDE, WIDE_STEPS, WIDE_BATCH = 32, 256, 208, 32
WIDE_RATES, INIT_STDS, WIDE_WARMUP = [3e-4, 1e-1], [0.01, 0.3], 0.15


def write_data(folder, data=None):
    """`data` holds chat/chat.csv and text/tinyshakespeare.txt. Without it, Python's language reference stands in."""
    if data:
        text = Path(data, "text/tinyshakespeare.txt").read_text(encoding="utf-8")
        with open(Path(data, "chat/chat.csv"), encoding="utf-8") as file:
            pairs = [(row["instruction"], row["output"]) for row in csv.DictReader(file)]
    else:
        text = "".join(topics.values())
        paragraphs = [x for x in dict.fromkeys(text.split("\n\n")) if len(x.split()) > 30]
        pairs = list(zip(paragraphs[::2], paragraphs[1::2], strict=False))
    Path(folder, "train.txt").write_text(text[:-HELD_OUT_CHARACTERS], encoding="utf-8")
    Path(folder, "validation.txt").write_text(text[-HELD_OUT_CHARACTERS:], encoding="utf-8")
    rows = [(" ".join(x.split()[:PROMPT_WORDS]), " ".join(y.split()[:ANSWER_WORDS])) for x, y in pairs]
    random.Random(0).shuffle(rows)
    for name, part in (("train", rows[LORA_HELD_OUT:]), ("validation", rows[:LORA_HELD_OUT])):
        with open(Path(folder, f"{name}.csv"), "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("instruction", "output"), *part])
