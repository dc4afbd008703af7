"""The folder that a script saves into, and the copies of it that become the trial's checkpoints."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.trial import Trial

# A script runs ahead of the sweep, so a copy carries the reports that it had printed and that were not yet made.
UNREPORTED = ".unreported.json"
Listing = dict[str, tuple[int, int]]


class CheckpointFolder:
    """The ranks on one node share it, and the first of them looks after it."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.path = trial, trial.folder / "checkpoint"
        self.keeper = trial.world_size == 1 or os.environ.get("LOCAL_RANK", str(trial.rank)) == "0"
        self.copied: Listing = {}

    def restore(self, wait_for_all: Callable[[], object]) -> list[Any]:
        """Gives the unreported reports. With no checkpoint, whatever a crash left in the folder stays."""
        source = self.trial.checkpoint
        if source:
            self.clear()
        wait_for_all()
        self.path.mkdir(exist_ok=True)
        if source and self.keeper:
            ignore = shutil.ignore_patterns(UNREPORTED)
            shutil.copytree(source, self.path, ignore=ignore, dirs_exist_ok=True)
        wait_for_all()
        self.copied = self.listing() if source else {}
        own = (
            self.trial.assignment.source and self.trial.assignment.source[0] == self.trial.id
        )  # PBT starts from another's
        return (
            json.loads((source / UNREPORTED).read_text()) if source and own and (source / UNREPORTED).exists() else []
        )

    def listing(self) -> Listing:
        found = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                with contextlib.suppress(OSError):  # renamed meanwhile
                    status = os.stat(path := os.path.join(folder, name))
                    found[path] = status.st_size, status.st_mtime_ns
        return found

    def holds(self, files: list[str]) -> bool:
        return any(Path(file).is_relative_to(self.path.resolve()) for file in files)

    def copy(self, target: Path, unreported: list[Any]) -> None:
        self.copied = self.listing()
        if self.keeper and self.copied:
            shutil.copytree(self.path, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)
        if unreported:
            (target / UNREPORTED).write_text(json.dumps(unreported))

    def clear(self) -> None:
        if self.keeper:
            shutil.rmtree(self.path, ignore_errors=True)
