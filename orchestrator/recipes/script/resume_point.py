"""Chooses the file or the folder that a script is given as `{trial.saved}`, to resume from."""

import re
from pathlib import Path

from orchestrator.recipes.capture.listing import Listing
from orchestrator.recipes.capture.taps.model_files import STEP_FOLDER

NUMBER = re.compile(r"\d+(?:\.\d+)?")
LATEST_NAME = re.compile(r"(?<![a-z])(last|latest)(?![a-z])")
# Files that show that their folder is one checkpoint: of transformers' Trainer, of Accelerate, and of torch's DCP.
FOLDER_MARKS = ("trainer_state.json", "random_states_0.pkl", ".metadata")


def newest_checkpoint(root: Path, weights: Listing) -> Path:
    """Return the latest checkpoint among the files of weights under `root`, or `root` itself if there are none.

    The files' times may be those of a download, so of names that differ only in their numbers the highest counts.
    """
    times: dict[Path, int] = {}
    for path, stamp in weights.items():
        checkpoint = _checkpoint_of(root, Path(path))
        times[checkpoint] = max(times.get(checkpoint, 0), stamp.modified_ns)
    if not times:
        return root

    whole_folders = [path for path in times if _is_marked(path)]  # a kill may have left a later one half written
    named_latest = [path for path in times if LATEST_NAME.search(path.name)]
    if named_latest and not whole_folders:
        return max(named_latest, key=lambda path: (_counts(root, path), times[path]))
    candidates = whole_folders or list(times)
    newest = max(candidates, key=times.__getitem__)
    series = [path for path in candidates if _without_numbers(path) == _without_numbers(newest)]
    return max(series, key=lambda path: (_counts(root, path), times[path]))


def _checkpoint_of(root: Path, file: Path) -> Path:
    """Return the checkpoint that a file is or belongs to. By default that is its entry at the top of `root`."""
    parts = file.relative_to(root).parts
    path = root
    for part in parts:
        if _is_marked(path):
            return path
        path = path / part
        if part.endswith(".ckpt"):  # Lightning's, which is a folder if it is sharded
            return path
    for depth, part in enumerate(parts[:-1], 1):
        if STEP_FOLDER.fullmatch(part):
            return root.joinpath(*parts[:depth])
    return file if LATEST_NAME.search(file.name) else root / parts[0]


def _is_marked(folder: Path) -> bool:
    # The Trainer also leaves its state at the top of its output folder, beside its checkpoints.
    has_mark = any((folder / mark).exists() for mark in FOLDER_MARKS)
    return has_mark and not any(STEP_FOLDER.fullmatch(entry.name) for entry in folder.iterdir() if entry.is_dir())


def _without_numbers(path: Path) -> str:
    return NUMBER.sub("", str(path))


def _counts(root: Path, path: Path) -> list[int]:
    """Return the whole numbers in a path, such as a version, an epoch and a step. A fraction is a metric."""
    return [int(number) for number in NUMBER.findall(str(path.relative_to(root))) if "." not in number]
