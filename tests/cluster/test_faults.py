"""Each fault gives the right state and a clear message, and the other trials go on."""

import os
import signal
import subprocess

import pytest

from benchmarks import kills
from orchestrator.store.sweeps import SweepStore
from tests.support.servers import wait_for

# Runs until the file `release` exists, and notes the step at which each of its attempts began.
ENDLESS = """
import os, time

def main(params, trial):
    step = int((trial.checkpoint / "step").read_text()) if trial.checkpoint else 0
    def save(folder):
        (folder / "step").write_text(str(step))
    if params["x"] == 0:
        return 5
    if trial.rank == 0:
        print(trial.id, step, file=open("starts", "a"), flush=True)
    while not os.path.exists("release"):
        step += 1
        trial.heartbeat(step, save, due=False)
        if step % 10 == 5:
            trial.report({"loss": 1}, step)
            print(step, file=open("progress", "a"), flush=True)
        time.sleep(0.02)
    return {"loss": 0, "steps": step}
"""


ONE_WORKER = """
import os, sys, torch

def main(params, trial):
    fault = params["fault"]
    if fault == "killed once":
        trial.report({"loss": 2 - bool(trial.checkpoint)}, save=lambda folder: None)
    if fault == "always killed" or (fault == "killed once" and not trial.checkpoint):
        os.kill(os.getpid(), 9)
    if fault == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    if fault in ("infinite", "misnamed"):
        trial.report({"loss": float("inf")} if fault == "infinite" else {"los": 1, "accuracy": 1})
        open("went on", "w").close()
    if fault == "exits":
        sys.exit(3)
    return None if fault == "silent" else 9
"""
TWO_RANKS = """
import os, torch, torch.distributed as dist

def main(params, trial):
    fault = params["fault"]
    has_resumed = bool(trial.checkpoint)
    trial.report({"loss": 10}, save=lambda folder: None)
    if fault == "all raise" or (fault == "one raises" and trial.rank == 1):
        raise KeyError(f"from rank {trial.rank}")
    if fault == "one killed" and trial.rank == 1 and not has_resumed:
        os.kill(os.getpid(), 9)
    if fault == "reports alone" and trial.rank == 0:
        trial.report({"loss": 1})
    dist.all_reduce(torch.ones(1))
    if fault == "reports more" and trial.rank == 1:
        trial.report({"loss": 1})
    return 9 if fault == "none" else None
"""


def suffer(project, source, fault, **keys):
    """Gives the faulty trial, once a sound one has run after it in the same slot."""
    project.function(source, space={"params.fault": [fault, "none"]}, limits={"retries": 1, "concurrency": 1}, **keys)
    found = project.run().by("params.fault")
    assert (found["none"]["state"], found["none"]["score"], found["none"]["attempts"]) == ("completed", 9, 1)
    return found[fault]


@pytest.mark.parametrize(
    ("fault", "state", "attempts", "said"),
    [
        ("always killed", "failed", 2, "lost its workers 2 times"),
        ("memory", "failed", 1, "Out of memory"),
        ("infinite", "diverged", 1, "loss was inf"),
        ("misnamed", "failed", 1, "It reported: accuracy, los."),
        ("silent", "failed", 1, "It reported nothing"),
        ("exits", "failed", 1, "SystemExit: 3"),
    ],
)
def test_a_fault_of_one_worker(project, fault, state, attempts, said):
    trial = suffer(project, ONE_WORKER, fault)
    assert (trial["state"], trial["score"], trial["attempts"]) == (state, None, attempts) and said in trial["error"]
    assert not (project.folder / "went on").exists()


def test_a_killed_worker_continues_from_its_checkpoint(project):
    trial = suffer(project, ONE_WORKER, "killed once")
    assert (trial["state"], trial["score"], trial["attempts"], trial["step"]) == ("completed", 1, 2, 2)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("one raises", "KeyError: 'from rank 1'"),
        ("all raise", "KeyError"),
        ("reports more", "rank 1 called report"),
        ("reports alone", "rank 1 waits in a collective call"),
    ],
)
def test_a_fault_among_ranks(project, fault, said):
    trial = suffer(project, TWO_RANKS, fault, resources={"workers": 2})
    assert (trial["state"], trial["attempts"]) == ("failed", 1) and said in trial["error"]


