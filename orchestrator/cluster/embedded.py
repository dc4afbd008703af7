"""Starts the embedded cluster: a Ray head of our own, which `sweep run` uses when it is given no address."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import psutil

from orchestrator.core.errors import StartInterrupted, SweepError

# Ray reads these when it is imported.
USAGE_ENV = {"RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **USAGE_ENV}  # this keeps every address on loopback
MAX_TEMP_PATH_BYTES = 22  # the paths of Ray's sockets are 81 bytes longer, and macOS allows them 103
START_TIMEOUT = 600  # seconds. Python starts slowly on a busy machine, or from a network disk
PATIENT_ENV = {  # Ray's own limits on the steps of its start, which are 30 to 60 s
    "RAY_gcs_server_port_wait_time_s": str(START_TIMEOUT),
    "RAY_agent_register_timeout_ms": str(START_TIMEOUT * 1000),
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(START_TIMEOUT),
}
START_CHECK_EVERY = 0.25  # seconds
VITAL_PROGRAMS = ("gcs_server", "raylet")
SHOWN_ERROR_LINES = 3  # a stack follows the cause


class HeadOptions(TypedDict):
    """What the head's process is started with."""

    preload: list[str]  # the modules that it imports once, for all its workers
    dashboard: bool
    resources: dict[str, float]  # in place of those that Ray would detect
    listen: str | None  # the address at which other nodes can join. Without one, all stays on loopback
    scratch: str  # a private folder, which it removes at its end


class HeadInfo(TypedDict):
    """Where a running head can be reached."""

    address: str
    dashboard: str | None


class EmbeddedCluster:
    """A Ray head in a process of its own, which ends when its pipe from this process closes, even after a SIGKILL.

    It starts in the background, so that the caller's imports overlap with it. HeadOptions explains the arguments.
    """

    def __init__(
        self,
        preload: Sequence[str] = (),
        dashboard: bool = False,
        resources: Mapping[str, float] | None = None,
        listen: str | None = None,
    ) -> None:
        self.scratch = _make_private_folder()
        options = HeadOptions(
            preload=list(preload),
            dashboard=dashboard,
            resources=dict(resources or {}),
            listen=listen,
            scratch=self.scratch,
        )
        ray_variables = USAGE_ENV if listen else LOOPBACK_ENV
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.cluster.head", json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **ray_variables, "PYTHONPATH": _python_path()},
            start_new_session=True,  # Ctrl-C is for the driver, which pauses the trials first
            text=True,
        )
        self._reply: str | None = None

    def wait(self, is_interrupted: Callable[[], bool] = lambda: False) -> HeadInfo:
        """Block until the head is up, and return where it can be reached.

        Raises StartInterrupted as soon as `is_interrupted` says so, and SweepError if the head does not start.
        """
        if self._reply is None:
            self._reply = self._read_reply(is_interrupted)
        reply = json.loads(self._reply) if self._reply else {"error": "its process ended"}
        if "error" in reply:
            raise SweepError(f"The embedded Ray cluster did not start: {reply['error']}")
        return HeadInfo(address=reply["address"], dashboard=reply["dashboard"])

    def _read_reply(self, is_interrupted: Callable[[], bool]) -> str:
        """Return the head's one line, or an empty text if it has died. Raise an error if the start cannot end well."""
        assert self._process.stdout is not None
        deadline = time.monotonic() + START_TIMEOUT
        while True:
            readable, _, _ = select.select([self._process.stdout], [], [], START_CHECK_EVERY)
            if is_interrupted():  # asked first, since Slurm's signal ends the head's processes too
                raise StartInterrupted("Interrupted while the embedded Ray cluster was starting.")
            dead_program = self._dead_program()
            if dead_program:
                errors = self._first_errors(dead_program)
                raise SweepError(f"The embedded Ray cluster did not start: its {dead_program} ended.{errors}")
            if readable:
                return self._process.stdout.readline()
            if time.monotonic() > deadline:
                raise SweepError(
                    f"The embedded Ray cluster did not start within {START_TIMEOUT} s. The machine is overloaded, or "
                    "Python's disk is very slow. The same command continues."
                )

    def _dead_program(self) -> str | None:
        """Return the name of one of Ray's vital programs that has ended, or None. Ray would go on waiting for it."""
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                if process.status() == psutil.STATUS_ZOMBIE and process.name() in VITAL_PROGRAMS:
                    return str(process.name())
        return None

    def _first_errors(self, program: str) -> str:
        """Return the first lines of what a program has said on standard error, each after a line break."""
        files = Path(self.scratch).glob(f"*/session_latest/logs/{program}.err")
        lines = [line for file in files for line in file.read_text(errors="replace").splitlines()]
        return "".join(f"\n{line}" for line in lines[:SHOWN_ERROR_LINES])

    def close(self) -> None:
        """End the cluster, and wait until all its processes are gone."""
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.close()
        self._process.wait()
        self._process.stdout.close()
        shutil.rmtree(self.scratch, ignore_errors=True)  # the head does this too, unless it was killed


def _make_private_folder() -> str:
    """Create a temporary folder whose path is short enough for Ray's sockets."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    os.makedirs(parent, exist_ok=True)
    if len(os.fsencode(parent)) > MAX_TEMP_PATH_BYTES:
        parent = "/tmp"
    return tempfile.mkdtemp(prefix="sweep-", dir=parent)


def _python_path() -> str:
    """Return the head's PYTHONPATH: this process's, and the folder above this package unless that is site-packages.

    A package outside site-packages is a checkout, which may not be installed.
    """
    entries = [os.environ.get("PYTHONPATH", "")]
    package_parent = str(Path(__file__).parents[2])
    if not package_parent.endswith("-packages"):
        entries.append(package_parent)
    return os.pathsep.join(entry for entry in entries if entry)
