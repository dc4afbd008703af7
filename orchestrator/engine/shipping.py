"""Gets the user's files to workers on other nodes, through the store's cache."""

import functools
import glob
import os
from pathlib import Path
from typing import Any

from orchestrator.core.errors import TrialError
from orchestrator.core.usercode import import_root
from orchestrator.core.values import digest
from orchestrator.engine.assignment import Assignment
from orchestrator.spec.inputs import Input
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.cache import SharedCache
from orchestrator.store.digests import Digests, machine_cache, visible_files
from orchestrator.store.files import open_files

MOST_CODE = 50 * 2**20
NOT_CODE = ("site-packages", "node_modules", "__pycache__")


def _code_files(root: Path) -> dict[str, Path]:
    files, size = {}, 0
    for folder, folders, names in os.walk(root):
        folders[:] = [] if "pyvenv.cfg" in names else [x for x in folders if x[0] != "." and x not in NOT_CODE]
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            if path.is_file() and (size := size + path.stat().st_size) <= MOST_CODE:
                files[path.relative_to(root).as_posix()] = path
    return files


class Shipper:
    """The driver's side. A Python file travels with the modules around it, and with what `code` matches."""

    def __init__(self, cache: SharedCache) -> None:
        self.cache = cache
        self._sent: dict[Input, tuple[str, str]] = {}

    def ship(self, trial: TrialSpec) -> dict[str, tuple[str, str]]:
        """For each local input, its cache entry and its name there."""
        inputs = {key: found for key, found in trial.inputs.items() if found.location.startswith("/")}
        for found in inputs.values():
            if found not in self._sent:
                self._sent[found] = self._send(found, getattr(trial.config, "code", []))
        return {key: self._sent[found] for key, found in inputs.items()}

    def _send(self, found: Input, patterns: list[str]) -> tuple[str, str]:
        path = Path(found.location)
        files = (
            {f"{path.name}/{x}": file for x, file in visible_files(path).items()}
            if path.is_dir()
            else {path.name: path}
        )
        key, name = f"input-{digest([found.content, path.name], 32)}", path.name
        if path.suffix == ".py":
            root = import_root(path)
            name = path.relative_to(root).as_posix()
            matched = (Path(os.path.abspath(x)) for pattern in patterns for x in glob.glob(pattern, recursive=True))
            files = _code_files(root) | {name: path}
            files |= {x.relative_to(root).as_posix(): x for x in matched if x.is_file() and x.is_relative_to(root)}
            key = f"code-{digest({inner: Digests().of(str(file)) for inner, file in files.items()}, 32)}"
        if not self.cache.has(key):
            self.cache.publish(key, files)
        return key, name


@functools.cache
def _matches(location: str, content: str) -> bool:
    digests = Digests()
    found = digests.exists(location) and digests.of(location) == content
    digests.remember()
    return found


def _from_s3(found: Input) -> Path:
    from orchestrator.store.s3 import S3Files

    source, name = S3Files(found.location), found.location.rstrip("/").rpartition("/")[2]

    def download(folder: Path) -> None:
        source.fetch("", folder / name) if "" in source.etags() else source.download("", folder / name)

    return (
        SharedCache(open_files(str(machine_cache()))).entry(f"s3-{digest([found.content, name], 32)}", download) / name
    )


def localize(assignment: Assignment, cache: SharedCache) -> dict[str, Any]:
    """The worker's side: the configuration, with each path leading to the content that the trial's id names."""
    moves = {}
    for key, found in assignment.inputs.items():
        if found.location.startswith("s3://"):
            moves[found.location] = str(_from_s3(found))
        elif found.location and not _matches(found.location, found.content):
            entry, name = assignment.shipped.get(key, ("", ""))
            if not entry or not (folder := cache.find(entry)):
                raise TrialError(
                    f"{found.location} has changed or gone since the sweep started. Run the command again."
                )
            moves[found.location] = str(folder / name)

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "params" else move(item) for key, item in value.items()}
        if isinstance(value, list):
            return [move(item) for item in value]
        if isinstance(value, str):
            file, _, name = value.rpartition(":")
            return moves.get(value) or (f"{moves[file]}:{name}" if file in moves else value)
        return value

    return move(assignment.config) if moves else assignment.config
