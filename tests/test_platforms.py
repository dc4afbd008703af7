"""macOS and Windows, as far as a Linux machine can play them."""

import collections
import os
import platform
import subprocess
import sys
import time
import tomllib
from types import SimpleNamespace

import psutil
import pytest
from packaging.specifiers import SpecifierSet

from orchestrator.core import platforms, requirements
from orchestrator.recipes.script.process import Process
from orchestrator.trial.inputs import InputGuard
from orchestrator.trial.reads import Reads
from orchestrator.worker.stacks import StackFile
from tests.support.servers import ROOT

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


@pytest.mark.parametrize(
    ("python", "system", "facts", "said"),
    [
        ("3.10.9", "linux", ("glibc", "2.36"), "Python 3.11 to 3.14"),
        ("3.11.2", "linux", ("glibc", "2.28"), ""),
        ("3.14.7", "darwin", ("14.0", (), "arm64"), ""),
        ("3.15.0", "linux", ("glibc", "2.36"), "make PYTHON=python3.14"),
        ("3.12.0", "linux", ("glibc", "2.17"), "has glibc 2.17"),
        ("3.12.0", "linux", ("", ""), "another C library"),
        ("3.12.0", "darwin", ("13.6.1", (), "arm64"), "This is macOS 13.6.1"),
        ("3.12.0", "darwin", ("15.1", (), "x86_64"), "Apple silicon"),
    ],
)
def test_make_install_and_pip_refuse_what_has_no_wheels(monkeypatch, python, system, facts, said):
    version = tuple(map(int, python.split(".")))
    monkeypatch.setattr(requirements, "sys", SimpleNamespace(version_info=version, platform=system))
    monkeypatch.setattr(platform, "libc_ver" if system == "linux" else "mac_ver", lambda: facts)
    assert said in requirements.obstacle() and bool(requirements.obstacle()) == bool(said)
    allowed = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    assert (python in allowed) == ("sweep needs Python" not in requirements.obstacle())
