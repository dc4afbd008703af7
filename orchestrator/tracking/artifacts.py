"""Puts files among a run's artifacts."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path

from orchestrator.store.files import Files


class Artifacts:
    """By address and not by the run's id, since a sink may not have written the run yet."""

    def __init__(self, address: str, tracking_uri: str, timed: Callable[..., Any]) -> None:
        self.address, self.tracking_uri, self.timed = address, tracking_uri, timed
        self.folder = Path(local_file_uri_to_path(address)) if address.startswith(("file:", "/")) else None

    def _call(self, method: str, *arguments: str | None) -> None:
        self.timed(getattr(get_artifact_repository(self.address, self.tracking_uri), method), *arguments)

    def put(self, source: Path) -> None:
        """A file or a folder, under its own name."""
        if source.is_dir():
            self._call("log_artifacts", str(source), source.name)
        else:
            self._call("log_artifact", str(source))

    def put_checkpoint(self, source: Path, path: str) -> None:
        """Its files never change, so they can be linked."""
        if self.folder:
            shutil.rmtree(self.folder / path, ignore_errors=True)
            shutil.copytree(source, self.folder / path, copy_function=_link_or_copy)
        else:
            self._call("log_artifacts", str(source), path)

    def put_text(self, name: str, text: str) -> None:
        data = text.encode(errors="replace")
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, name).write_bytes(data)
                self.put(Path(scratch, name))

    def delete(self, path: str) -> None:
        self._call("delete_artifacts", path)


@contextlib.contextmanager
def local_folder(files: Files, folder: str) -> Iterator[Path]:
    if path := files.local(folder):
        yield path
    else:
        with tempfile.TemporaryDirectory() as scratch:
            files.download(folder, Path(scratch))
            yield Path(scratch)


def _link_or_copy(source: str, target: str) -> None:
    """On one disk, MLflow's copy of a checkpoint takes no space."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
