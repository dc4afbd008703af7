"""Defines what the follower needs of a tracker, in types that belong to no tracker.

The writer is the process that serves one tracker. In it, the follower works out what is new in the store, one pass at a
time, and an Adapter writes that. The sweep has a parent run in the tracker, and each trial has a run of its own. To
refresh a trial is to run it again after its code has changed, and its old results then move to an archived sweep.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypedDict, Unpack

from orchestrator.tracking.models import Models

Status = Literal["RUNNING", "SCHEDULED", "FINISHED", "FAILED", "KILLED"]
Tags = Mapping[str, str | None]  # a tag that is None is left out

PARENT_KEY = ""  # the key of the sweep's own run. For a trial's, see `tracked_sweep.run_key`
RUN_NAME_TAG = "sweep.run_name"  # writing this tag renames the run
DESCRIPTION_TAG = "sweep.description"  # writing this tag sets the run's description


class News(TypedDict, total=False):
    """A message from the writer to the driver.

    After the sweep has ended, the driver waits for the writer for as long as there is progress. Any message without
    `error`, even an empty one, counts as progress unless `quick` is false.
    """

    imported: bool  # the writer has started
    quick: bool  # the tracker has answered a call quickly
    allow: float  # the next step may take this many seconds longer than usual
    backlog: int  # a pass has ended, and about this many logged values are still to go
    last: bool  # that pass began after the driver had asked the writer to finish
    page: str  # the sweep's table exists, and this follows the server's address in the link to it
    refused: str  # the tracker has refused something, described as "WHAT: WHY"
    undeleted: str  # why the tracker could not delete weights
    error: str  # a pass has failed
    done: bool  # the writer ends. True if the tracker has everything


class SendNews(Protocol):
    """Sends one message to the driver."""

    def __call__(self, **news: Unpack[News]) -> None: ...


def ignore_news(**news: Unpack[News]) -> None:
    """Drop a message. This serves an adapter that is used outside a writer's process."""


class Refused(Exception):
    """The tracker is up, and did not take what was meant for one run."""


class RunGone(Exception):
    """Somebody has deleted a run in the tracker. The adapter has forgotten it, so a new follower writes it anew."""


@dataclass
class Job:
    """What the writer's process is asked to do."""

    store: str  # the store's location
    name: str  # the sweep's name
    uri: str  # the tracker's address
    experiment: str
    stamp: str = ""  # a digest of the settings, so that a change of them is noticed
    tags: dict[str, str] = field(default_factory=dict)
    max_points: int | None = None
    attach: list[str] = field(default_factory=list)  # files for the parent run
    tracker: str = "mlflow"


class Point(NamedTuple):
    """One value of a metric."""

    key: str
    value: float
    time: int  # in milliseconds
    step: int


class SyncNote(TypedDict, total=False):
    """The follower's note of what a run holds. The tracker stores it, so its keys and their order are fixed.

    A trial's ledger records are numbered in order. `records`, `files`, `logs` and `filled` hold such numbers.
    """

    records: int  # the run has the reports, params and state up to this record
    files: int  # the run has the artifacts and weights up to this record
    logs: int  # the run has the logged values up to this record
    filled: int  # at this record the trial had ended, and the run was filled up to `max_points`
    most: int | None  # `max_points`, as it was when the run was made
    copies: list[list[str]]  # the name of each checkpoint that it has, and its path there
    scores: str  # a digest of its `best/` metrics
    step: int  # the step of those metrics
    status: Status
    listing: str  # a digest of its name, and of whether it is ranked: its trial lies in the latest search space
    shared: bool  # it has the tag `sweep.shared`, which says that another trial trained its first steps
    aside: bool  # its trial has been refreshed, and its results are in an archived sweep
    evaluated: dict[str, tuple[str, int]]  # by an evaluation's name, a digest of its result and its metrics' step
    store: str | None  # only for the parent run: the address that it was last written from
    host: str | None  # and the machine


@dataclass
class TrackedRun:
    """A run in a tracker."""

    id: str
    artifacts: str = ""  # their address
    synced: SyncNote = field(default_factory=SyncNote)


class Adapter(Protocol):
    """Writes one sweep's runs to one tracker. Times are in seconds."""

    name: str
    keeps_files: bool

    def open(self, uid: str, started: float) -> dict[str, TrackedRun]:
        """Return the runs of the sweep with this uid by their keys. The parent run is made if it does not exist."""

    def last_step(self, run: TrackedRun, metric: str) -> int:
        """Return the last step that the run had of a metric when `open` found it, or -1."""

    def create(self, key: str, started: float, name: str) -> TrackedRun:
        """Make a new run under this key."""

    def write(self, run: TrackedRun, points: list[Point], params: Mapping[str, object], tags: Tags) -> None:
        """Add points, params and tags to a run, leaving out tags that are None.

        This also stores `run.synced`. That note says what has arrived, so it must never be stored before the rest.
        """

    def set_status(self, run: TrackedRun, status: Status, when: float) -> None:
        """Set a run's status. `when` is the time of its end, unless it is running."""

    def put(self, run: TrackedRun, source: Path, checkpoint: str | None = None) -> None:
        """Add a file or a folder to a run's artifacts, under its own name.

        If `checkpoint` is given, `source` is a checkpoint's folder, and `checkpoint` is its path among the artifacts.
        A checkpoint's files never change, so they may be linked instead of copied.
        """

    def put_text(self, run: TrackedRun, name: str, text: str) -> None:
        """Add a text file to a run's artifacts, or replace it."""

    def delete(self, run: TrackedRun, path: str) -> None:
        """Delete a folder from a run's artifacts."""

    def discard(self, run: TrackedRun) -> None:
        """Remove a run, so that `open` no longer returns it."""

    def show_table(self, axes: list[str], metrics: list[str], ascending: bool) -> None:
        """Save a view of the runs that are tagged `sweep.ranked`, with these columns, sorted by the first metric."""

    def models(self) -> Models | None:
        """Return the models of the open sweep, or None if this kind of tracker has no models."""

    def erase(self) -> None:
        """Remove all runs of the sweep that `open` was last called for, discarded ones too, and free their space.

        Its models go too, except those that are registered.
        """

    def flush(self) -> None:
        """Send on what is buffered. The follower calls this at the end of each pass."""

    def close(self) -> None:
        """Finish all writing. Afterwards the tracker has everything."""

    def location(self) -> dict[str, str]:
        """Return where the runs are, for the store's record of this tracker."""
