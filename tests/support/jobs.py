"""A Ray head with its dashboard and the jobs API on loopback, and `ray job submit` against it."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from orchestrator.cluster.embedded import EmbeddedCluster
from tests.support.project import PATIENCE, Finished

RAY = str(Path(sys.executable).with_name("ray"))


@dataclass
class JobHead:
    address: str  # for `sweep run --address`
    dashboard: str  # http://127.0.0.1:PORT
    session: Path  # Ray's session folder, with `logs` and `runtime_resources`
    env: dict  # what a client of this head needs

    def ray(self, *arguments, status=0):
        """Runs a `ray` command, such as `list tasks`, against this head."""
        ended = subprocess.run(
            [RAY, *map(str, arguments)], env=os.environ | self.env, capture_output=True, text=True, timeout=PATIENCE
        )
        return Finished(ended.returncode, ended.stdout, ended.stderr).expecting(status)

    def submit(self, folder, *arguments, name=None, wait=True, status=0):
        """Submits `sweep ARGUMENTS` with this working folder. The result's `out` holds the job's log."""
        options = ["--submission-id", name or uuid.uuid4().hex, "--working-dir", folder]
        if not wait:
            options.append("--no-wait")
        command = [sys.executable, "-m", "orchestrator", *arguments]
        return self.ray("job", "submit", *options, "--", *command, status=status)

    def api(self, path):
        """Gives the dashboard's JSON for a path such as /api/jobs/."""
        return json.loads(self.text(path))

    def text(self, path):
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        with urllib.request.urlopen(urllib.request.Request(self.dashboard + path, headers=headers)) as response:
            return response.read().decode()

    @property
    def working_folders(self):
        """Ray's copies of the folders that were submitted."""
        return [path for path in self.session.glob("runtime_resources/working_dir_files/*") if path.is_dir()]


@contextlib.contextmanager
def job_head(cpus=2):
    """Its jobs have this process's environment. Give them an absolute `store`, or it lies in the real home."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
    with mock.patch.dict(os.environ, token):
        embedded = EmbeddedCluster(dashboard=True, resources={"CPU": cpus, "GPU": 0})
    with contextlib.closing(embedded):
        info = embedded.wait()
        dashboard = f"http://{info['dashboard']}"
        yield JobHead(
            address=info["address"],
            dashboard=dashboard,
            session=Path(embedded.scratch, "r", "session_latest"),
            env={**token, "RAY_ADDRESS": info["address"], "RAY_API_SERVER_ADDRESS": dashboard},
        )