def test_a_killed_rank_restarts_its_whole_group(project):
    trial = suffer(project, TWO_RANKS, "one killed", resources={"workers": 2})
    assert (trial["state"], trial["attempts"]) == ("completed", 2)


def test_a_trial_that_hangs_is_cancelled_and_runs_again_only_under_another_limit(project):
    project.function(
        """
        import os, time

        def main(params, trial):
            trial.report({"loss": 7})
            time.sleep(0 if os.path.exists("release") else 600)
        """
    )
    (hung,) = project.run("limits.trial_time=3s").trials
    assert (hung["state"], hung["score"]) == ("cancelled", 7) and "limits.trial_time" in hung["error"]
    project.write("release", "")
    assert project.run("limits.trial_time=3s").trials[0]["state"] == "cancelled"
    assert project.run("limits.trial_time=1m").trials[0]["state"] == "completed"


def test_a_sweep_in_which_all_fails_gives_up_and_says_why_once(project):
    project.function("def main(params, trial): raise ValueError('bro' + 'ken')", space={"params.x": list(range(40))})
    finished = project.run("limits.failures=3", "limits.concurrency=1", status=1)
    assert (finished.json["best"], len(finished.trials)) == (None, 3)
    assert finished.err.count("ValueError: broken") == 1 and "Giving up after 3" in finished.err


def test_a_full_disk_stops_the_sweep_with_the_ledger_intact(project, small_disk):
    disk = small_disk("3m")
    source = "def main(params, trial): trial.report({'loss': params['x']}, save=lambda x: (x / 'w').write_bytes(bytes(2**20)))"
    project.function(
        source,
        space={"params.x": [1, 2, 3, 4]},
        store="disk",
        checkpoints={"keep": "all"},
        limits={"concurrency": 1},
    )
    finished = project.run(status=1)
    assert "The disk is full" in finished.err or "No space left" in finished.err
    assert [x["state"] for x in project.sweep("results", "sweep.yaml", "--json").trials] == ["completed"] * 2 + [
        "paused"
    ]
    subprocess.run(["mount", "-o", "remount,size=9m", disk], check=True)
    assert [(x["state"], x["attempts"]) for x in project.run().trials] == [("completed", x) for x in (1, 1, 2, 1)]


@pytest.mark.parametrize(
    ("how", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129), ("stop", 0), ("time", 0)]
)
def test_an_interruption_pauses_at_a_checkpoint(project, how, status):
    project.function(ENDLESS, space={"params.x": [0, 1, 2]}, limits={"concurrency": 1})
    driver = project.start("run", "sweep.yaml", "--json", *["limits.time=15s"] * (how == "time"))
    wait_for(lambda: project.lines("progress"), "a report")
    if how == "stop":
        assert "held by process" in project.run(status=2).err
        assert "running" in [trial["state"] for trial in project.sweep("results", "runs/sweep", "--json").trials]
        project.sweep("stop", "sweep.yaml")
    elif how != "time":
        os.killpg(driver.pid, getattr(signal, how))
    assert [trial["state"] for trial in project.finish(driver, status).trials] == ["paused", "completed"]
    project.write("release", "")
    finished = project.run()
    assert "1 reused, 1 continued, 0 retried, 1 new" in finished.err
    assert finished.by("params.x")[1]["metrics"]["steps"] >= int(project.lines("progress")[-1])


def test_one_trial_is_cancelled_and_the_sweep_goes_on(project):
    project.function(ENDLESS, space={"params.x": [1, 0]}, limits={"concurrency": 1})
    driver = project.start("run", "sweep.yaml", "--json")
    wait_for(lambda: project.lines("progress"), "a report")
    project.sweep("stop", "sweep.yaml", "--trial", project.lines("starts")[0][:6])
    found = project.finish(driver).by("params.x")
    assert [(found[x]["state"], found[x]["score"]) for x in (0, 1)] == [("completed", 5), ("cancelled", 1)]


