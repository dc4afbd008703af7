"""Sweeps with and without shared steps: `python -m benchmarks.sharing slots|delay`.

`slots` trains sweeps/run_length.yaml for real, on the slots that this machine has. `delay` gives each trial a slot of
its own. A pause after each step stands in for a device there, since eight trials would share this machine's cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import orchestrator

SWEEP = Path(__file__).parents[1] / "sweeps/run_length.yaml"
PAUSE = """
import time, orchestrator

class Pause(orchestrator.Callback):
    def after_step(self, trainer):
        time.sleep(0.1)
"""
SMALL = {"model.depth": 1, "model.width": 16, "model.context": 16, "train.batch_size": 4, "resources.cpus": 0.2}
SMALL |= {"train.eval_every": 50, "optimizer.warmup": 10, "train.callbacks.pause.class": "pause.py:Pause"}
SPACES = {
    "durations": {"train.duration": list(range(100, 900, 100))},
    "cooldowns": {"train.duration": [600], "optimizer.min_lr_ratio": [x / 10 for x in range(8)]},
}


def run(keys, share):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text("".join(topics.values()), encoding="utf-8")
        Path(folder, "pause.py").write_text(PAUSE)
        spec = {"extends": str(SWEEP), "data.train": "text.txt", "checkpoints.share": share, **keys}
        Path(folder, "bench.yaml").write_text(json.dumps(spec))
        command, began = [sys.executable, "-m", "orchestrator", "run", "bench.yaml"], time.monotonic()
        environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        seconds, results = time.monotonic() - began, orchestrator.results(f"{folder}/runs/bench")
        end = results.outcome.history.runs[-1].end
        figures = {"steps": results.compute["steps"], "seconds in trials": end.trial_seconds}
        figures |= {"seconds of slots": end.slot_seconds, "seconds in all": seconds}
        return figures, {record.id: [x.metrics for x in record.reports] for record in results.outcome.records}


def compare(title, keys):
    (alone, expected), (shared, found) = run(keys, share=False), run(keys, share=True)
    print(f"{title}: the reports are {'the same' if found == expected else 'NOT THE SAME'}")
    for name, figure in alone.items():
        print(
            f"  {name}: {figure:,.1f} alone, {shared[name]:,.1f} shared, {shared[name] / figure:.3f} times", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["slots", "delay"])
    if parser.parse_args().what == "slots":
        compare(SWEEP.name, {})
    else:
        for title, space in SPACES.items():
            compare(title, SMALL | {"space": space})
            longest, _ = run(SMALL | {"space": {key: values[-1:] for key, values in space.items()}}, share=False)
            print(f"  the longest trial by itself: {longest['seconds in all']:,.1f} seconds in all")
