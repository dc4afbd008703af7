"""Defines the errors that users see. Each names its cause, and is printed without a traceback."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from orchestrator.core.redaction import hide_passwords


class SweepError(Exception):
    """The sweep cannot go on."""


@dataclass(frozen=True)
class Problem:
    """One mistake in a spec, and the file and line at which it was written."""

    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class SpecError(SweepError):
    """The spec or the command is wrong, and nothing ran. `problems` lists every mistake found."""

    def __init__(self, problems: str | Iterable[Problem], place: object = "") -> None:
        """Take several problems, less any duplicates, or one message with the `place` in the spec that it is about."""
        if isinstance(problems, str):
            problems = [Problem(place=str(place), message=problems)]
        # A message may quote any line of a spec, and the Python API hands it on without a filter.
        hidden = (Problem(place=problem.place, message=hide_passwords(problem.message)) for problem in problems)
        self.problems = list(dict.fromkeys(hidden))
        super().__init__("\n".join(str(problem) for problem in self.problems))


class StoreError(SweepError):
    """The store cannot be read or written."""


class StoreDown(StoreError):
    """The store does not answer, or asks for patience. A later try may succeed."""


class StoreDamaged(StoreError):
    """A sweep's files are not as they were written."""

    def __init__(self, what: str, sweep: str) -> None:
        super().__init__(what, sweep)
        self.what = what
        self.sweep = sweep

    def __str__(self) -> str:
        command = f"sweep repair {shlex.quote(self.sweep)}"
        return f"The store is damaged: {self.what}. To go on with all that is whole: {command}"


class StartInterrupted(SweepError):
    """A signal has come while the cluster was starting, so nothing ran."""


class ClusterLost(SweepError):
    """Ray itself has failed under the sweep."""


class InputChanged(SweepError):
    """An input file changed during the run, so its content is no longer the one that the trials' ids were made from.

    With `undone`, the file was changed and then changed back.
    """

    def __init__(self, path: str, undone: bool = False) -> None:
        super().__init__(path, undone)
        self.path = path
        self.undone = undone

    def __str__(self) -> str:
        if self.undone:
            return f"{self.path} was written to while the trial ran, so what it read is unknown."
        return (
            f"{self.path} was changed or removed during the run, and the trials' ids name its old content. "
            "Undo that and run the same command to continue, or keep it and run the command for new trials."
        )


class TrialError(SweepError):
    """A trial cannot go on, for a reason that needs no traceback."""


class LostCheckpoint(TrialError):
    """The checkpoint to continue from is not whole."""


class Diverged(TrialError):
    """The trainer's loss is no longer finite."""


class MicroBatchTooLarge(TrialError):
    """The trainer ran out of device memory, and may fit with no more than `examples` in a micro batch."""

    def __init__(self, cause: str, examples: int) -> None:
        super().__init__(cause)
        self.examples = examples


class UnusableParam(TrialError):
    """The user's code asks for a param that the spec lacks or has in another type, so the whole sweep must stop."""


class NoObjective(TrialError):
    """A user's program ran to its end without giving the objective in any way that we read."""
