"""Real workers under a sweep whose only slot is wanted by other work. A program pauses only if that loses nothing."""

import pytest

from orchestrator.driver.shares.tenants import Occupancy, Want
from tests.support import piped

LOOP = """
import os, pathlib, sys, time

def steps(first):
    for step in range(first + 1, 9):
        time.sleep(0.12)
        print(step, file=open({log!r}, "a"), flush=True)
        yield step

def write(folder, step):
    pathlib.Path(folder, "model.pt").write_text(str(step))

def read(folder):
    saved = pathlib.Path(folder or "/nowhere", "model.pt")
    return int(saved.read_text()) if saved.exists() else 0
"""
SAVES_AT_SOME_REPORTS = """
def main(params, trial):
    for step in steps(read(trial.checkpoint)):
        trial.heartbeat(step)
        trial.report({"loss": 1 / step}, step, (lambda folder: write(folder, step)) if step % 3 == 0 else None)
"""
NEVER_RESUMES = """
def main(params, trial):
    for step in steps(0):
        trial.heartbeat(step, lambda folder: write(folder, step))
        trial.report({"loss": 1 / step}, step, lambda folder: write(folder, step))
"""
SCRIPT = """
folder = os.environ["SWEEP_TRIAL_CHECKPOINT"]
for step in steps(read(folder) if "--resume" in sys.argv else 0):
    write(folder, step)
    print(f"epoch {step} val_loss {1 / step}", flush=True)
    time.sleep(0.3)
"""
FUNCTION_KEYS = {"recipe": "function", "function": "train.py:main", "objective": {"minimize": "loss"}}
SCRIPT_KEYS = {"recipe": "script", "command": ["python", "train.py"], "objective": {"minimize": "val_loss"}}


class WantedOnce:
    """A board on which a task waits from the trial's first step until the sweep has given its group back."""

    key = "ours"
    ray_job = "01000000"

    def __init__(self, log):
        self.log = log
        self.is_served = False

    def exchange(self, tenant):
        has_begun = self.log.exists()
        self.is_served |= has_begun and not tenant.is_new and not tenant.groups
        waiting = (Want(gang=((("CPU", 1),),), count=1),) if has_begun and not self.is_served else ()
        return Occupancy(nodes={"node": {"CPU": 1}}, waiting_work=waiting)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "keys", "attempts"),
    [
        (SAVES_AT_SOME_REPORTS, FUNCTION_KEYS, 2),
        (NEVER_RESUMES, FUNCTION_KEYS, 1),
        (SCRIPT, SCRIPT_KEYS, 1),
        (SCRIPT, {**SCRIPT_KEYS, "resume": ["--resume"]}, 2),
    ],
    ids=["saves at some reports", "never resumes", "script that may not resume", "script that resumes"],
)
def test_each_step_is_trained_once(folder, monkeypatch, program, keys, attempts):
    monkeypatch.setattr("orchestrator.driver.loop.EXCHANGE_EVERY", 0.05)
    monkeypatch.setattr("orchestrator.driver.shares.membership.LONGEST_FIRST_STRETCH", 0)
    monkeypatch.setattr("orchestrator.driver.shares.membership.RETAKE_AFTER", 0.1)
    log = folder.folder / "steps.log"
    folder.write("train.py", LOOP.format(log=str(log)) + program)
    (trial,) = piped.run_sweep(folder.folder, keys, board=WantedOnce(log)).trials
    steps = [int(line) for line in folder.lines("steps.log")]
    assert (trial["state"], trial["attempts"]) == ("completed", attempts)
    assert sorted(set(steps)) == list(range(1, 9))
    runs_ahead = "resume" in keys  # a script goes on while its save is copied
    assert len(steps) <= (10 if runs_ahead else 8)
