"""A user's folder, and the `sweep` command run in it."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.spec.writing import to_yaml
from tests.support import forks

PATIENCE = 500  # seconds for one command


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


@dataclass
class Finished:
    status: int
    out: str
    err: str

    def expecting(self, status):
        assert status is None or self.status == status, f"exit status {self.status}\n{self.out}\n{self.err}"
        return self

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse)

    @property
    def trials(self):
        return self.json["trials"]

    def by(self, key):
        return {trial["params"][key]: trial for trial in self.trials}


@dataclass
class Project:
    folder: Path
    env: dict = field(default_factory=dict)
    children: list = field(default_factory=list)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content) if isinstance(content, str) else to_yaml(content), encoding="utf-8")
        return path

    def function(self, source, **spec):
        """Writes train.py and sweep.yaml. MLflow is off unless the spec says otherwise."""
        self.write("train.py", source)
        base = {"recipe": "function", "function": "train.py:main", "objective": {"minimize": "loss"}, "tracking": False}
        return self.write("sweep.yaml", {**base, **spec})

    def start(self, *arguments, prefix=(), **options):
        command = [*prefix, sys.executable, "-m", "orchestrator", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        self.children.append(
            subprocess.Popen(command, cwd=self.folder, env={**os.environ, **self.env}, **pipes, **options)
        )
        return self.children[-1]

    def finish(self, child, status=0, stdin=None):
        out, err = child.communicate(stdin, timeout=PATIENCE)
        return Finished(child.returncode, out, err).expecting(status)

    def sweep(self, *arguments, status=0, stdin=None, **options):
        plain = not options and stdin is None and self.env.keys() == {"RAY_ADDRESS"}
        if plain and arguments[0] == "run":  # other variables may be ones that Python or Ray reads at its start
            ended = forks.sweep([*map(str, arguments)], self.folder, os.environ | self.env, PATIENCE)
            return Finished(*ended).expecting(status)
        return self.finish(self.start(*arguments, stdin=subprocess.PIPE, **options), status, stdin)

    def run(self, *overrides, status=0):
        return self.sweep("run", "sweep.yaml", "--json", *overrides, status=status)

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def close(self):
        for child in self.children:
            child.kill()
            child.wait()
