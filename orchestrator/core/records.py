"""The ledger's format. A record is one line of JSON: its `kind`, and then its fields in the order given here."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

State = Literal["pending", "running", "paused", "completed", "pruned", "diverged", "cancelled", "failed"]
# For a pause or a cancellation. After the last three the trial goes on in the same run.
Reason = Literal["scheduler", "interrupt", "trial_time", "request", "budget", "lost", "drain", "outage"]
Metrics = dict[str, float]
EMPTY = -1  # as a checkpoint's count of files, since 0 means that it is not known


@dataclass(slots=True)
class Seal:
    """In format 1, a driver's first line: how many records of each earlier driver count."""

    epoch: int
    counts: dict[str, int]


@dataclass(slots=True)
class RunEnd:
    state: Literal["finished", "stopped", "failed"]
    time: float
    slot_seconds: float
    trial_seconds: float
    limit: str = ""  # the key that ended it before its last trial


@dataclass(slots=True)
class Run:
    """One `sweep run`. Fields with `init=False`, here and below, are not stored: the history derives them."""

    spec: dict[str, Any]
    objective: list[dict[str, Any]]
    seeds: list[int]
    total: int
    uid: str
    time: float
    members: list[str]  # the stored trials that lay inside its space
    host: str
    job: str | None
    git: str | None
    versions: dict[str, str]
    warnings: list[str] = field(default_factory=list)  # about its spec
    trials: dict[str, None] = field(init=False, default_factory=dict)  # those, and the ones that it added
    end: RunEnd | None = field(init=False, default=None)


@dataclass(slots=True)
class Pin:
    name: str
    of: str
    commit: str


@dataclass(slots=True)
class Definition:
    """What a trial is. The fields are those of its TrialSpec, without secrets."""

    id: str
    group: str
    lineage: str | None  # only format 1 has it, and nothing reads it
    seed: int
    params: dict[str, Any]
    written: dict[str, Any]
    place: int
    config: dict[str, Any]
    inputs: dict[str, str]


class Exploit(TypedDict):
    """PBT gave a trial the donor's weights of this step, with new values. In a replay the donor is the trial itself."""

    donor: str
    step: int
    point: dict[str, Any]
    params: dict[str, Any]
    config: NotRequired[dict[str, Any]]  # all of it, since other keys may refer to those
    reports: NotRequired[int]  # how many it had made by then, which the history adds
    attempt: NotRequired[int]  # likewise


class Origin(TypedDict):
    """The trial's steps up to this one were trained by the donor."""

    donor: str
    step: int
    seconds: float  # that those took
    branch: dict[str, int]  # its params that had other values in a trunk, each with the last step taken from that


@dataclass(slots=True)
class Start:
    """An attempt begins. Reports past the first `reports` are void, since they will be made again."""

    id: str
    time: float
    reports: int
    resumed: bool
    change: Exploit | None
    slot: int
    device: str | None
    precision: str | None
    revision: int = 0  # how many of its recipe's corrections this release has
    origin: Origin | None = None


@dataclass(slots=True)
class Measured:
    """What a built-in recipe has found in its data, and the step that it goes on from."""

    id: str
    steps_per_epoch: int
    tokens_per_step: float
    step: int


@dataclass(slots=True)
class Report:
    id: str
    step: int
    progress: float  # the share of the run for a built-in recipe, else the step
    metrics: Metrics
    time: float
    saves: bool = False  # whether the trial's code has offered a way to save
    weights: str | None = None  # the checkpoint that goes with it
    settled: bool = field(init=False, default=True)  # false until that is whole, so no score shows before its weights
    number: int = field(init=False, default=0, compare=False)  # its place among the trial's records


@dataclass(slots=True)
class Log:
    step: int
    metrics: Metrics
    time: float
    id: str
    number: int = field(init=False, default=0, compare=False)
    attempt: int = field(init=False, default=0, compare=False)


@dataclass(slots=True)
class Artifact:
    name: str
    id: str


class Fork(TypedDict):
    """Which state a checkpoint holds, and what else a trial that starts from it takes over."""

    root: str
    state: str  # as a Trajectory names it at the step `needs`
    needs: int  # the last step up to which a trial must be the same
    ran_on: str  # the device, the precision and a lowered micro batch
    open: bool  # whether other trials may start from it
    serves: int  # the furthest step for which it is the last chance to save
    spare: str  # its kind, where it is worth keeping for later trials
    logs: dict[str, int]  # how many of each attempt's lead to it
    record: int  # its place among the trial's records
    seconds: float


@dataclass(slots=True)
class Checkpoint:
    name: str
    step: int
    reports: int  # how many the trial had made
    resumable: bool
    id: str
    logged: dict[str, int] = field(default_factory=dict)  # the latest step of each metric that is logged without one
    bookmark: dict[str, Any] = field(default_factory=dict)  # how far other people's code had been read
    files: int = 0  # how many it has, and their bytes. Earlier releases did not say
    size: int = 0
    fork: Fork | None = None


