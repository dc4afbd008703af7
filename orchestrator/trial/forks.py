"""A trial's part in saving where other trials leave it. Only rank 0's view counts."""

import shutil
from collections.abc import Collection
from pathlib import Path

from orchestrator.core.messages import Assignment, ForkPoint
from orchestrator.store.sweeps import TRIAL_FOLDER
from orchestrator.trial.link import Link


class Forks:
    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._link, self._where = link, assignment.shares
        self.asked, self._served = set(assignment.forks), set[int]()
        self._offered_at = assignment.step
        self.logs, self.artifacts = 0, dict[str, None]()  # of this attempt
        self.serving: list[int] | None = None  # while a checkpoint is written for other trials

    def due(self, step: int, at_report: bool) -> list[int]:
        """The forks for which this is the last chance to save. The user's code is taken to offer that evenly."""
        if self._where != ("reports" if at_report else "steps"):
            return []
        gap, self._offered_at = max(step - self._offered_at, 1) if at_report else 1, step
        found = sorted(x for x in (self.asked | self._link.forks()) - self._served if step <= x < step + gap)
        self._served.update(found)
        return found

    def point(self, name: str, step: int, at_report: bool, has_outputs: bool) -> ForkPoint:
        """A heartbeat's step need not be the one that the user's code resumes after, so only its reports are open."""
        is_open = (at_report or self._where == "steps") and (self.serving is not None or not has_outputs)
        needs = step + (at_report and self._where == "steps")
        return ForkPoint(name, needs, is_open, self.serving or [], self.logs, list(self.artifacts))


def keep_outputs(folder: Path, checkpoint: Path, without: Collection[Path] = ()) -> None:
    """The trial goes on writing to its folder, and a branch must find that as it was at the fork."""
    if any(path not in without for path in folder.iterdir()):

        def left_out(parent: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(parent, name) in without]

        shutil.copytree(folder, checkpoint / TRIAL_FOLDER, ignore=left_out, ignore_dangling_symlinks=True)
