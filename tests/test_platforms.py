"""macOS and Windows, as far as a Linux machine can play them."""

import collections
import os
import subprocess
import sys
import time

import psutil
import pytest

from orchestrator.core import platforms
from orchestrator.recipes.script.process import Process
from orchestrator.trial.inputs import InputGuard
from orchestrator.trial.reads import Reads
from orchestrator.worker.stacks import StackFile

WINDOWS = """
import sys, typer, orchestrator
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd"]))
"""


@pytest.mark.parametrize("use", ["from orchestrator.cli import main; main()", "orchestrator.plan('sweep.yaml')"])
def test_windows_is_pointed_to_wsl(use):
    done = subprocess.run([sys.executable, "-c", WINDOWS + use, "plan", "sweep.yaml"], capture_output=True, text=True)
    assert done.returncode and "Use WSL" in done.stderr.splitlines()[-1]
    assert "main" not in use or len(done.stderr.splitlines()) == 1


def test_without_the_mode_of_an_open_file_weights_count_as_being_written(tmp_path, monkeypatch):
    plain, entry = psutil.Process.open_files, collections.namedtuple("popenfile", "path fd")
    monkeypatch.setattr(psutil.Process, "open_files", lambda self: [entry(x.path, x.fd) for x in plain(self)])
    source = "import time; files = open('model.pt', 'w'), open('train.log', 'a'); print('open'); time.sleep(60)"
    process = Process([sys.executable, "-uc", source], tmp_path, os.environ)
    try:
        deadline = time.monotonic() + 60
        while not process.read(1):
            assert time.monotonic() < deadline
        with process.frozen() as writing:
            assert writing == [str(tmp_path / "model.pt")]
    finally:
        process.close()


def test_children_are_given_no_path_under_proc(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    stacks, reads = StackFile(), Reads()
    paths = [stacks.path, *InputGuard(reads=reads).share_with_children().values()]
    assert all(os.path.isfile(path) and not path.startswith("/proc") for path in paths)
    reads.close()
    assert not any(map(os.path.exists, paths[1:]))


def test_a_sync_reaches_the_drive(tmp_path, monkeypatch):
    import fcntl

    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: asked.append(command))
    with open(tmp_path / "file", "w") as file:
        platforms.fsync(file.fileno())
    assert asked == [51]
