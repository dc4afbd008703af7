"""A trial's part in saving where other trials leave it. Only rank 0's view counts."""

from orchestrator.core.messages import Assignment, ForkPoint
from orchestrator.trial.link import Link


class Forks:
    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._link, self._where = link, assignment.shares
        self.asked, self._served = set(assignment.forks), set[int]()
        self._offered_at = assignment.step
        self.logs = 0  # of this attempt
        self.is_whole = True  # false once something acts on the trial that its checkpoints lack
        self.serving: list[int] | None = None  # while a checkpoint is written for other trials

    def due(self, step: int, at_report: bool) -> list[int]:
        """The forks for which this is the last chance to save. The user's code is taken to offer that evenly."""
        if self._where != ("reports" if at_report else "steps"):
            return []
        gap, self._offered_at = max(step - self._offered_at, 1) if at_report else 1, step
        found = sorted(x for x in (self.asked | self._link.forks()) - self._served if step <= x < step + gap)
        self._served.update(found)
        return found

    def point(self, name: str, step: int, at_report: bool, has_files: bool) -> ForkPoint:
        """Only a save for other trials holds the trial's own files too.

        A heartbeat's step need not be the one that the user's code resumes after, so only its reports are open.
        """
        is_open = (at_report or self._where == "steps") and (self.serving is not None or not has_files)
        needs = step + (at_report and self._where == "steps")
        return ForkPoint(name, needs, is_open and self.is_whole, self.serving or [], self.logs)
