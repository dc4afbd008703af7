import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import Action
from orchestrator.core.records import Checkpoint, Log, Report
from orchestrator.recipes.script.process import Process

PARAMS = {"lr": 1.0e-05, "opt": {"name": "a b"}, "sizes": [1, 2], "on": True, "off": False, "unset": None}
TREE = """
    import os, signal, subprocess, sys, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.run([sys.executable, "-c", "import subprocess as s; "
        "print(s.Popen(['sleep', '600'], start_new_session=True, stdout=s.DEVNULL).pid)"], stdout=subprocess.PIPE)
    child = subprocess.Popen(["sleep", "600"])
    open("pids.tmp", "w").write(f"{os.getpid()} {child.pid} {int(daemon.stdout)}")
    os.rename("pids.tmp", "pids")
"""
SAVING = """
    import os, pathlib, time
    state = pathlib.Path(os.environ["SWEEP_TRIAL_CHECKPOINT"], "epoch")
    for epoch in range(int(state.read_text()) + 1 if state.exists() else 1, 6):
        state.write_text(str(epoch))
        print(f"loss={{epoch}}")
        open("epochs", "a").write(str(epoch))
        {after}
"""


def alive(folder):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, folder.lines("pids")[0].split()) if running(pid)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("equals", ["--lr=1e-05", "--opt.name=a b", "--sizes=[1,2]", "--on=true", "--off=false"]),
        ({"flags": True}, ["--lr=1e-05", "--opt.name=a b", "--sizes=[1,2]", "--on"]),
        ({"style": "space", "flags": True}, ["--lr", "1e-05", "--opt.name", "a b", "--sizes", "1", "2", "--on"]),
        ("hydra", ["lr=1e-05", "opt.name='a b'", "sizes=[1,2]", "on=true", "off=false"]),
        ("hydra_override", ["++lr=1e-05", "++opt.name='a b'", "++sizes=[1,2]", "++on=true", "++off=false"]),
        ({"groups": "opt", "flags": True}, ["--lr=1e-05", '--opt={"name":"a b"}', "--sizes=[1,2]", "--on"]),
        ("json", ['{"lr": 1.0e-05, "opt": {"name": "a b"}, "sizes": [1, 2], "on": true, "off": false}']),
        ("none", []),
    ],
)
def test_argument_styles(scripts, arguments, expected):
    assert scripts.echo(params=PARAMS, arguments=arguments)["argv"] == expected


def test_params_as_variables(scripts):
    seen = scripts.echo(params=PARAMS, arguments="env")
    assert seen["argv"] == []
    assert [seen["env"].get(name) for name in ("LR", "OPT_NAME", "ON", "UNSET")] == ["1e-05", "a b", "true", None]


def test_text_stays_text(scripts, folder):
    text = "$(touch made); `touch made` * ~ 'é\" {trial.id} {params}\nnext"
    command = ["python", "train.py", "{params}", "--out={trial.folder}/a", "{other}"]
    seen = scripts.echo(command=command, params={"note": text})
    assert seen["argv"] == [f"--note={text}", f"--out={scripts.outputs}/a", "{other}"]
    assert not (folder.folder / "made").exists()


