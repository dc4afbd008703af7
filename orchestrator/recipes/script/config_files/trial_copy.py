"""Gives a trial its own copy of the config file, and keeps the file in the store for an export.

A config file may name others by a path from its own folder, as with `_base_: ../base.yaml`. So the copy lies in a
stand-in for that folder, in which every other entry is a link to the real one. The folders above it are made alike.
"""

import contextlib
import os
import re
from pathlib import Path

from orchestrator.core.redaction import Redactor
from orchestrator.core.usercode import CONFIG_KEY, LINKED_FOLDERS
from orchestrator.recipes.script.config_files import config_file
from orchestrator.recipes.script.config_files.config_file import FORMAT_BY_SUFFIX, ConfigFile, suffix_of
from orchestrator.trial.trial import Trial

MAX_LINKS_PER_FOLDER = 2_000
STEPS_UP = re.compile(r"(?:\.\./)+")


def original(path: str, trial: Trial) -> ConfigFile:
    """Return the config file as it was when the trial's id was computed, which this node need not have."""
    return config_file.among(trial.context.task.files, path) or config_file.parse(path, Path(path).read_bytes())


def location(path: str, scratch: Path) -> Path:
    """Return where the trial's copy of the config file at `path` lies."""
    return scratch / LINKED_FOLDERS / path.lstrip("/")


def write(path: str, text: str, trial: Trial, working_folder: Path, scratch: Path) -> None:
    """Write the text as the trial's copy of the config file at `path`."""
    top = _highest_folder(Path(path).parent, working_folder, text)
    folders = _LinkedFolders(scratch / LINKED_FOLDERS, top)
    for listed_path, data in trial.context.inputs.copy.items():  # a node may lack the files that `code` lists
        is_missing = not listed_path.endswith(".py") and not os.path.exists(listed_path)
        if is_missing:
            folders.put(Path(listed_path), data)
    folders.put(Path(path), text.encode(errors="backslashreplace"))


def keep_in_store(file: ConfigFile, trial: Trial) -> None:
    """Store the config file among the trial's files, without its params and its secrets."""
    text = file.without_secrets(Redactor(trial.context.secrets))
    if text is not None:
        store = trial.context.workspace.store
        store.files.write(store.trial_folder(trial.id, CONFIG_KEY, file.name), text.encode())


def _highest_folder(config_folder: Path, working_folder: Path, text: str) -> Path:
    """Return the highest folder that a config file is likely to refer to: the project's, or where its `../` lead."""
    steps_up = max((match.count("/") for match in STEPS_UP.findall(text)), default=0)
    reached = os.path.normpath(config_folder / ("../" * steps_up))
    return Path(os.path.commonpath([reached, working_folder]))


class _LinkedFolders:
    """A tree of stand-ins for real folders, in which each has its whole real path beneath `root`."""

    def __init__(self, root: Path, top: Path) -> None:
        """The stand-ins for `top` and for the folders beneath it get links. Those above it stay empty."""
        self._root = root
        self._top = top

    def put(self, path: Path, data: bytes) -> None:
        """Write a file in place of the link to `path`. Nothing is written through a link."""
        for folder in reversed(path.parents):
            self._make_stand_in(folder)
        file = self._stand_in(path)
        file.unlink(missing_ok=True)
        file.write_bytes(data)

    def _stand_in(self, path: Path) -> Path:
        return self._root / path.relative_to(path.anchor)

    def _make_stand_in(self, folder: Path) -> None:
        stand_in = self._stand_in(folder)
        if stand_in.is_symlink():
            stand_in.unlink()
        if stand_in.exists():
            return
        stand_in.mkdir()
        if folder.is_relative_to(self._top):
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                for entry in sorted(listing, key=_likely_references_first)[:MAX_LINKS_PER_FOLDER]:
                    os.symlink(entry.path, stand_in / entry.name)


def _likely_references_first(entry: os.DirEntry[str]) -> tuple[bool, bool]:
    return suffix_of(entry.name) not in FORMAT_BY_SUFFIX, not entry.is_dir()
