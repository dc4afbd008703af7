"""Times whole commands that run the workloads, from start to exit."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent


@dataclass
class Timing:
    seconds: float
    trials: list  # (process id, began, ended), in seconds from the command's start
    driver_memory: int
    output: str
    rerun: float | None = None

    @property
    def first_result(self):
        return min(ended for _, _, ended in self.trials)

    @property
    def each_trial(self):
        """From the first result to the exit, so that logging which is left for the end counts too."""
        return (self.seconds - self.first_result) / (len(self.trials) - 1)


def sweep_command(kind, trials, **spec):
    function = f"{HERE / ('workloads.py' if kind == 'bert' else 'nothing.py')}:main"
    base = {"name": "bench", "recipe": "function", "function": function, "objective": {"minimize": "loss"}}
    base |= {
        "params": {"kind": kind, "x": 0},
        "space": {"params.x": {"range": [0, (trials - 1) / trials], "step": 1 / trials}},
    }
    return [sys.executable, "-m", "orchestrator", "run", json.dumps({**base, "limits.concurrency": 2, **spec})]


def measure(command, trials, log=None, rerun=False, watch=None):
    """`command` may hold {folder}, which is new for each run."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+") as output:
        log = Path(log or Path(folder, "log"))
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        options = {
            "cwd": folder,
            "env": {**os.environ, **quiet, "BENCH_LOG": str(log)},
            "stdout": output,
            "stderr": output,
        }
        command, began, memory = [item.replace("{folder}", folder) for item in command], time.time(), 0
        process = psutil.Popen(command, **options)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = max(memory, process.memory_info().rss)
            if watch:
                watch()
            time.sleep(0.05)
        seconds = time.time() - began
        output.seek(0)
        text, rows = output.read(), [line.split() for line in log.read_text().splitlines()] if log.exists() else []
        if process.returncode or len(rows) != trials:
            raise SystemExit(f"{command} ran {len(rows)} of {trials} trials:\n{text[-3000:]}")
        timing = Timing(
            seconds, [(pid, float(start) - began, float(end) - began) for pid, start, end in rows], memory, text
        )
        if rerun:
            began = time.time()
            subprocess.run(command, check=True, **options)
            timing.rerun = time.time() - began
        return timing
