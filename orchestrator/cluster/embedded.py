"""The cluster that `sweep run` starts when it is given none."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.core.errors import SweepError

# Read by Ray when it is imported.
USAGE_ENV = {"RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **USAGE_ENV}  # it keeps every address on loopback
LONGEST_TEMP = 22  # bytes. Ray's sockets lie 81 below it, and a socket's path holds 103 on macOS


def _private_folder() -> str:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    os.makedirs(parent, exist_ok=True)
    return tempfile.mkdtemp(prefix="sweep-", dir=parent if len(os.fsencode(parent)) <= LONGEST_TEMP else "/tmp")


class EmbeddedCluster:
    """A head in a process of its own, which ends when its pipe to us closes, also after a SIGKILL.

    It starts in the background, so that the caller's imports overlap with it.
    """

    def __init__(
        self,
        preload: Sequence[str] = (),
        dashboard: bool = False,
        resources: Mapping[str, float] | None = None,
        listen: str | None = None,
    ) -> None:
        """Other nodes can join at the address `listen`. Without one, all stays on loopback."""
        options: dict[str, Any] = {"preload": list(preload), "dashboard": dashboard, "resources": dict(resources or {})}
        options["listen"], variables = listen, USAGE_ENV if listen else LOOPBACK_ENV
        self.scratch = options["scratch"] = _private_folder()
        home = str(Path(__file__).parents[2])  # for a checkout that is not installed
        paths = [os.environ.get("PYTHONPATH"), None if home.endswith("-packages") else home]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.cluster.head", json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
            start_new_session=True,  # Ctrl-C is for the driver, which pauses the trials first
            text=True,
        )
        self._info: dict[str, Any] | None = None

    def wait(self) -> dict[str, Any]:
        """Block until the head is up, and give its `address` and `dashboard`."""
        if self._info is None:
            assert self._process.stdout is not None
            self._info = json.loads(self._process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in self._info:
            raise SweepError(f"The embedded Ray cluster did not start: {self._info['error']}")
        return self._info

    def close(self) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.close()
        self._process.wait()
        self._process.stdout.close()
        shutil.rmtree(self.scratch, ignore_errors=True)  # in case that it was killed
