"""Measures the chat recipe through `sweep run`, on a table with the columns id, parent_id, instruction and output.

python benchmarks/chat.py DATA [learning | kinds | reuse]...
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.project import Project

PYTHIA, SMOLLM = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"train.duration": 2, "train.batch_size": 2, "data.sample": 0.1, "data.max_length": 64}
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


def sweep(project, data, name, **keys):
    spec = {"recipe": "chat", "name": name, "model.name": PYTHIA, "tracking": False, "limits.concurrency": 1}
    spec |= {"data.train": data, "data.parent_id": "parent_id", "data.validation_fraction": 0.05}
    spec |= {"data.max_length": 128, "train.eval_every": "100%", "train.activation_checkpointing": False}
    project.write("sweep.yaml", spec | keys)
    trials = project.run().trials
    if failed := [trial for trial in trials if trial["state"] != "completed"]:
        sys.exit(f"{failed[0]['params']} ended as {failed[0]['state']}: {failed[0]['error']}")
    return trials


def show(trials):
    for trial in trials:
        print(f"perplexity {trial['score']:8.2f}  {trial['params']}", flush=True)


def learning(project, data):
    variants = {"untrained": {"train.duration": 0}, "lora": {"train.duration": 30, "optimizer.lr": [1e-4, 3e-4]}}
    show(sweep(project, data, "learning", space={"run": {"grid": variants}}))


def kinds(project, data):
    variants = {dtype: {"model.dtype": dtype} for dtype in ("float32", "int8", "int4")}
    variants["smollm"] = {"model.name": SMOLLM, "data.template": "model"}
    show(sweep(project, data, "kinds", **SHORT, space={"kind": {"grid": variants}}))


def reuse(project, data):
    """From the end of one trial's training loop to the start of the next one's."""
    project.write("clock.py", CLOCK)
    for reused in (True, False):
        name = f"reuse-{reused}".lower()
        clock = {"clock": {"class": "clock.py:Clock", "args": {"path": str(project.folder / name)}}}
        keys = {**SHORT, "train.duration": 1, "train.batch_size": 1, "train.eval_every": "never"}
        keys |= {"model.name": SMOLLM, "resources.reuse": reused, "train.callbacks": clock}
        sweep(project, data, name, **keys, space={"lora.r": [2, 4, 8]})
        times = list(map(float, project.lines(name)))
        gaps = [start - end for end, start in itertools.pairwise(times)][1::2]
        print(f"resources.reuse={reused}: {statistics.median(gaps):.2f} s between trials", flush=True)


def main():
    parts = {part.__name__: part for part in (learning, kinds, reuse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}. By default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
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
