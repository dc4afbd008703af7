"""Scripts under launchers and wrappers: whose lines they print, why they fail, and whether our taps stay."""

import os
import sys

import pytest

from orchestrator.core.error_text import error_signature, error_summary
from orchestrator.core.errors import NoObjective, TrialError
from orchestrator.recipes.script.process import Process
from orchestrator.trial.inputs import with_startup

# Like deepspeed, it ends the other ranks after the first failure, complains at length, and passes the status on.
LAUNCHER = """
    import os, subprocess, sys
    ranks = [subprocess.Popen([sys.executable, "train.py"], env={**os.environ, "RANK": rank}) for rank in "012"]
    for _ in ranks:
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status:
            for rank in ranks:
                rank.terminate()
            print(f"LauncherError: process {os.getpid()} gives up\\n" * 30)
            if sys.argv[1:]:
                raise subprocess.CalledProcessError(status, sys.argv)
            sys.exit(status)
"""
RANK_ONE = """
import argparse, os, sys, time, traceback
if os.environ["RANK"] != "1":
    time.sleep(60)
print("rank one is here")
"""
HANDLED = """
import os, subprocess, sys, traceback
try:
    import no_such_module
except ImportError:
    traceback.print_exc()
"""
LOGS_ONLY = """
    import sys
    from tensorboard.summary import Writer
    writer = Writer(sys.argv[-1])
    writer.add_scalar("loss", 0.5, 1)
    writer.close()
"""


def error_of(scripts, source, **spec):
    with pytest.raises(TrialError) as caught:
        scripts.run(source, **spec)
    return str(caught.value)


def cause_of(error):
    return error_summary(error).partition(" (the script exited")[0]


def lines_of(command, folder, **options):
    """Return each line of a command with whether it is on standard error, and whether it is the first rank's."""
    environment = {**os.environ, "PYTHONPATH": with_startup(None), "PYTHONUNBUFFERED": "1"}
    process = Process(command, folder.folder, environment | options.pop("variables", {}), **options)
    lines = []
    while process.status is None:
        lines += [(text, *batch[1:]) for batch in process.read(1) for text in batch.texts]
    process.close()
    return lines


@pytest.mark.parametrize("launcher", ["launch.py", "launch.py raises", "launch.py 2>&1 | cat; exit 1"])
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("raise KeyError('lr')", "KeyError: 'lr'"),
        ("assert False", "AssertionError"),
        ("sys.excepthook = lambda *_: None; 1 / 0", "ZeroDivisionError: division by zero"),
        ("sys.exit('no data')", "no data"),
    ],
)
def test_a_ranks_own_failure_is_the_cause(scripts, launcher, ending, cause):
    scripts.project.write("launch.py", LAUNCHER)
    error = error_of(scripts, RANK_ONE + ending, command=["sh", "-c", f"python {launcher}"])
    assert cause_of(error) == cause
    assert "as rank 1 failed" in error and "LauncherError" not in error
    assert "rank one is here" in error or "cat" in launcher


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("argparse.ArgumentParser().parse_args(['--lr'])", "train.py: error: unrecognized arguments: --lr"),
        ("os.kill(os.getpid(), 9)", "A process that it started was killed by SIGKILL"),
    ],
)
def test_a_rank_that_fails_without_an_exception(scripts, ending, cause):
    scripts.project.write("launch.py", LAUNCHER)
    assert cause_of(error_of(scripts, RANK_ONE + ending, command=["python", "launch.py", "raises"])) == cause


@pytest.mark.parametrize("first", ["raise KeyError('lr')", "raise RuntimeError('Connection closed by peer')"])
def test_the_first_rank_to_fail_counts_unless_it_has_only_lost_its_peer(scripts, first):
    second = "raise KeyError('lr')" if "peer" in first else "raise ValueError('later')"
    source = f"import os\nif os.environ['PMI_RANK'] == '1':\n    {first}\n{second}"
    command = ["sh", "-c", "PMI_RANK=1 python train.py; PMI_RANK=0 python train.py; echo job aborted; exit 1"]
    assert cause_of(error_of(scripts, source, command=command)) == "KeyError: 'lr'"


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("raise ValueError('two\\nlines')", "ValueError: two"),
        ("sys.exit('no data')", "no data"),
        ("raise SystemExit('no data')", "no data"),
        ("print('no data', file=sys.stderr); exit(2)", "no data"),
        ("os.kill(os.getpid(), 9)", "It was killed by SIGKILL"),
        ("subprocess.run([sys.executable, '-c', '1 / 0']); raise OSError('later')", "OSError: later"),
        ("try: {}['lr']\nexcept KeyError: traceback.print_exc(); print('Advice'); sys.exit(1)", "KeyError: 'lr'"),
    ],
)
def test_a_handled_exception_is_not_the_cause(scripts, ending, cause):
    assert cause_of(error_of(scripts, HANDLED + ending)) == cause


@pytest.mark.parametrize(
    ("wrapper", "cause"),
    [
        ("python -c '1 / 0'; python train.py; status=$?; seq 30; exit $status", "KeyError: 'lr'"),
        ("python train.py; echo no data >&2; exit 3", "no data"),
        ("PMI_RANK=0 python train.py; echo the other ranks were killed; exit 9", "KeyError: 'lr'"),
    ],
)
def test_a_shell_wrapper_fails_for_its_last_reason(scripts, wrapper, cause):
    assert cause_of(error_of(scripts, "raise KeyError('lr')", command=["sh", "-c", wrapper])) == cause


