"""torch's switches for precision, which a warm worker sets back after each trial."""

import json
import subprocess
import sys

SWITCHES = [
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "b.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
    "b.cuda.enable_flash_sdp(False)",
]
# Each pair in a fork: the first when the user's module is imported, and the second in a trial.
PROGRAM = """
import json, os, sys, torch
from orchestrator.worker.process_state import ProcessSnapshot
b = torch.backends

def state():
    owners = b, b.cuda.matmul, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul
    return [x.fp32_precision for x in owners], b.cuda.flash_sdp_enabled(), b.cuda.matmul.allow_bf16_reduced_precision_reduction

for imported, trial in json.load(sys.stdin):
    if not os.fork():
        exec(imported)
        before, snapshot = state(), ProcessSnapshot()
        exec(trial)
        print(json.dumps([imported, trial, snapshot.restore(lambda path: False) and state() == before]), flush=True)
        os._exit(0)
    os.wait()
"""


def test_any_mix_of_the_old_and_the_new_is_set_back():
    pairs = [(imported, trial) for imported in ("", *SWITCHES) for trial in SWITCHES]
    done = subprocess.run([sys.executable, "-c", PROGRAM], input=json.dumps(pairs), capture_output=True, text=True)
    assert list(map(json.loads, done.stdout.splitlines())) == [[*pair, True] for pair in pairs], done.stderr


def test_the_options_of_pandas_are_set_back():
    program = """
from orchestrator.worker.process_state import ProcessSnapshot
snapshot = ProcessSnapshot()
import pandas
pandas.set_option("display.precision", 2)
print(snapshot.restore(lambda path: False), pandas.get_option("display.precision"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "6"]
