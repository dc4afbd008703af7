import pytest

from orchestrator.reporting.documents import trial_rows
from tests.support.piped import run_chain

FUNCTION = """
    import random, sys

    def main(params, trial):
        assert "ray" not in sys.modules
        for step in (1, 2):
            hidden = 41 + step
            if params["x"] == 2 and step == 1:
                breakpoint()
            trial.log({"rate": 0.125})
            trial.report({"loss": random.random() / params["x"]}, save=lambda to: (to / "weights").write_text("w"))
"""
SCRIPT = """
    import sys
    from torch.utils.tensorboard import SummaryWriter

    hidden = 42
    if "--stop=1" in sys.argv:
        breakpoint()
    SummaryWriter("board").add_scalar("accuracy", 0.875, 1)
    print("step=1 loss=0.25")
    1 / ("--stop=2" not in sys.argv)
"""


def test_a_breakpoint_works_every_metric_is_shown_and_nothing_is_stored(folder):
    folder.function(FUNCTION, space={"params.x": [1, 2]})
    done = folder.sweep("debug", "sweep.yaml", "params.x=2", stdin="p hidden * 1000\nc\n")
    assert "42000" in done.out and "Score: loss = " in done.out and not (folder.folder / "runs").exists()
    for line in ("logged rate=0.125 at step 0 from trial.log", "REPORT at step 2: loss=", "saved 1 file"):
        assert line in done.err


def test_a_stored_trial_gives_its_score_again_and_its_values_to_edited_code(folder):
    code = "import random\ndef main(params):\n    return random.random() + params['x']"
    folder.function(code, space={"params.x": {"uniform": [1, 2]}}, search={"trials": 2}, seeds=[3])
    trial = trial_rows(run_chain(folder.folder, "sweep.yaml")[0].results)[1]
    done = folder.sweep("debug", "sweep.yaml", "--trial", trial["id"][:5])
    assert f"loss = {trial['score']:.6g}" in done.out and trial["id"] in done.err
    folder.write("train.py", "def main(params):\n    hidden = params['x']\n    raise ValueError('no good')")
    done = folder.sweep("debug", "sweep.yaml", "--trial", trial["id"], stdin="p hidden\n", status=1)
    assert repr(trial["params"]["params.x"]) in done.out and "ValueError: no good" in done.err


@pytest.mark.parametrize(("stop", "status"), [(1, 0), (2, 1)])
def test_a_script_has_the_debugger_too_and_each_metric_its_source(folder, stop, status):
    folder.write("train.py", SCRIPT)
    folder.write(
        "s.yaml", {"recipe": "script", "command": "python train.py", "params.stop": stop, "objective.minimize": "loss"}
    )
    done = folder.sweep("debug", "s.yaml", stdin="p hidden * 1000\nprint('loss=0.01')\nc\n", status=status)
    assert "(Pdb) 42000" in done.out and "0.01" not in done.err
    assert "read accuracy=0.875 from tensorboard" in done.err and "from output: step=1 loss=0.25" in done.err
    assert ("loss = 0.25 (from step-loss)" in done.out) == (status == 0)


@pytest.mark.parametrize(
    ("given", "said"), [("{'los': 1}", "Did you mean los?"), ("{'loss': float('nan')}", "diverged")]
)
def test_what_would_fail_in_a_sweep_fails_here(folder, given, said):
    folder.function(f"def main(params):\n    return {given}")
    assert said in folder.sweep("debug", "sweep.yaml", status=1).err