def test_it_runs_beside_its_spec_with_this_interpreter(scripts, folder, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    scripts.echo()
    monkeypatch.chdir("store")
    scripts.run(file="../sweep.yaml")
    seen = scripts.seen()
    assert (seen["cwd"], seen["python"]) == (str(folder.folder), sys.executable)
    assert seen["env"]["SWEEP_TRIAL_ID"] == "trial"
    assert "RANK" not in seen["env"]


def test_one_worker_gets_torchruns_variables_when_asked(scripts):
    environment = scripts.echo(torchrun=True)["env"]
    assert [environment[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == ["0", "0", "1"]


def test_reports_and_logs(scripts, capsys):
    driver = scripts.run("""
        import sys
        print("train_loss=9")
        print("train_loss=8")
        print("step=100 loss=3 acc=0.5")
        print("    loss = 7", file=sys.stderr)
        print('{"loss": 2, "step": 200}', end="")
    """)
    assert driver.curve() == [(100, 3), (200, 2)]
    assert driver.of(Report)[0].metrics == {"loss": 3, "acc": 0.5}
    assert driver.curve("train_loss", Log) == [(1, 9), (2, 8)]
    assert "train_loss=9\n" in capsys.readouterr().out


def test_the_logging_module_counts(scripts):
    assert scripts.run("import logging; logging.warning('loss: %s', 0.5)").curve() == [(1, 0.5)]


def test_objectives_on_separate_lines_and_seconds(scripts):
    objective = [{"minimize": "loss"}, {"maximize": "acc"}, {"minimize": "seconds"}]
    [report] = scripts.run("print('loss=1'); print('acc=2')", objective=objective).of(Report)
    assert report.metrics.pop("seconds") > 0
    assert report.metrics == {"loss": 1, "acc": 2}


def test_a_failure_shows_the_last_lines(scripts):
    with pytest.raises(TrialError, match=r"(?s)exited with status 1.*line 499.*ValueError: bad batch") as caught:
        scripts.run("for at in range(500): print('line', at)\nprint('loss=1')\nraise ValueError('bad batch')")
    assert "line 400" not in str(caught.value)
    assert scripts.driver.curve() == [(1, 1)]


def test_a_signal_is_named(scripts):
    with pytest.raises(TrialError, match="SIGKILL"):
        scripts.run("import os; os.kill(os.getpid(), 9)")


def test_a_missing_objective_names_what_was_printed(scripts):
    with pytest.raises(TrialError, match="did not report its objective, loss.*Did you mean losss"):
        scripts.run("print('losss=1')")


def test_a_stop_ends_a_silent_tree_that_ignores_sigterm(scripts, folder):
    scripts.run(TREE + "    time.sleep(600)", action=Action.STOP, at=(folder.folder / "pids").exists)
    assert alive(folder) == []


def test_what_a_script_leaves_running_is_ended(scripts, folder):
    assert scripts.run(TREE + "    print('loss=1')").curve() == [(1, 1)]
    assert alive(folder) == []


@pytest.mark.parametrize("with_children", [False, True])
def test_the_tree_does_not_outlive_a_killed_worker(scripts, folder, with_children):
    scripts.write(TREE + "    time.sleep(600)")
    source = "import os, sys, time; from orchestrator.recipes.script.process import Process; "
    source += "held = Process([sys.executable, 'train.py'], '.', os.environ); time.sleep(600)"
    folder.children.append(worker := subprocess.Popen([sys.executable, "-c", source]))
    wait_until((folder.folder / "pids").exists)
    assert len(alive(folder)) == 3
    for process in psutil.Process(worker.pid).children() if with_children else []:
        process.kill()
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: not alive(folder))


@pytest.mark.parametrize("after", ["pass", "time.sleep(0.4)"])
def test_a_pause_loses_and_repeats_nothing_even_when_the_script_runs_ahead(scripts, folder, after):
    first = scripts.run(SAVING.format(after=after), action=Action.PAUSE, at=2)
    assert not (scripts.outputs / "checkpoint").exists()
    second = scripts.run(resume=first)
    assert first.curve() + second.curve() == [(epoch, epoch) for epoch in range(1, 6)]
    assert folder.lines("epochs")[0].count("1") == 1


def test_a_retry_finds_what_the_failed_script_saved(scripts, folder):
    with pytest.raises(TrialError):
        scripts.run(SAVING.format(after="assert epoch != 3"))
    assert scripts.run(resume=scripts.driver).curve()[-2:] == [(4, 4), (5, 5)]
    assert folder.lines("epochs") == ["12345"]


def test_an_open_that_waits_for_the_disk_counts_as_writing():
    states, file = iter([psutil.STATUS_DISK_SLEEP] * 3), SimpleNamespace(path="state", mode="w")
    script = mock.Mock(status=lambda: next(states, psutil.STATUS_STOPPED))
    script.open_files = lambda: [file] * (script.status() == psutil.STATUS_STOPPED)
    with Process.frozen(mock.Mock(_tree=lambda: [script])) as writing:
        assert writing == ["state"]


def test_a_file_is_not_copied_while_it_is_written(scripts):
    source = """
        import os, time
        with open(os.environ["SWEEP_TRIAL_CHECKPOINT"] + "/state.json", "w") as file:
            print("[1,", file=file, flush=True)
            print("loss=1")
            time.sleep(1)
            print("2]", file=file)
        time.sleep(600)
    """
    [saved] = scripts.run(source, action=Action.PAUSE, at=1).of(Checkpoint)
    copy = scripts.store.files.local(scripts.store.checkpoint("trial", saved.name))
    assert json.loads((copy / "state.json").read_text()) == [1, 2]


def test_pythons_booleans_and_nulls(scripts):
    argv = scripts.echo(params={"on": True, "unset": None}, arguments={"booleans": "python", "nulls": True})["argv"]
    assert argv == ["--on=True", "--unset=None"]


def test_the_trials_folder_under_params(scripts):
    argv = scripts.echo(params={"out": "{trial.folder}/a", "prompt": "Say {trial.id}"})["argv"]
    assert argv == [f"--out={scripts.outputs}/a", "--prompt=Say {trial.id}"]
