"""What the driver and the workers say to each other. What needs no decision is sent as its record."""

import enum
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from orchestrator.core.history import TrialRecord
from orchestrator.core.records import Checkpoint, Report, Told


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
    matched: tuple[tuple[str, str], ...] = ()  # for globs: each file, with its content
    shards: tuple["Input", ...] = ()  # for a split of several files: each is fetched and watched for itself

    @property
    def is_code(self) -> bool:
        return self.location.startswith("/") and self.location.endswith(".py")

    def is_program(self, key: str) -> bool:
        """Whether it is code in any language, or what `code` matches, as opposed to data."""
        return self.is_code or key in ("script", "code")

    def is_imported(self, key: str) -> bool:
        """Whether it runs in the worker's own process."""
        return self.is_code and key != "script"

    @property
    def parts(self) -> tuple[tuple[str, str], ...]:
        """Each local file or folder, with its content."""
        return ((self.location, self.content),) if self.location.startswith("/") else self.matched


def single_files(inputs: dict[str, Input]) -> dict[str, Input]:
    """With each shard under a key of its own."""
    shards = {f"{key}[{at}]": shard for key, found in inputs.items() for at, shard in enumerate(found.shards)}
    return inputs | shards if shards else inputs


@dataclass
class Inheritance:
    """What a trial takes over with another's checkpoint."""

    donor: TrialRecord  # with only the reports before it, and the weights that are to be copied
    length: int  # of the trial's own schedule, under a built-in recipe


@dataclass(repr=False)  # it holds secrets
class Assignment:
    """One attempt at a trial, for a worker group."""

    id: str
    seed: int = 0
    start: int = 1  # how many times the trial has been started, this time included
    source: tuple[str, str] | None = None  # the trial and the name of the checkpoint to continue from
    saved: Checkpoint | None = None  # its record, by which its files are checked
    inheritance: Inheritance | None = None
    shares: Literal["", "steps", "reports"] = ""  # where other trials can leave it
    forks: frozenset[int] = frozenset()  # the steps at which to save for them
    step: int = 0  # of the last report that stands
    reports: int = 0
    logged: dict[str, int] = field(default_factory=dict)  # as the checkpoint's record has it
    bookmark: dict[str, Any] = field(default_factory=dict)  # likewise
    habits: dict[str, Any] = field(default_factory=dict)  # what this run's earlier trials have Learned of its program
    objectives: tuple[str, ...] = ()
    scored_by: str = ""  # "min", "max" or "last", where one value of one objective is the score
    mutates: bool = False  # whether the scheduler changes values in mid-run, for which it resumes trials often
    judged: bool = False  # whether every report needs the driver's answer
    pins: dict[str, str] = field(default_factory=dict)
    files: dict[str, Input] = field(default_factory=dict)
    uploads: dict[str, tuple[str, str]] = field(default_factory=dict)  # the cache entry and name of a file's copy
    code: dict[str, bytes] = field(default_factory=dict)  # by path, as at the run's start, less what the group has
    data_revision: int = 0  # how many of the recipe's corrections changed its prepared data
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
    largest_pass: int = 0  # examples, where a trial of this shape has run out of memory
    pulse_every: float = 30.0  # seconds between signs of life
    debug: bool = False  # under `sweep debug`: it tells of all that it reads, and a script has the terminal's input
    debugger: bool = False  # there, an exception opens pdb

    @property
    def inputs(self) -> dict[str, str]:
        return {key: found.identity for key, found in self.files.items()}


class Answer(NamedTuple):
    action: Action
    save_weights: bool = False
    save_state: bool = False  # for trials that wait for this one, which ends here
    forks: frozenset[int] = frozenset()


class Notice(NamedTuple):
    """What the driver asks of an attempt between reports."""

    attempt_id: str = ""
    action: Action = Action.CONTINUE
    forks: frozenset[int] = frozenset()


@dataclass(slots=True)
class Reported:
    report: Report  # its `weights` are only an offer
    waits: bool = False  # for an Answer
    last: bool = False
    returned: bool = False  # it is the function's return value
    inherited: bool = False


@dataclass
class Learned:
    """Habits of a user's program, so that its later trials are read rightly from their first line."""

    habits: dict[str, Any]


@dataclass
class Read:
    """Under `sweep debug`: values as a source gave them, before any is chosen."""

    source: str
    metrics: dict[str, float]
    line: str


@dataclass
class Wrote:
    """The trial has saved to a path outside its own folder."""

    path: str


class CanSave:
    """The trial's code has offered a way to save."""


class Saving:
    """A checkpoint is begun. Each rank sends its record when its own part is stored."""


@dataclass
class ForkPoint:
    """What only the worker knows of the checkpoint that is being written. The fields are those of a Fork."""

    name: str
    needs: int
    open: bool
    forks: list[int]  # that it serves
    logs: int  # in this attempt


class Alive:
    """The trial has done something since the last message."""


class Pacing:
    """It waits for an Answer, so that a trial cannot log faster than the driver takes it in."""


@dataclass
class Remark:
    """A warning about this run, which does not bear on the results and is not stored."""

    text: str


@dataclass
class Cancelled:
    text: str


@dataclass
class Failed:
    text: str
    halts: bool = False  # it is not the trial's fault, and would meet every other
    leftover: bool = False  # an earlier trial on this worker may be to blame
    void: bool = False  # the attempt does not count, and limits.retries applies
    diverged: bool = False
    group_broken: bool = False
    unscored: bool = False  # it ran well, and never gave its objective
    lost_checkpoint: bool = False  # the one that it was to continue from
    smaller_pass: int = 0  # it ran out of memory, and may fit with so many examples at once


@dataclass(slots=True)
class AttemptEnded:
    stopped: bool = False  # because it was told to
    seconds: float = 0.0
    group_broken: bool = False
    lost: str | None = None  # how its workers were lost
    returned: str | None = None  # what the function gave back, if that was no result


_Saves = CanSave | Saving | ForkPoint
_Habits = Learned | Read | Wrote
Message = Told | Reported | _Habits | _Saves | Alive | Pacing | Remark | Cancelled | Failed | AttemptEnded


@dataclass(slots=True)
class Posted:
    attempt_id: str
    messages: list[Message]

    @property
    def waits(self) -> bool:
        return isinstance(last := self.messages[-1], Pacing) or (isinstance(last, Reported) and last.waits)


@dataclass
class GroupReady:
    group: int
    device: str
    description: str
    has_bf16: bool
    nodes: frozenset[str] = frozenset()


@dataclass
class GroupClosed:
    """It follows all that the group has posted."""

    group: int
    cause: str
    details: str = ""


@dataclass
class Stacks:
    """Where each rank of a group is."""

    attempt_id: str
    text: str


GroupEvent = Posted | GroupReady | GroupClosed | Stacks
