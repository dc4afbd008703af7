"""Copies a trial's folder and artifacts into a fork point, since the parent goes on changing its own.

A fork point is a checkpoint from which other trials start, and the parent is the trial that wrote it.
"""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from orchestrator.store.sweeps import OUTPUT_SNAPSHOT
from orchestrator.store.workspace import Workspace


def save(workspace: Workspace, checkpoint: Path, with_artifacts: bool, without: Collection[Path] = ()) -> None:
    """Copy the trial's outputs into a checkpoint, apart from the paths in `without`.

    One rank on each node calls this.
    """
    snapshot = checkpoint / OUTPUT_SNAPSHOT
    if any(path not in without for path in workspace.outputs.iterdir()):
        _copy_outputs(workspace.outputs, snapshot, without)
    if with_artifacts and workspace.has_artifacts():
        workspace.drain()
        stored_artifacts = workspace.store.trial_folder(workspace.trial, "artifacts")
        workspace.files.download(stored_artifacts, snapshot / "artifacts")


def _copy_outputs(outputs: Path, snapshot: Path, without: Collection[Path]) -> None:
    """Copy the files, and list the folders and symbolic links in outputs.json.

    A bucket can hold neither an empty folder nor a link, and a link may lead to a whole data set.
    """
    links: dict[str, str] = {}

    def note_links_and_skip(parent: str, names: list[str]) -> list[str]:
        skipped = []
        for name in names:
            path = Path(parent, name)
            if path.is_symlink():
                target = path.readlink()
                is_inside = target.is_relative_to(outputs)
                links[str(path.relative_to(outputs))] = os.path.relpath(target, parent) if is_inside else str(target)
            if path.is_symlink() or path in without:
                skipped.append(name)
        return skipped

    copy = snapshot / "outputs"
    shutil.copytree(outputs, copy, ignore=note_links_and_skip)
    folders = [str(path.relative_to(copy)) for path in copy.rglob("*/")]
    (snapshot / "outputs.json").write_text(json.dumps({"folders": folders, "links": links}))


def restore_outputs(checkpoint: Path, outputs: Path) -> None:
    """Replace whatever an earlier attempt left in the trial's folder by the outputs that a fork point holds."""
    shutil.rmtree(outputs)
    outputs.mkdir()
    snapshot = checkpoint / OUTPUT_SNAPSHOT
    if (snapshot / "outputs").is_dir():
        shutil.copytree(snapshot / "outputs", outputs, dirs_exist_ok=True)
    if (snapshot / "outputs.json").exists():
        layout = json.loads((snapshot / "outputs.json").read_text())
        for name in layout["folders"]:
            (outputs / name).mkdir(parents=True, exist_ok=True)
        for name, target in layout["links"].items():
            (outputs / name).symlink_to(target)


def artifacts(checkpoint: Path) -> list[Path]:
    """Return the artifacts that a fork point holds."""
    return sorted((checkpoint / OUTPUT_SNAPSHOT).glob("artifacts/*"))
