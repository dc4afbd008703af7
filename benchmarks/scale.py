"""How the cost of a trial grows with their number, and how busy the slots are kept.

python benchmarks/scale.py trials | busy | slots [COUNT] | plan
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from timing import HERE, measure, sweep_command

from orchestrator.cluster.embedded import LOOPBACK_ENV, EmbeddedCluster


def trials():
    for name in sys.argv[2:] or ("grid", "tpe"):
        costs = []
        for count in (1000, 10_000):
            spec = {"space": {"params.x": {"uniform": [0, 1]}}, "search.trials": count, "scheduler": "none"}
            spec = spec if name == "tpe" else {}
            timing = measure(sweep_command("0", count, **spec), count, rerun=True)
            costs.append(timing.each_trial)
            memory = f"driver {timing.driver_memory / 1e9:.2f} GB, rerun {timing.rerun:.1f} s"
            print(f"{name}, {count:,} trials: {1000 * timing.each_trial:.1f} ms each, {memory}", flush=True)
        print(f"{name}: {costs[1] / costs[0]:.2f} times the cost")


def busy_share(timing):
    """Seen from inside the trials, from when the last slot began to when the first had no more to do."""
    slots = {}
    for process, began, ended in timing.trials:
        slots.setdefault(process, []).append((began, ended))
    start, end = max(spans[0][0] for spans in slots.values()), min(spans[-1][1] for spans in slots.values())
    inside = sum(max(min(ended, end) - max(began, start), 0) for _, began, ended in timing.trials)
    return f"{len(slots)} slots, all working after {start:.0f} s, then {inside / (len(slots) * (end - start)):.1%} busy for {end - start:.0f} s"


def busy():
    print(busy_share(measure(sweep_command("10", 10), 10)))


def slots():
    count = int(sys.argv[2]) if sys.argv[2:] else 64
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(LOOPBACK_ENV, BENCH_LOG=f"{scratch}/log")
        with contextlib.closing(EmbeddedCluster(["torch"], resources={"CPU": count})) as cluster:
            address, free = cluster.wait()["address"], [psutil.virtual_memory().available]
            trials = 20 * count  # half of them go by while the groups start
            command = [*sweep_command("10", trials, **{"limits.concurrency": count}), "--address", address]
            timing = measure(
                command, trials, f"{scratch}/log", watch=lambda: free.append(psutil.virtual_memory().available)
            )
    print(f"{busy_share(timing)}; {(free[0] - min(free)) / count / 1e6:.0f} MB for each slot")


def plan():
    with tempfile.TemporaryDirectory() as scratch:
        base = f"recipe: gpt\ndata: {{train: {HERE / 'scale.py'}, tokenizer: char}}\n"
        grid = (
            base
            + "space:\n  model.depth: {{range: [1, {0}]}}\n  optimizer.lr: {{logrange: [1e-5, 1e-2], count: {0}}}\n"
        )
        cases = {
            f"{side**2:,} cells": (grid.replace("{train", "{{train").replace("char}", "char}}").format(side), 0)
            for side in (10, 100)
        }
        cases["too many trials"] = base + "space: {seed: {range: [1, 99999]}, model.depth: [1, 2]}", 2
        cases["too large a file"] = "#" * 5_000_000, 2
        cases["too many values"] = "a: [" + "1, " * 1_000_000 + "]", 2
        cases["too deep"] = "a: " + "[" * 1_000_000, 2
        cases["too many aliases"] = (
            "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)),
            2,
        )
        for name, (text, status) in cases.items():
            Path(scratch, "s.yaml").write_text(text)
            times = []
            for _ in range(3):
                began, command = time.time(), [sys.executable, "-m", "orchestrator", "plan", "s.yaml", "--json"]
                process = subprocess.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                _, code, usage = os.wait4(process.pid, 0)
                assert os.waitstatus_to_exitcode(code) == status, name
                times.append(time.time() - began)
            print(f"{name}: {statistics.median(times):.2f} s, {usage.ru_maxrss / 1e3:.0f} MB", flush=True)


if __name__ == "__main__":
    {"trials": trials, "busy": busy, "slots": slots, "plan": plan}[sys.argv[1]]()
