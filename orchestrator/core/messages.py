"""What the driver and the workers say to each other. A log, an artifact or a checkpoint is sent as its record."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.core.records import Artifact, Checkpoint, Log, Report


class Action(enum.IntEnum):
    CONTINUE = 0
    STOP = 1
    PAUSE = 2  # stop, with a checkpoint to resume from


@dataclass(frozen=True)
class Input:
    """A file or folder. `identity` stands in the trial's id in place of the key's value."""

    location: str
    content: str
    identity: str


@dataclass(repr=False)  # it holds secrets
class Assignment:
    """One attempt at a trial, for a worker group."""

    id: str
    seed: int = 0
    start: int = 1  # how many times the trial has been started, this time included
    source: tuple[str, str] | None = None  # the trial and the name of the checkpoint to continue from
    step: int = 0  # of the last report that stands
    reports: int = 0
    objectives: tuple[str, ...] = ()
    judged: bool = False  # whether every report needs the driver's answer
    pins: dict[str, str] = field(default_factory=dict)
    files: dict[str, Input] = field(default_factory=dict)
    uploads: dict[str, tuple[str, str]] = field(default_factory=dict)  # the cache entry and name of a file's copy
    recipe: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    shown: dict[str, Any] = field(default_factory=dict)  # the same with its defaults, and without secrets
    params: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    attempt_id: str = ""
    store: str = ""
    sweep: str = ""
    folder: str = ""  # the driver's working folder
    upload_threads: int | None = None
    upload_in_background: bool = True
    cache_folder: str | None = None
    prepare_with: list[str] | None = None  # the packages of a Ray task that fills the cache, if one is wanted
    compiler_cache: bool = True

    @property
    def inputs(self) -> dict[str, str]:
        return {key: found.identity for key, found in self.files.items()}


class Answer(NamedTuple):
    action: Action
    save_weights: bool = False


@dataclass(slots=True)
class Reported:
    report: Report  # its `weights` are only an offer
    waits: bool = False  # for an Answer
    last: bool = False
    returned: bool = False  # it is the function's return value


class CanSave:
    """The trial's code has offered a way to save."""


class Saving:
    """A checkpoint is begun. Each rank sends its record when its own part is stored."""


@dataclass
class Warned:
    text: str


@dataclass
class Cancelled:
    text: str


@dataclass
class Failed:
    text: str
    store_fault: bool = False  # it would meet every trial
    diverged: bool = False
    group_broken: bool = False


@dataclass(slots=True)
class AttemptEnded:
    stopped: bool = False  # because it was told to
    seconds: float = 0.0
    modules: dict[str, str] | None = None
    group_broken: bool = False
    lost: str | None = None  # how its workers were lost


Message = Reported | Log | Artifact | Checkpoint | CanSave | Saving | Warned | Cancelled | Failed | AttemptEnded


@dataclass(slots=True)
class Posted:
    attempt_id: str
    messages: list[Message]


@dataclass
class GroupReady:
    group: int
    device: str
    description: str
    has_bf16: bool


@dataclass
class GroupClosed:
    """It follows all that the group has posted."""

    group: int
    cause: str
    details: str = ""


GroupEvent = Posted | GroupReady | GroupClosed