def test_a_second_interrupt_ends_at_once(project):
    project.function(ENDLESS.replace("time.sleep(0.02)", "time.sleep(600 if step == 5 else 0.02)"), params={"x": 1})
    driver = project.start("run", "sweep.yaml", "--json")
    wait_for(lambda: project.lines("progress"), "a report")
    driver.send_signal(signal.SIGINT)
    while "interrupt again" not in (line := driver.stderr.readline()):
        assert line
    driver.send_signal(signal.SIGINT)
    assert project.finish(driver, 130).trials[0]["state"] == "paused"


def test_kills_at_random_moments_lose_and_repeat_nothing(project):
    outcome = kills.torture(project, kills=6, seed=1)
    assert (outcome["kills"], outcome["lost"], outcome["repeated"], outcome["different"]) == (6, 0, 0, 0)


def test_a_closed_pipe_pauses_at_a_checkpoint(project):
    project.function(ENDLESS, params={"x": 1})
    driver = project.start("run", "sweep.yaml")
    wait_for(lambda: project.lines("progress"), "a report")
    driver.stdout.close()
    driver.stderr.close()
    assert driver.wait(100) == 141
    (trial,) = SweepStore("runs", "sweep").history().trials.values()
    assert trial.state == "paused" and trial.resume_point.step >= int(project.lines("progress")[-1])


def test_a_checkpoint_that_has_lost_a_file_restarts_its_trial_with_a_warning(project):
    source = """
        import os

        def main(params, trial):
            start = (trial.checkpoint / "b").read_text() if trial.checkpoint else "nothing"
            trial.report({"loss": 2}, save=lambda folder: [(folder / x).write_text(x) for x in "ab"])
            assert os.path.exists("release") and start == "nothing"
            return 1
        """
    project.function(source, limits={"retries": 0})
    assert project.run(status=1).trials[0]["state"] == "failed"
    next(project.folder.glob("runs/sweep/trials/*/checkpoints/*/b")).unlink()
    project.write("release", "")
    finished = project.run()
    assert finished.trials[0]["score"] == 1 and "has lost 1 of its 2 files" in finished.err
    assert "starts again from nothing" in finished.json["warnings"][0]


HANGS_ONCE = """
import ctypes, os, time

def stuck_here():
    ctypes.PyDLL(None).system(b"sleep 600")  # it holds the GIL

def main(params, trial):
    if not os.path.exists("hung"):
        trial.heartbeat(0)
        open("hung", "w").close()
        stuck_here() if trial.rank else time.sleep(600)
    for step in range(40):  # for longer than the limit, with nothing but heartbeats
        trial.heartbeat(step)
        time.sleep(0.2)
    return 1
"""


def test_a_stalled_trial_shows_each_ranks_stack_and_goes_on(project):
    project.function(HANGS_ONCE, resources={"workers": 2}, limits={"stall": "6s"})
    finished = project.run()
    first, second = finished.err.partition("Rank 0:")[2].split("Rank 1:")[:2]
    assert "in main" in first and "in stuck_here" not in first and "in stuck_here" in second
    assert [(x["state"], x["attempts"]) for x in finished.trials] == [("completed", 2)]


def test_a_stalled_script_shows_its_own_stack(project):
    project.write("train.py", "import time\ndef stuck_here():\n    time.sleep(600)\nstuck_here()")
    keys = {"objective": {"minimize": "loss"}, "tracking": False, "limits": {"stall": "5s", "retries": 0}}
    project.write("sweep.yaml", {"recipe": "script", "command": "python train.py", **keys})
    finished = project.run(status=1)
    assert "line 3 in stuck_here" in finished.err and "limits.stall" in finished.trials[0]["error"]


def test_a_trial_that_reports_as_fast_as_it_can_still_pauses(project):
    source = """
        def main(params, trial):
            for step in range(1, 10**9):
                trial.report({"loss": 1 / step}, step)
                if step == 30_000:
                    open("many", "w").close()
        """
    project.function(source, objective={"minimize": "loss", "target": 0})
    driver = project.start("run", "sweep.yaml", "--json")
    wait_for((project.folder / "many").exists, "many reports")
    driver.send_signal(signal.SIGINT)
    (trial,) = project.finish(driver, 130).trials
    assert trial["state"] == "paused" and trial["step"] == trial["last_step"] >= 30_000