def test_errors_that_differ_only_in_a_trials_id_have_one_signature():
    errors = [f"OSError: no runs/{name}/a.pt at 0x7f{name}" for name in ("29cb9a0a7326", "fe01d2c3b4a5")]
    assert error_signature(errors[0]) == error_signature(errors[1]) != error_signature("OSError: no data")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_torchs_launchers(scripts, launcher, capsys):
    source = """
        import os, time

        def train(rank):
            print(f"loss={rank + 1}")
            if rank == 1:
                raise KeyError("lr")
            time.sleep(60)

        if "RANK" in os.environ:
            train(int(os.environ["RANK"]))
        else:
            import torch.multiprocessing
            torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    commands = {"torchrun": ["torchrun", "--nproc_per_node=2", "--local-addr=127.0.0.1"], "spawn": ["python"]}
    error = error_of(scripts, source, command=[*commands[launcher], "train.py"])
    assert cause_of(error) == "KeyError: 'lr'"
    assert "as rank 1 failed:\nloss=2\nTraceback" in error
    assert "\0" not in capsys.readouterr().out


def test_the_lines_of_other_ranks_are_told_apart_and_stay_whole(folder, capsys):
    folder.write("launch.py", LAUNCHER)
    source = """
        import os, subprocess, sys
        rank = os.environ["RANK"]
        for step in range(500):
            print("rank", rank, "step", step)
        subprocess.run([sys.executable, "-c", f"import sys; print('rank {rank} child', file=sys.stderr)"])
    """
    folder.write("train.py", source)
    expected = [(f"rank {rank} step {step}", False, rank == 0) for rank in range(3) for step in range(500)]
    expected += [(f"rank {rank} child", True, rank == 0) for rank in range(3)]
    assert sorted(lines_of([sys.executable, "launch.py"], folder)) == sorted(expected)
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(text for text, *_ in expected)


@pytest.mark.parametrize(
    ("prefix", "options", "is_first_rank"),
    [
        ("LOCAL_RANK=1", {}, False),
        ("SLURM_PROCID=2", {"variables": {"SLURM_PROCID": "1"}}, False),
        ("", {"variables": {"SLURM_PROCID": "1"}}, True),
        ("LOCAL_RANK=-1", {}, True),
        ("RANK=1", {"separates_ranks": False}, True),
    ],
)
def test_only_a_launcher_in_the_command_gives_a_rank(folder, prefix, options, is_first_rank):
    command = ["sh", "-c", f"{prefix} {sys.executable} -c 'print(1)'"]
    assert lines_of(command, folder, **options) == [("1", False, is_first_rank)]


def test_a_rank_whose_output_is_redirected_keeps_it_there(folder):
    assert lines_of(["sh", "-c", f"RANK=1 {sys.executable} -c 'print(1)' > log"], folder) == []
    assert folder.lines("log") == ["1"]


@pytest.mark.parametrize(
    "wrapper",
    [
        'export PYTHONPATH=$PWD\npython train.py "$@"',
        'unset PYTHONPATH\npython3 train.py "$@"',
        f'env PYTHONPATH=. python3.{sys.version_info.minor} train.py "$@"',
        'touch sitecustomize.py\nPYTHONPATH=.:$PYTHONPATH python train.py "$@"',
        'python -c \'import os, subprocess, sys; os.environ["PYTHONPATH"] = "."; '
        'subprocess.run([sys.executable, "train.py", sys.argv[1]])\' "$@"',
    ],
)
def test_a_wrapper_that_sets_pythonpath_keeps_the_taps(scripts, wrapper):
    scripts.project.write("run.sh", wrapper)
    driver = scripts.run(LOGS_ONLY, command=["sh", "run.sh", "{trial.folder}"])
    assert [value for _, value in driver.curve()] == [0.5]


@pytest.mark.parametrize("start", ["PYTHONPATH=. pygmentize", "python $(which pygmentize)"])
def test_a_console_script_keeps_the_taps(scripts, start):
    lexer = "import sys; print('loss=' + str(int('sweep_taps' in sys.modules))); from pygments.lexers import TextLexer"
    scripts.project.write("run.sh", f"{start} -x -l train.py:TextLexer /dev/null")
    assert [value for _, value in scripts.run(lexer, command=["sh", "run.sh"]).curve()] == [1]


@pytest.mark.parametrize(
    ("wrapper", "is_named"),
    [
        (f"PYTHONPATH=. {sys.executable} train.py", True),
        (f"python -c pass; PYTHONPATH=. {sys.executable} train.py", True),
        ("PYTHONPATH=. python train.py", False),
        ("echo done", False),
    ],
)
def test_the_error_names_pythonpath_where_python_ran_without_the_taps(scripts, wrapper, is_named):
    scripts.project.write("run.sh", wrapper)
    with pytest.raises(NoObjective) as caught:
        scripts.run("pass", command=["sh", "run.sh"])
    assert ("PYTHONPATH" in str(caught.value)) == is_named
