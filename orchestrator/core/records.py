"""Defines the ledger's records. `encoding` stores each as a line of JSON, with its fields in the order given here.

Fields with `init=False` are not stored, since the history derives them.

The "ledger" is a sweep's append-only log, and a record's `id` is that of its trial. An "attempt" is one stay of a trial
on a worker group. Trials that train alike up to some step, the "fork", share those steps: a "trunk" trains them and
saves a checkpoint, the "fork point", from which each "branch" starts. A "donor" is the trial whose checkpoint another
starts from, as a branch or under PBT. Format 1 is the store's older format.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from orchestrator.core.proxy import Rung
from orchestrator.core.reads import Ranges, Read
from orchestrator.core.series import SeriesChoice

State = Literal["pending", "running", "paused", "completed", "pruned", "diverged", "cancelled", "failed"]
# Why a trial was paused or cancelled. After "lost", "drain", "outage" and "share" it goes on in the same run.
Reason = Literal["scheduler", "interrupt", "trial_time", "request", "budget", "lost", "drain", "outage", "share"]
StopReason = Literal["tolerance", "compute"]  # why an open-ended search has stopped
Metrics = dict[str, float]
NO_FILES = -1  # the file count of an empty checkpoint, since 0 means that the count is not known


@dataclass(slots=True)
class Seal:
    """In format 1, this is a driver's first line. It says how many records of each earlier driver count."""

    epoch: int
    counts: dict[str, int]


class SearchStop(TypedDict):
    """The open-ended search of one cell has stopped. Gains and tolerances are in the objective's units."""

    trial: str  # the cell's first
    reason: StopReason
    spent_runs: float  # the compute that the search has had, in whole runs
    best_loss: float | None
    expected_gain: float | None  # of a far longer search, or None if the trials did not tell
    noise: float
    tolerance: float
    basis: str  # a digest of the objective, the axes and the results on which it rests


class Steering(TypedDict):
    """How a run steers its searches, which the spec may have left to the defaults."""

    scheduler: str
    open_ended: bool  # whether they stop by themselves


@dataclass(slots=True)
class RunEnd:
    """The latest `sweep run` has ended."""

    state: Literal["finished", "stopped", "failed"]
    time: float
    slot_seconds: float
    trial_seconds: float
    limit: str = ""  # the key that ended the run before its last trial
    stops: list[SearchStop] = field(default_factory=list)  # of the cells whose searches have stopped by themselves


@dataclass(slots=True)
class Run:
    """One `sweep run` begins."""

    spec: dict[str, Any]  # merged, as it was written
    objective: list[dict[str, Any]]
    seeds: list[int]
    total: int  # the number of trials that it plans. An open-ended search counts as its most whole runs
    uid: str
    time: float
    members: list[str]  # the stored trials that lay inside its space when it began
    host: str
    job: str | None  # the id of its Ray job
    git: str | None
    versions: dict[str, str]
    warnings: list[str] = field(default_factory=list)  # about its spec
    owner: dict[str, str] = field(default_factory=dict)  # says which spec file the sweep belongs to
    # The ids and groups in which an earlier release counted the values of secrets, each by today's.
    earlier_ids: dict[str, str] = field(default_factory=dict)
    comparison: dict[str, Any] = field(default_factory=dict)  # its folds, blocks and the like. See `Replicates.stored`
    evaluations: dict[str, int] = field(default_factory=dict)  # how many of the best trials get each, by its name
    steering: Steering | None = None  # None under the defaults of earlier releases
    rungs: list[Rung] = field(default_factory=list)  # of its `proxy`, from the cheapest up
    # An ordered set of ids: the members, and then the trials that the run added.
    trials: dict[str, None] = field(init=False, default_factory=dict)
    end: RunEnd | None = field(init=False, default=None)

    @property
    def open_ended(self) -> bool:
        """Whether its searches stop by themselves, so that `total` is no count of its trials."""
        return self.steering is not None and self.steering["open_ended"]


@dataclass(slots=True)
class Pin:
    """A repository on the hub stands for this commit from now on."""

    name: str  # the digest that HubName.pin gives
    of: str  # the name of the repository, or the reference that gave it if it came from the environment
    commit: str


@dataclass(slots=True)
class Definition:
    """What a trial is. The fields are those of its TrialSpec, without secrets."""

    id: str
    group: str  # the same for all replicates of a configuration
    lineage: str | None  # only format 1 fills this in, and nothing reads it
    seed: int
    params: dict[str, Any]  # its value for each axis
    written: dict[str, Any]  # the same values, as the spec spells them
    place: int  # its number among the trials of its cell, which is one combination of the grid axes
    config: dict[str, Any]
    inputs: dict[str, str]  # the identity of each input file, by the key that names it

    @property
    def fold(self) -> int | None:
        """The fold that it holds out under `folds`, from 0."""
        fold: int | None = self.config.get("fold")
        return fold