@dataclass(slots=True)
class Attribution:
    """For checkpoints that were copied from what a program saved by itself: the step of each, or None if unknown."""

    id: str
    steps: dict[str, int | None]


@dataclass(slots=True)
class Retraction:
    """The trial's reports so far do not count: they were misread, or its program has `restarted` from nothing."""

    id: str
    restarted: bool = False


@dataclass(slots=True)
class Params:
    """What the trial's code gave to its own tracker."""

    id: str
    values: dict[str, str]


@dataclass(slots=True)
class Verdict:
    """The scheduler stops or pauses the trial at its latest report. It holds even if the driver dies before it ends."""

    id: str
    state: State
    settings: Any  # those that a prune was decided under


@dataclass(slots=True)
class Note:
    """What a scheduler knows of a trial and cannot work out from its curve. It may precede the trial's definition."""

    id: str
    facts: dict[str, Any]


@dataclass(slots=True)
class Imported:
    """The digests of local modules that the trial has run, by their path from its code's folder."""

    id: str
    modules: dict[str, str]


@dataclass(slots=True)
class Warned:
    id: str
    text: str
    topic: str = ""  # of warnings with one topic, only the first is shown


@dataclass(slots=True)
class MicroBatch:
    """The trial takes at most so many examples at once, since one of this shape has run out of device memory."""

    id: str
    size: int
    shape: str  # a digest of the device and of the keys that decide memory


@dataclass(slots=True)
class Refresh:
    """The trial begins anew. What it did so far lies in the sweep of this name."""

    id: str
    aside: str


@dataclass(slots=True)
class Drop:
    """The checkpoint is about to be deleted."""

    id: str
    name: str


@dataclass(slots=True)
class StateChange:
    """Its empty fields are not stored."""

    id: str
    state: State
    reason: Reason | None = None
    error: str | None = None
    verdict: Any = None  # the settings that a prune or a cancellation was decided under
    seconds: float = 0.0
    time: float = 0.0
    modules: dict[str, str] | None = None  # in older ledgers, in place of Imported
    step: int = 0  # where a built-in recipe had come to, if that is past its last report or checkpoint


class Abandoned(StateChange):
    """The same for a trial whose driver died. It is stored with other keys, and read back as a StateChange."""


# By a worker, as they are.
Told = Log | Artifact | Checkpoint | Imported | Warned | Attribution | Retraction | Params | Measured
Decided = Note | Start | Drop | StateChange | Verdict | Refresh | MicroBatch  # by the driver
Record = Run | RunEnd | Pin | Definition | Report | Decided | Told
KINDS: dict[str, Any] = {"seal": Seal, "run": Run, "end": RunEnd, "pin": Pin, "trial": Definition, "start": Start}
KINDS |= {"report": Report, "log": Log, "artifact": Artifact, "checkpoint": Checkpoint, "drop": Drop}
KINDS |= {"state": StateChange, "verdict": Verdict, "note": Note, "imported": Imported, "warning": Warned}
KINDS |= {"refresh": Refresh, "attribution": Attribution, "retraction": Retraction, "params": Params}
KINDS |= {"micro batch": MicroBatch, "measured": Measured}
_LEFT_OUT_IF_EMPTY: dict[type, list[str]] = {Run: ["warnings"], Start: ["revision", "origin"], Warned: ["topic"]}
_LEFT_OUT_IF_EMPTY[RunEnd] = ["limit"]
_LEFT_OUT_IF_EMPTY[Checkpoint] = ["logged", "bookmark", "files", "size", "fork"]
_LAYOUTS = {kind: (name, kind.__match_args__) for name, kind in KINDS.items()}
_LAYOUTS[Abandoned] = "state", ("id", "state", "reason", "time", "seconds")
to_json = json.JSONEncoder(separators=(",", ":")).encode


def spelled(metrics: Metrics) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    if all(map(math.isfinite, metrics.values())):
        return metrics
    return {name: x if math.isfinite(x) else str(x) for name, x in metrics.items()}


def unspelled(metrics: dict[str, Any]) -> Metrics:
    return dict(zip(metrics, map(float, metrics.values()), strict=True))


def encode(record: Record | Seal) -> bytes:
    kind, keys = _LAYOUTS[type(record)]
    data = {"kind": kind} | {key: getattr(record, key) for key in keys}
    if type(record) is StateChange:
        data = {key: value for key, value in data.items() if value}
    elif optional := _LEFT_OUT_IF_EMPTY.get(type(record)):
        data = {key: value for key, value in data.items() if value or key not in optional}
    elif isinstance(record, Report | Log):
        data["metrics"] = spelled(record.metrics)
    return to_json(data).encode() + b"\n"


def decode(line: bytes) -> Record | Seal:
    """Raises ValueError for a line that is no record."""
    data = json.loads(line)
    try:
        if "metrics" in data:
            data["metrics"] = unspelled(data["metrics"])
        return KINDS[data.pop("kind")](**data)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(error) from None
