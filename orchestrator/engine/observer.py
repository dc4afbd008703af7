from typing import Self

from orchestrator.core.history import TrialRecord
from orchestrator.search.planner import Planner


class Observer:
    """Hears how a sweep goes. This one says nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def watch(self, planner: Planner) -> None:
        """The sweep is about to run."""

    def say(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        self.say(f"Warning: {message}")

    def reported(self, trial: TrialRecord) -> None:
        pass

    def ended(self, trial: TrialRecord) -> None:
        """The trial has left its slot, which includes a pause."""

    def tick(self, slots: int) -> None:
        """Called several times a second, while the history does not change."""
