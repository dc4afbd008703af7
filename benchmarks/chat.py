"""Measures the chat recipe through `sweep run`, on a table with the columns id, parent_id, instruction and output.

python benchmarks/chat.py DATA [learning | kinds | reuse]...
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.project import Project

PYTHIA = "EleutherAI/pythia-14m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_RUN = {"train.duration": 2, "train.batch_size": 2, "data.sample": 0.1, "data.max_length": 64}
# A callback that appends the time to a file when a training loop starts, and again when it ends.
CLOCK = """
import time
from orchestrator import Callback

class Clock(Callback):
    def __init__(self, path):
        self.path = path

    def before_train(self, trainer):
        with open(self.path, "a") as file:
            print(time.time(), file=file)

    after_train = before_train
"""


def run_sweep(project, data, name, **keys):
    """Run a sweep with these dotted keys over the common ones, and return its trials. Exit if any did not complete."""
    common_keys = {
        "recipe": "chat",
        "name": name,
        "model.name": PYTHIA,
        "tracking": False,
        "limits.concurrency": 1,
        "data.train": data,
        "data.parent_id": "parent_id",
        "data.validation_fraction": 0.05,
        "data.max_length": 128,
        "train.eval_every": "100%",
        "train.activation_checkpointing": False,
    }
    project.write("sweep.yaml", common_keys | keys)
    trials = project.run().trials
    for trial in trials:
        if trial["state"] != "completed":
            sys.exit(f"{trial['params']} ended as {trial['state']}: {trial['error']}")
    return trials


def print_perplexities(trials):
    for trial in trials:
        print(f"perplexity {trial['score']:8.2f}  {trial['params']}", flush=True)


def learning(project, data):
    """Compare the untrained model's perplexity with that after 30 steps of LoRA."""
    variants = {"untrained": {"train.duration": 0}, "lora": {"train.duration": 30, "optimizer.lr": [1e-4, 3e-4]}}
    print_perplexities(run_sweep(project, data, "learning", space={"run": {"grid": variants}}))


def kinds(project, data):
    """Train briefly with float and quantized weights, and with a model that has its own chat template."""
    variants = {dtype: {"model.dtype": dtype} for dtype in ("float32", "int8", "int4")}
    variants["smollm"] = {"model.name": SMOLLM, "data.template": "model"}
    print_perplexities(run_sweep(project, data, "kinds", **SHORT_RUN, space={"kind": {"grid": variants}}))


def reuse(project, data):
    """Time the gap from one trial's training loop to the next one's, with warm workers and without."""
    project.write("clock.py", CLOCK)
    for reuses_workers in (True, False):
        name = f"reuse-{reuses_workers}".lower()
        keys = {
            **SHORT_RUN,
            "train.duration": 1,
            "train.batch_size": 1,
            "train.eval_every": "never",
            "model.name": SMOLLM,
            "resources.reuse": reuses_workers,
            "train.callbacks": {"clock": {"class": "clock.py:Clock", "args": {"path": str(project.folder / name)}}},
        }
        run_sweep(project, data, name, **keys, space={"lora.r": [2, 4, 8]})
        times = [float(line) for line in project.lines(name)]
        starts = times[0::2]
        ends = times[1::2]
        gaps = [next_start - end for end, next_start in zip(ends, starts[1:], strict=False)]
        print(f"resources.reuse={reuses_workers}: {statistics.median(gaps):.2f} s between trials", flush=True)


def main():
    parts = {"learning": learning, "kinds": kinds, "reuse": reuse}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}. By default all")
    arguments = parser.parse_args()
    unknown = set(arguments.parts) - set(parts)
    if unknown:
        parser.error(f"{', '.join(unknown)}: choose among {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        try:
            for name in arguments.parts or parts:
                parts[name](project, arguments.data)
        finally:
            project.close()


if __name__ == "__main__":
    main()
