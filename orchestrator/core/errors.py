"""The errors that users see. Each names its cause, and is printed without a traceback."""

from collections.abc import Iterable
from dataclasses import dataclass
from shlex import quote


class SweepError(Exception):
    """The sweep cannot go on."""


@dataclass(frozen=True)
class Problem:
    """One mistake, and where it was written."""

    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class SpecError(SweepError):
    """The spec or the command is wrong, and nothing ran. `problems` lists every mistake found."""

    def __init__(self, problems: str | Iterable[Problem], place: object = "") -> None:
        found = [Problem(str(place), problems)] if isinstance(problems, str) else problems
        self.problems = list(dict.fromkeys(found))
        super().__init__("\n".join(map(str, self.problems)))


class StoreError(SweepError):
    """The store cannot be read or written."""


class StoreDown(StoreError):
    """The store does not answer, or asks for patience. A later try may succeed."""


class Damaged(StoreError):
    """A sweep's files are not as they were written."""

    def __init__(self, what: str, sweep: str) -> None:
        super().__init__(what, sweep)
        self.what, self.sweep = what, sweep

    def __str__(self) -> str:
        return f"The store is damaged: {self.what}. To go on with all that is whole: sweep repair {quote(self.sweep)}"


class ClusterLost(SweepError):
    """Ray itself has failed under the sweep."""


class InputChanged(SweepError):
    """A file is no longer what the trials' ids name, or was not for a while."""

    def __init__(self, path: str, undone: bool = False) -> None:
        super().__init__(path, undone)
        self.path, self.undone = path, undone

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
    """A built-in recipe's loss is no longer finite."""


class PassTooLarge(TrialError):
    """A built-in recipe ran out of device memory, and may fit with no more than `examples` in a pass."""

    def __init__(self, cause: str, examples: int) -> None:
        super().__init__(cause)
        self.examples = examples


class NoObjective(TrialError):
    """A user's program ran to its end, and no source had the objective."""