class Exploit(TypedDict):
    """PBT gave a trial the donor's weights of this step, with new values. In a replay the donor is the trial itself."""

    donor: str
    step: int
    point: dict[str, Any]
    params: dict[str, Any]
    config: NotRequired[dict[str, Any]]  # the whole of it, since other keys may refer to the new values
    reports: NotRequired[int]  # how many the trial had made by then. The history adds this
    attempt: NotRequired[int]  # the start at which the change took effect. The history adds this too


class Origin(TypedDict):
    """The trial's steps up to this one were trained by the donor."""

    donor: str
    step: int
    seconds: float  # the time that those steps took
    # The keys under the spec's `branch` that had other values while those steps were trained, each with the last
    # such step.
    branch: dict[str, int]


@dataclass(slots=True)
class Start:
    """An attempt begins. Reports past the first `reports` are void, since they will be made again."""

    id: str
    time: float
    reports: int
    resumed: bool  # whether it continues from a checkpoint
    change: Exploit | None
    slot: int
    device: str | None
    precision: str | None
    revision: int = 0  # of its recipe
    origin: Origin | None = None


@dataclass(slots=True)
class Measured:
    """The trainer has measured its data, and goes on from this step."""

    id: str
    steps_per_epoch: int
    tokens_per_step: float
    step: int


@dataclass(slots=True)
class Report:
    """One evaluation of a trial, which can give its score."""

    id: str
    step: int
    progress: float  # the fraction of the run that is done if the recipe knows the run's length, and else the step
    metrics: Metrics
    time: float
    saves: bool = False  # whether the trial's code has offered a way to save
    weights: str | None = None  # the name of the checkpoint that goes with it
    unsaved: bool = False  # the program saves weights for other reports, but has saved none for this one
    # This is false until that checkpoint is stored, so that no score shows before its weights exist.
    settled: bool = field(init=False, default=True)
    number: int = field(init=False, default=0, compare=False)  # its place among the trial's records


@dataclass(slots=True)
class Log:
    """Metrics that are shown in trackers, and do not count towards the score."""

    step: int
    metrics: Metrics
    time: float
    id: str
    number: int = field(init=False, default=0, compare=False)  # its place among the trial's records
    attempt: int = field(init=False, default=0, compare=False)


@dataclass(slots=True)
class LogBatch:
    """Many Log records of one trial. A flood of them is far quicker to send and to store in this form."""

    id: str
    logs: list[tuple[int, Metrics, float]]  # the step, the metrics and the time of each


@dataclass(slots=True)
class Artifact:
    """The trial has stored a file or a folder under this name."""

    name: str
    id: str


class Fork(TypedDict):
    """Says which state a checkpoint holds, and what else a trial that starts from it takes over."""

    root: str  # a digest of all that acts on training from the first step, as in Trajectory
    state: str  # the name that a Trajectory gives to its state at the step `needs`
    needs: int  # another trial can start from it only if the two train alike up to and including this step
    ran_on: str  # the device, the precision and any lowered micro batch
    open: bool  # whether other trials may start from it
    serves: int  # the furthest fork step for which it was the last chance to save
    spare: str  # why later runs may want to start from it, such as "end" or "cooldown", or "" if there is no reason
    logs: dict[str, int]  # how many logs of each attempt lead to it
    record: int  # its place among the trial's records
    seconds: float  # the training time that led to it


@dataclass(slots=True)
class Checkpoint:
    """All ranks have stored their parts of a checkpoint."""

    name: str
    step: int
    reports: int  # how many the trial had made
    resumable: bool  # false if it holds only weights
    id: str
    logged: dict[str, int] = field(default_factory=dict)  # the latest step of each metric that is logged without one
    reader_state: dict[str, Any] = field(default_factory=dict)  # how far the program's metrics had been read
    files: int = 0  # how many it has, or NO_FILES. It is 0 in format 1, which does not say
    size: int = 0  # in bytes. Format 1 does not say
    fork: Fork | None = None


@dataclass(slots=True)
class Attribution:
    """Gives the step of checkpoints that were copied from what a program saved by itself, or None if it is unknown."""

    id: str
    steps: dict[str, int | None]  # by the checkpoint's name


@dataclass(slots=True)
class Unsaved:
    """It has turned out that the program saved no weights for these reports, although it does for others."""

    id: str
    reports: list[int]  # their places among the trial's reports, from 0


@dataclass(slots=True)
class FinalWeights:
    """What the program saved at its end are the weights of this report. Their checkpoint follows."""

    id: str
    report: int  # its place among the trial's reports, from 0
    name: str  # of the checkpoint


@dataclass(slots=True)
class ScoredAtLast:
    """The trial's program is scored by its last value. So is the whole sweep, unless `objective.at` is written."""

    id: str


@dataclass(slots=True)
class SeriesRead:
    """Says from which series of the user's program each objective was read, and which others there were."""

    id: str
    choices: dict[str, SeriesChoice]  # by the objective's metric


