"""Compares the pipeline's allocations: measured on two workers, and simulated at the scale of SkyComputing's paper.

    python benchmarks/pipeline.py [measure | simulate]

The measurement trains a small BERT on two CPU workers of one thread each, and needs two idle cores.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from orchestrator.training.pipeline.allocation import allocate
from orchestrator.training.pipeline.partition import PartitionProblem
from tests.support import samples
from tests.support.local import run_trial

ALLOCATIONS = ("even", "dynamic", "optimal")
STEPS, WARMUP = 8, 2


def small_bert(folder):
    spec = samples.classify(folder)
    with open(folder / "train.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *samples.labelled_rows(300)])
    shape = {"num_hidden_layers": 8, "hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 64}
    spec["model"]["overrides"] = shape
    spec["data"] |= {"padding": "max_length", "max_length": 64}
    spec["train"] = {"strategy": "pipeline", "batch_size": 32, "micro_batch_size": 4, "eval_every": "never"}
    spec["train"] |= {"duration": STEPS, "hard_stop": STEPS}  # a hard stop leaves a checkpoint, with the plan
    spec["optimizer"] = {"lr": 1e-4}
    spec["pipeline"] = {"devices": [{"name": "fast"}, {"name": "slow", "slowdown": 4}]}
    spec["pipeline"]["profile"] = {"iterations": 50}  # ten of so small a block are over within one hiccup
    return spec


def measure():
    rows, steps = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        spec = small_bert(Path(scratch))
        for name in ALLOCATIONS:
            outcome = run_trial(scratch, spec, {"pipeline.allocation": name}, workers=2)
            plan = json.loads((outcome.checkpoint / "trainer.json").read_text())["strategy"]["plan"]
            steps[name] = statistics.median(list(outcome.logged("pipeline/step_seconds").values())[WARMUP:])
            split = ", ".join(f"{plan['devices'][x['rank']]['name']} {len(x['layers'])}" for x in plan["stages"])
            rows.append(
                f"| `{name}` | {split} | {plan['predicted_step_seconds']:.3f} s | {steps[name]:.3f} s "
                f"| {1 - steps[name] / steps['even']:.0%} | {outcome.metrics['train/loss']:.6f} |"
            )
    print("\nMeasured: 8 BERT blocks of width 128, 8 micro-batches of 4 x 64 tokens, one of two workers slowed 4 times")
    print("| Allocation | Layers | Predicted step | Measured step | Saving | Last loss |", "|---" * 6 + "|", sep="\n")
    print(*rows, sep="\n")


def bert_large_work(blocks, width=1024, tokens=128):
    """Multiply-adds for one example, in each of the 3 x blocks + 3 layers."""
    attention, half_mlp = 4 * tokens * width**2 + 2 * tokens**2 * width, 4 * tokens * width**2
    return [3 * tokens * width, *[attention, half_mlp, half_mlp] * blocks, width**2, 3 * width]


def simulate():
    work, draw = bert_large_work(160), random.Random(0)
    fleets = {"whole": [draw.randint(2, 7) for _ in range(63)], "any": [draw.uniform(2, 7) for _ in range(63)]}
    print("\nSIMULATED, nothing is trained: 160 BERT-large blocks on 63 devices with slowdowns from 2 to 7")
    print("| Slowdowns | Allocation | Above the bound | Proven | Saving, slowest stage | k = 1 | k = 32 | k = 252 |")
    print("|---" * 8 + "|")
    solving = []
    for fleet, slowdowns in fleets.items():
        problem = PartitionProblem(work, [0] * len(work), slowdowns, [0] * len(slowdowns))  # memory is no limit here
        even = allocate(problem, "even")
        for name in ALLOCATIONS:
            started = time.perf_counter()
            plan = allocate(problem, name)
            if name == "optimal":
                solving.append(f"{time.perf_counter() - started:.1f} s ({fleet})")
            shares = [plan.slowest / even.slowest, *(plan.step_time(k) / even.step_time(k) for k in (1, 32, 252))]
            savings = " | ".join(f"{1 - share:.0%}" for share in shares)
            print(f"| {fleet} | `{name}` | {plan.gap:.1%} | {'yes' if plan.proven else 'no'} | {savings} |")
    print("The optimal plans took", " and ".join(solving))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["measure", "simulate"])
    chosen = parser.parse_args().part
    for part in (measure, simulate):
        if chosen in (None, part.__name__):
            part()
