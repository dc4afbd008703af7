"""A trial's folder and artifacts, inside a fork point, since the trunk goes on changing its own."""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from orchestrator.store.sweeps import BELONGINGS
from orchestrator.store.workspace import Workspace


def keep(workspace: Workspace, checkpoint: Path, first_rank: bool, without: Collection[Path] = ()) -> None:
    """By one rank on each node. Links are noted apart, since a bucket has none and one may lead to a data set."""
    folder, target, links = workspace.outputs, checkpoint / BELONGINGS, {}

    def left_out(parent: str, names: list[str]) -> list[str]:
        for path in (path for name in names if (path := Path(parent, name)).is_symlink()):
            goal = path.readlink()
            links[str(path.relative_to(folder))] = (
                os.path.relpath(goal, parent) if goal.is_relative_to(folder) else str(goal)
            )
        return [name for name in names if (path := Path(parent, name)) in without or path.is_symlink()]

    if any(path not in without for path in folder.iterdir()):
        shutil.copytree(folder, target / "outputs", ignore=left_out)
        folders = [str(path.relative_to(target / "outputs")) for path in (target / "outputs").rglob("*/")]
        (target / "outputs.json").write_text(json.dumps({"folders": folders, "links": links}))
    if first_rank and workspace.has_artifacts():
        workspace.drain()
        workspace.files.download(workspace.store.trial_folder(workspace.trial, "artifacts"), target / "artifacts")


def restore_outputs(checkpoint: Path, folder: Path) -> None:
    shutil.rmtree(folder)  # of an earlier attempt
    folder.mkdir()
    if (kept := checkpoint / BELONGINGS / "outputs").is_dir():
        shutil.copytree(kept, folder, dirs_exist_ok=True)
    if (listing := kept.with_suffix(".json")).exists():
        layout = json.loads(listing.read_text())
        for name in layout["folders"]:
            (folder / name).mkdir(parents=True, exist_ok=True)
        for name, goal in layout["links"].items():
            (folder / name).symlink_to(goal)


def artifacts(checkpoint: Path) -> list[Path]:
    return sorted((checkpoint / BELONGINGS).glob("artifacts/*"))
