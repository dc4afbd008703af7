"""What the follower needs of a tracker, in types that belong to none."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

Status = Literal["RUNNING", "SCHEDULED", "FINISHED", "FAILED", "KILLED"]
Say = Callable[..., None]  # news for the driver, which waits at its end for as long as there is progress
NAME = "sweep.run_name"  # as a tag, it renames the run


class Refused(Exception):
    """The tracker is up, and did not take what was meant for one run."""


@dataclass
class Job:
    """What the writer's process is asked to do."""

    store: str
    name: str
    uri: str
    stamp: str  # names the settings, so that a change of them is noticed
    experiment: str
    tags: dict[str, str]
    max_points: int | None = None
    attach: list[str] = field(default_factory=list)  # files for the sweep's own run
    tracker: str = "mlflow"


class Point(NamedTuple):
    key: str
    value: float
    time: int  # in milliseconds
    step: int


@dataclass
class TrackedRun:
    id: str
    artifacts: str  # their address
    synced: dict[str, Any] = field(default_factory=dict)  # the follower's note, which the tracker keeps for it


class Adapter(Protocol):
    name: str
    keeps_files: bool

    def open(self, uid: str, started: float) -> dict[str, TrackedRun]:
        """The sweep's runs by trial id, with `.N` after its Nth refresh, and under "" its own, made if need be.

        That one's `synced` has the `store` and the `host` that it was last written from.
        """

    def last_step(self, run: TrackedRun, metric: str) -> int:
        """As `open` found it, or -1."""

    def create(self, trial: str, started: float, name: str) -> TrackedRun: ...

    def write(self, run: TrackedRun, points: list[Point], params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """Also stores `run.synced`, never before the rest. A tag that is None is left out."""

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None: ...

    def put(self, run: TrackedRun, source: Path, checkpoint: str | None = None) -> None:
        """A file or folder under its own name, or a checkpoint, whose files never change, under that path."""

    def put_text(self, run: TrackedRun, name: str, text: str) -> None: ...

    def delete(self, run: TrackedRun, path: str) -> None: ...

    def discard(self, run: TrackedRun) -> None:
        """`open` no longer gives it."""

    def show_table(self, axes: list[str], metrics: list[str], ascending: bool) -> None:
        """Save a view of the runs that are tagged `sweep.ranked`, with these columns, sorted by the first metric."""

    def erase(self) -> None:
        """Remove every run of the sweep that is open, the discarded ones too, and free their space."""

    def flush(self) -> None:
        """At the end of each pass."""

    def close(self) -> None:
        """Afterwards the tracker has it all."""

    def place(self) -> dict[str, str]:
        """Where the runs are."""
