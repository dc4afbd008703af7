"""Prints how many made-up logs are read rightly, and how many lines are read in a second. A wrong one gives status 1."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from pathlib import Path

from benchmarks.reading.logs import make_log
from benchmarks.reading.reader import Reader

LINES_A_SECOND = 100_000  # the goal


def verdict_on(log):
    """Return "right", "stopped" or "wrong"."""
    reader = Reader(log.objective, log.scored_by).read(log.lines).finish()
    if not reader.values:
        return "wrong"
    if reader.refusal:
        return "stopped"
    score = (min if log.scored_by == "min" else max)(reader.values)
    return "right" if abs(score - log.score) <= log.rounding else "wrong"


def workloads(chance):
    """Return a function for each kind of output, which gives the line for a step."""
    draw = chance.random
    return {
        "a training loss at each step": lambda step: f"epoch {step // 1000} step={step} train loss={draw():.4f} lr={draw() / 1000:.2e}",
        "other metrics at each step": lambda step: f"iter {step}: reward {draw():.4f}, time {draw() * 100:.2f}ms, mfu {draw() * 50:.2f}%",
        "a dict at each step": lambda step: str({"loss": round(draw(), 4), "grad_norm": draw(), "learning_rate": draw() / 1000, "epoch": step / 1000}),
        "running means": lambda step: f"Train: {step // 1000} [{step % 1000:4}/999]  loss: {1 + draw() / 2:.4f} ({1 + draw() / 9:.4f})  Time: 0.1 (0.1)",
        "a progress bar": lambda step: f"{step % 1000 // 10:3}%|{'█' * (step % 1000 // 100):10}| {step % 1000}/1000 [00:01<00:01, {draw() * 9:.2f}it/s, loss={draw():.3f}]",
        "messages": lambda step: f"2026-03-01 10:{step % 60:02}:00,{step % 1000:03} INFO loader: read shard {step} of the data in {draw():.2f}s",
        "text that never repeats": lambda step: " ".join(chance.choices(["the", "model", "says", "that", "a", "sample", "is", "of", "42", "cats"], k=12)),
    }  # fmt: skip


def lines_of(line_for, steps):
    for step in range(steps):
        yield line_for(step)
        if step % 1000 == 999:
            yield f"epoch {step // 1000} val loss={1 + 1 / step:.4f}"


def read_all(lines):
    reader = Reader("loss")
    for line in lines:
        reader.metrics.read_line(line, False)
        reader.evaluations.waiting.clear()  # as they are reported
    reader.finish()


def peak_memory(line_for, steps):
    tracemalloc.start()
    read_all(lines_of(line_for, steps))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def rates_in_a_sweep(python, steps):
    """Return the lines a second of whole trials, which also store their log and every metric. `cat` is the script."""
    with tempfile.TemporaryDirectory(prefix="sweep-reading-") as folder:
        names = list(workloads(random.Random(0)))
        for number, line_for in enumerate(workloads(random.Random(0)).values()):
            Path(folder, f"{number}.log").write_text("\n".join(lines_of(line_for, steps)) + "\n", encoding="utf-8")
        spec = {
            "recipe": "script",
            "command": ["cat", "${params.log}"],
            "arguments": "none",
            "objective": {"minimize": "loss"},
        }
        spec |= {
            "space": {"params.log": [f"{number}.log" for number in range(len(names))]},
            "tracking": False,
            "limits": {"concurrency": 1},
        }
        Path(folder, "sweep.yaml").write_text(json.dumps(spec))
        done = subprocess.run(
            [python, "-m", "orchestrator", "run", "sweep.yaml", "--json"], cwd=folder, capture_output=True, check=True
        )
    seconds = {trial["params"]["params.log"]: trial["seconds"] for trial in json.loads(done.stdout)["trials"]}
    return {name: steps / seconds[f"{number}.log"] for number, name in enumerate(names)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading")
    parser.add_argument("--logs", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--lines", type=int, default=300_000)
    parser.add_argument(
        "--sweep", metavar="PYTHON", help="only time whole trials, with the package of this interpreter"
    )
    options = parser.parse_args()
    if options.sweep:
        for name, rate in rates_in_a_sweep(options.sweep, options.lines).items():
            print(f"{name}: {rate:,.0f} lines/s")
        return
    seeds = range(options.first_seed, options.first_seed + options.logs)
    verdicts = Counter(verdict_on(make_log(seed)) for seed in seeds)
    print(
        f"Of {options.logs:,} logs: {verdicts['right']:,} right, {verdicts['stopped']:,} stopped, {verdicts['wrong']:,} wrong"
    )
    for name, line_for in workloads(random.Random(0)).items() if options.lines else ():
        lines = list(lines_of(line_for, options.lines))
        started = time.process_time()
        read_all(lines)
        rate = len(lines) / (time.process_time() - started)
        small, large = (peak_memory(line_for, options.lines // share) for share in (10, 1))
        print(
            f"{name}: {rate:,.0f} lines/s (the goal is {LINES_A_SECOND:,}). Peak {small:.1f} MiB, and {large:.1f} with ten times the lines"
        )
    sys.exit(verdicts["wrong"] > 0)


if __name__ == "__main__":
    main()
