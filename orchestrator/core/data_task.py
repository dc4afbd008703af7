"""Defines what the driver hears about the preparation of data, from a trial or from a task that runs ahead of it."""

from dataclasses import dataclass, field

from orchestrator.core.messages import Failed, RunWarning


class DataProgress(RunWarning):
    """Says how far the data has been prepared. It is not stored, and is shown as a plain line."""


@dataclass
class DataOutcome:
    """How a task that prepares data has ended. With neither a fault nor an obstacle, it has succeeded."""

    entries: list[str] = field(default_factory=list)  # the keys of the cache entries that hold the data
    fault: Failed | None = None  # the data cannot be used, as the trial would find on any node
    obstacle: str = ""  # why the task could not do its work, which the trial still may
