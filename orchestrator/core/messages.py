"""Defines what the driver and the workers say to each other while an attempt runs.

What needs no decision by the driver is sent as its ledger record. A "fork" is a step at which a trial saves a
checkpoint, the "fork point", for other trials that train alike up to there. A trial that starts from one is a "branch".
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.core.evaluation import Measurements
from orchestrator.core.reads import Read
from orchestrator.core.records import Report, WorkerRecord


class Action(enum.IntEnum):
    """What the driver wants a trial to do."""

    CONTINUE = 0
    STOP = 1
    PAUSE = 2  # stop, with a checkpoint to resume from


class Answer(NamedTuple):
    """The driver's reply to a worker that waits."""

    action: Action
    save_weights: bool = False
    save_state: bool = False  # the trial ends here, and other trials wait to continue from its state
    forks: frozenset[int] = frozenset()  # the steps at which to save for other trials


class CoreLoan(NamedTuple):
    """How many cores of idle slots an attempt may use beside its own."""

    number: int = 0  # a loan replaces those with lower numbers, in whichever order they arrive
    cores: int = 0


class Notice(NamedTuple):
    """What the driver asks of an attempt between reports."""

    attempt_id: str = ""
    action: Action = Action.CONTINUE
    forks: frozenset[int] = frozenset()  # the steps at which to save for other trials
    loan: CoreLoan = CoreLoan()


@dataclass(slots=True)
class Reported:
    """The trial has made a report. Its `weights` are only an offer, which the driver may decline."""

    report: Report
    waits: bool = False  # the worker waits for an Answer
    last: bool = False  # no report will follow
    returned: bool = False  # it is the function's return value
    inherited: bool = False  # it was made before, by a branch's parent or by an earlier attempt
    resumes: bool = True  # false while the trial's code has not asked for its checkpoint, so it cannot be paused
    repeats_weights: bool = False  # what a script offers has no weights that are new since its previous report
    saves_all_work: bool = True  # false if what it offers to save is older than the report, or may not be resumed from


@dataclass
class FinalSave:
    """The program has saved weights at its end. A checkpoint of this name follows, unless no weights are kept."""

    name: str
    is_only_save: bool  # no report has other weights
    is_best_state: bool  # the program is known to have gone back to the best state of its training
    is_last_state: bool = False  # it is known not to have


@dataclass
class ProfileUpdate:
    """The trial has learned how the user's program behaves, so that later trials are read rightly from their start."""

    profile: dict[str, Any]


@dataclass(slots=True)
class ReadsSeen:
    """The trial has read or written these files, folders and variables. The driver numbers them for the ledger."""

    reads: list[Read]


@dataclass
class RawMetrics:
    """Under `sweep debug`, a source gave these values, before any was chosen as the objective."""

    source: str
    metrics: dict[str, float]
    line: str


@dataclass
class WroteOutside:
    """The trial has saved to a path outside its own folder."""

    path: str


class CanSave:
    """The trial's code has offered a way to save a checkpoint."""


class CanPauseAtOnce:
    """The trial's code can save all its work between reports, so a pause need not wait for one."""


class Saving:
    """A checkpoint is begun. Each rank sends its record when its own part is stored."""


@dataclass
class ForkPoint:
    """Describes a checkpoint that is being written, and that other trials may be able to start from.

    It holds what only the worker knows. The driver adds the rest, and stores the whole as a `records.Fork`.
    """

    name: str  # the checkpoint's
    needs: int  # another trial can start from it only if the two train alike up to and including this step
    open: bool  # whether other trials may start from it
    forks: list[int]  # the requested fork steps for which it was saved
    logs: int  # how many Log records this attempt has sent


class Alive:
    """The trial has done something since the last message."""


class SyncRequest:
    """The worker waits for an Answer, so that it learns of new forks and cannot log faster than the driver reads."""


@dataclass
class RunWarning:
    """A warning about this run, which does not bear on the results and is not stored."""

    text: str


@dataclass
class Cancelled:
    """The trial's own code has ended it, for this reason."""

    text: str


@dataclass
class Pruned:
    """A rule in the trial's own code has pruned it, for this reason."""

    text: str


@dataclass
class Failed:
    """The attempt has raised an error. The flags tell the driver what to do about it."""

    text: str
    halts: bool = False  # it is not the trial's fault, and every other trial would meet it too
    leftover: bool = False  # an earlier trial on this worker may be to blame
    void: bool = False  # the attempt does not count, and limits.retries applies
    diverged: bool = False
    group_broken: bool = False  # the workers cannot take another trial
    unscored: bool = False  # it ran well, and never gave its objective
    lost_checkpoint: bool = False  # the checkpoint that it was to continue from is not whole
    smaller_micro_batch: int = 0  # it ran out of device memory, and may fit with so many examples at once


@dataclass(slots=True)
class AttemptEnded:
    """This is an attempt's last message."""

    stopped: bool = False  # it ended because it was told to
    seconds: float = 0.0
    group_broken: bool = False  # the workers cannot take another trial
    lost: str | None = None  # how its workers were lost
    returned: str | None = None  # a description of what the function returned, if that was no result


Message = (
    WorkerRecord
    | Reported
    | FinalSave
    | Measurements
    | ProfileUpdate
    | ReadsSeen
    | RawMetrics
    | WroteOutside
    | CanSave
    | CanPauseAtOnce
    | Saving
    | ForkPoint
    | Alive
    | SyncRequest
    | RunWarning
    | Cancelled
    | Pruned
    | Failed
    | AttemptEnded
)


@dataclass(slots=True)
class Posted:
    """A batch of messages from one attempt."""

    attempt_id: str
    messages: list[Message]

    @property
    def waits(self) -> bool:
        """Whether the worker waits for an Answer to the last message."""
        last = self.messages[-1]
        return isinstance(last, SyncRequest) or (isinstance(last, Reported) and last.waits)


@dataclass
class GroupReady:
    """A worker group has started, and can take a trial."""

    group: int
    device: str  # the kind, such as "gpu"
    description: str  # the kind with the model's name
    has_bf16: bool
    nodes: tuple[str, ...] = ()  # the id of each worker's node
    device_ids: tuple[str, ...] = ()  # that of each worker's first device on its node, or "" if it has none
    warning: str | None = None  # for the console, once in a run


@dataclass
class GroupClosed:
    """A worker group has ended. This follows all that the group has posted."""

    group: int
    cause: str
    details: str = ""
    halts: bool = False  # it could not start, and no other group would. `details` then says all that the user needs


@dataclass
class Stacks:
    """The stack traces of all ranks of a silent attempt."""

    attempt_id: str
    text: str


GroupEvent = Posted | GroupReady | GroupClosed | Stacks
