"""Finds what `train.load.path` holds: a checkpoint to resume from, or exported weights. Nothing here imports torch."""

import json
from pathlib import Path
from typing import Any

from orchestrator.core.errors import TrialError

MANIFEST = "trainer.json"  # it is written last, so a folder that has it is complete


def is_checkpoint(folder: Path) -> bool:
    """Tell whether a folder holds a complete checkpoint to resume from, as opposed to exported weights."""
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the contents of a checkpoint's `trainer.json`."""
    return read_settings(folder / MANIFEST)


def read_settings(path: Path) -> dict[str, Any]:
    """Return the mapping in a JSON file that was saved with some weights. Raises TrialError if there is none."""
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TrialError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise TrialError(f"{path} must hold a JSON object.")
    return settings


def find_latest(path: Path) -> Path | None:
    """Return the complete checkpoint with the highest step in `path`, in its subfolders or in its `checkpoints/`.

    Hidden subfolders do not count. Without a checkpoint, return `path` if it holds exported weights, and else None.
    """
    folders = [manifest.parent for prefix in ("", "*/", "checkpoints/*/") for manifest in path.glob(prefix + MANIFEST)]
    visible_folders = [folder for folder in folders if folder == path or not folder.name.startswith(".")]
    if visible_folders:
        return max(visible_folders, key=lambda folder: read_manifest(folder)["position"]["step"])
    return path if any(path.glob("*.safetensors")) else None


def describe_absence(path: Path) -> str:
    """Return a sentence on why there is nothing to load at a path, for which `find_latest` has found nothing."""
    if not path.exists():
        return f"{path} does not exist."
    if path.is_file():
        return f"{path} is a file, and not the folder of a checkpoint."
    pickles = sorted(file.name for pattern in ("*.bin", "*.pt", "*.pth", "*.ckpt") for file in path.glob(pattern))
    if pickles:
        return f"{path} holds {pickles[0]}, but weights must be in safetensors files."
    return f"{path} holds no complete checkpoint, and no safetensors file."