@dataclass(slots=True)
class Retraction:
    """The trial's reports so far do not count: they were misread, or its program has `restarted` from nothing."""

    id: str
    restarted: bool = False


@dataclass(slots=True)
class Params:
    """The trial's code gave these params to its own tracker."""

    id: str
    values: dict[str, str]


@dataclass(slots=True)
class Verdict:
    """The scheduler stops or pauses the trial at its latest report. It holds even if the driver dies before it ends."""

    id: str
    state: State
    settings: Any  # those under which a prune was decided


@dataclass(slots=True)
class Note:
    """The search stores what it cannot work out from a trial's curve. This may precede the trial's definition."""

    id: str
    facts: dict[str, Any]


@dataclass(slots=True)
class Imported:
    """In formats 1 and 2, the trial has run these local modules. Each path from its code's root maps to a digest."""

    id: str
    modules: dict[str, str]


@dataclass(slots=True)
class Used:
    """The trial has read or written what these rows of the sweep's ReadTable say."""

    id: str
    rows: Ranges
    first_new: int  # the number of the first row that this record adds to the table
    new: list[Read]


@dataclass(slots=True)
class Accepted(Used):
    """The user has vouched for a stale trial. These rows replace all that it read, and it takes today's revision."""

    revision: int


class Evaluation(TypedDict):
    """The result of one evaluation of a trial's weights."""

    name: str
    key: str  # a digest of what was computed, as a trial's id is
    weights: str  # the name of the checkpoint, or "" if the trial had none
    metrics: Metrics  # the finite ones, as `NAME/...`
    intervals: dict[str, list[float]]  # at 95%, by metric, over the rows of `sample`
    sample: str  # such as "2,000 rows"
    error: str | None
    seconds: float
    time: float
    config: dict[str, Any]  # the keys of its program
    inputs: dict[str, str]  # the identity of each input file, by the key that names it
    reads: Ranges  # its rows of the sweep's ReadTable
    revision: int  # of the recipe that ran it


@dataclass(slots=True)
class Evaluated:
    """This is the trial's result under an evaluation's name from now on. An earlier one is put aside."""

    id: str
    result: Evaluation
    first_new: int = 0  # the number of the first row that this record adds to the sweep's ReadTable
    new: list[Read] = field(default_factory=list)


@dataclass(slots=True)
class EvaluationSetAside:
    """The trial's result under this name is not what the spec asks for now. It counts again if that changes back."""

    id: str
    name: str


@dataclass(slots=True)
class Restamped:
    """Files have other stamps with the same content, as after a move. With these, they need not be read again."""

    stamps: list[tuple[int, str]]  # each with its row of the sweep's ReadTable


@dataclass(slots=True)
class Warned:
    """A warning that bears on the trial's result."""

    id: str
    text: str
    topic: str = ""  # of several warnings with one topic, only the first is shown


@dataclass(slots=True)
class MicroBatch:
    """The trial takes at most so many examples at once, since one of this shape has run out of device memory."""

    id: str
    size: int
    shape: str  # a digest of the device and of the keys that decide memory


@dataclass(slots=True)
class Refresh:
    """The trial begins anew. What it did so far is kept in a sweep of its own."""

    id: str
    archived_sweep: str


@dataclass(slots=True)
class Drop:
    """The checkpoint is about to be deleted."""

    id: str
    name: str


@dataclass(slots=True)
class SetAside:
    """The checkpoint no longer goes with any of the trial's reports, but its files stay until a Drop."""

    id: str
    name: str


@dataclass(slots=True)
class StateChange:
    """The trial has a new state, which ends any running attempt. Empty fields are not stored."""

    id: str
    state: State
    reason: Reason | None = None
    error: str | None = None
    verdict: Any = None  # the settings under which it was pruned, or the time limit that cancelled it
    seconds: float = 0.0  # the length of the attempt
    time: float = 0.0
    modules: dict[str, str] | None = None  # format 1 may have this in place of an Imported record
    step: int = 0  # the step that the trainer had reached, if that is past its last report or checkpoint


class Abandoned(StateChange):
    """The state change of a trial whose driver died. It is stored with other keys, and read back as a StateChange."""


# A worker sends these as they are, and the driver only passes them on to the ledger.
WorkerRecord = (
    Log
    | LogBatch
    | Artifact
    | Checkpoint
    | Warned
    | Attribution
    | Retraction
    | Params
    | Measured
    | ScoredAtLast
    | SeriesRead
    | Unsaved
)
DriverRecord = Note | Start | Drop | SetAside | StateChange | Verdict | Refresh | MicroBatch | Used | FinalWeights
EvaluationRecord = Evaluated | EvaluationSetAside
Record = (
    Run | RunEnd | Pin | Restamped | Definition | Report | Imported | DriverRecord | WorkerRecord | EvaluationRecord
)
