"""On real sweeps of a tiny GPT: how near the estimate is after a tenth, and how well a budget is kept.

python benchmarks/budget.py TEXT
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import orchestrator

SEARCH = {"optimizer.lr": {"loguniform": [1e-4, 1e-1]}, "optimizer.weight_decay": {"loguniform": [1e-3, 1]}}
BUDGET = 20  # device seconds


def main(store, text):
    base = {"recipe": "gpt", "data": {"train": text, "tokenizer": "char", "validation_fraction": 0.01}}
    base |= {"model": {"depth": 1, "width": 32, "heads": 2, "context": 32}, "space": SEARCH, "search.trials": 30}
    base |= {"train": {"duration": 600, "batch_size": 16}, "store": store, "tracking": False}
    for scheduler, tenth in (("none", 3), ("asha", 3), ("auto", 2)):  # auto finishes its leader among those
        spec = base | {"name": scheduler, "scheduler": scheduler}
        before = orchestrator.run(spec, {"limits.trials": tenth}, progress=False).compute["device_hours"]
        estimate, began = orchestrator.plan(spec)["estimate"], time.monotonic()
        total = orchestrator.run(spec, progress=False).compute["device_hours"]
        errors = estimate["device_hours"] / (total - before) - 1, estimate["seconds"] / (time.monotonic() - began) - 1
        results = orchestrator.run(
            spec, {"name": f"{scheduler}-budget", "limits.device_hours": f"{BUDGET}s"}, progress=False
        )
        print(
            f"{scheduler}: after {before / total:.0%}, device hours {errors[0]:+.0%} and time {errors[1]:+.0%}. "
            f"Spent {results.compute['device_hours'] * 3600 / BUDGET:.0%} of a budget, "
            f"and the winner is {results.trials[0]['state']}.",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, sys.argv[1])
