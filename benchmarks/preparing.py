"""Measures how long `gpt`, `chat` and `classify` take to prepare their data, and how much memory that needs.

python benchmarks/preparing.py DATA [WORKLOAD]... [--earlier CHECKOUT] [--rounds N] [--scale FACTOR]

DATA has chat/chat.csv, mnli/train.csv and text/tinyshakespeare.txt. CHECKOUT is another commit's files. Each
measurement is a trial in a new process with an empty store, which may use all cores. It is timed while it builds the
entries of the store's cache, apart from the tokenizer's, and is ended when it begins to train. The rows repeat those of
DATA, each with its own number, so a corpus of the same size would have more distinct words.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
GPT = {"recipe": "gpt", "data.tokenizer": "EleutherAI/pythia-14m", "model": {"depth": 1, "width": 16, "heads": 1}}
CHAT = {"recipe": "chat", "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.messages": "messages"}
CLASSIFY = {"recipe": "classify", "model.name": "google/bert_uncased_L-2_H-128_A-2"}
SAMPLE_EVERY = 0.25  # seconds between two looks at the memory


class Workload(NamedTuple):
    """A recipe's keys, and the data that it is timed on."""

    spec: dict
    file_name: str
    row_counts: tuple[int, int]


WORKLOADS = {
    "gpt-table": Workload(GPT, "rows.jsonl", (10_000, 100_000)),
    "gpt-text": Workload(GPT, "text.txt", (50_000, 500_000)),
    "chat": Workload(CHAT, "rows.jsonl", (10_000, 100_000)),
    "classify": Workload(
        CLASSIFY | {"data.text": "premise", "data.text_pair": "hypothesis"}, "rows.jsonl", (100_000, 1_000_000)
    ),
}


class Measurement(NamedTuple):
    """What one preparation took."""

    seconds: float
    cpu_seconds: float  # of all its processes
    serial_seconds: float  # the CPU time of the trial's own process, which more cores cannot shorten
    peak_megabytes: float


class Prepared(BaseException):
    """Ends a trial once its data is prepared."""


def read_csv(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def distinct_lines(data, name):
    """Yield a workload's rows without end, each as the text that stands for it in the file."""
    if name == "gpt-text":
        paragraphs = (data / "text/tinyshakespeare.txt").read_text().split("\n\n")
        for number, paragraph in enumerate(itertools.cycle(paragraphs)):
            yield f"{paragraph} {number}\n\n"
    rows = read_csv(data / ("mnli/train.csv" if name == "classify" else "chat/chat.csv"))
    for number, row in enumerate(itertools.cycle(rows)):
        if name == "classify":
            written = row | {"premise": f"{row['premise']} {number}"}
        elif name == "chat":
            question = {"role": "user", "content": f"{row['instruction']} {number}"}
            written = {"messages": [question, {"role": "assistant", "content": row["output"]}]}
        else:
            written = {"text": f"{row['output']} {number}"}
        yield json.dumps(written) + "\n"


def clocks():
    """Return the wall time, the CPU time of this process with its ended children, and that of this process alone."""
    times = os.times()
    own_seconds = times.user + times.system
    return [time.perf_counter(), own_seconds + times.children_user + times.children_system, own_seconds]


def prepare_as_child(name, path):
    """Run a trial until it would train, and print the three times that building its data took."""
    import importlib

    from orchestrator.store.cache import SharedCache
    from tests.support.local import run_trial

    spec = WORKLOADS[name].spec
    totals = [0.0, 0.0, 0.0]
    real_entry = SharedCache.entry

    def timed_entry(cache, key, build):
        began = clocks()
        folder = real_entry(cache, key, build)
        if not key.startswith("tokenizer-"):
            totals[:] = [total + end - start for total, start, end in zip(totals, began, clocks(), strict=True)]
        return folder

    def end_trial(*_):
        raise Prepared

    SharedCache.entry = timed_entry
    importlib.import_module(f"orchestrator.recipes.{spec['recipe']}.run").train = end_trial
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Prepared):
        run_trial(folder, spec | {"data.train": path})
    print(json.dumps(totals))


def megabytes_in_use(process):
    """Return the memory of a process and its children. On Linux, the pages that they share count once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            memory = member.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total / 1e6


def measure(name, path, checkout):
    """Prepare a file in a new process with a checkout's code."""
    environment = {**os.environ, "PYTHONPATH": str(checkout), "TOKENIZERS_PARALLELISM": "false"}  # as in a worker
    command = [sys.executable, os.path.abspath(__file__), "--child", name, str(path)]
    with tempfile.TemporaryFile("w+") as output:
        child = psutil.Popen(command, cwd=path.parent, env=environment, stdout=output, stderr=subprocess.STDOUT)
        peak = 0.0
        while child.poll() is None:
            peak = max(peak, megabytes_in_use(child))
            time.sleep(SAMPLE_EVERY)
        output.seek(0)
        printed = output.read()
    if child.returncode:
        sys.exit(f"{name} failed:\n{printed[-3000:]}")
    return Measurement(*json.loads(printed.splitlines()[-1]), peak_megabytes=peak)


def compare(name, path, checkouts, rounds):
    """Print the medians of each checkout. They take turns, so that both meet the same load."""
    measurements = {label: [] for label in checkouts}
    for _ in range(rounds):
        for label, checkout in checkouts.items():
            measurements[label].append(measure(name, path, checkout))
    medians = {
        label: Measurement(*map(statistics.median, zip(*taken, strict=True))) for label, taken in measurements.items()
    }
    for label, median in medians.items():
        print(
            f"  {label}: {median.seconds:.1f} s, {median.cpu_seconds:.1f} s of CPU of which "
            f"{median.serial_seconds:.1f} s are serial, a peak of {median.peak_megabytes:.0f} MB",
            flush=True,
        )
    if "earlier" in medians:
        print(f"  Ours is {medians['earlier'].seconds / medians['ours'].seconds:.2f} times as fast.", flush=True)


def main():
    if sys.argv[1:2] == ["--child"]:
        prepare_as_child(*sys.argv[2:])
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--earlier", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    arguments = parser.parse_args()
    checkouts = {"ours": ROOT.resolve()}
    if arguments.earlier:
        checkouts["earlier"] = arguments.earlier
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            path = Path(scratch, WORKLOADS[name].file_name)
            for full_count in WORKLOADS[name].row_counts:
                count = round(full_count * arguments.scale)
                with open(path, "w", encoding="utf-8") as file:
                    file.writelines(itertools.islice(distinct_lines(arguments.data, name), count))
                print(f"{name}, {count:,} rows, {path.stat().st_size / 1e6:.0f} MB", flush=True)
                compare(name, path, checkouts, arguments.rounds)


if __name__ == "__main__":
    main()
