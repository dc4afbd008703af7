"""What a sweep's ledger says, as objects. Applying its records in order is the only way state changes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import SpecError

Record = dict[str, Any]
STATES = ("pending", "running", "paused", "completed", "pruned", "diverged", "cancelled", "failed")
ENDED = ("completed", "pruned", "diverged", "cancelled")
# Why a trial paused or was cancelled.
SCHEDULER, INTERRUPT, LOST, TRIAL_TIME, REQUEST = "scheduler", "interrupt", "lost", "trial_time", "request"


@dataclass(slots=True)
class Report:
    step: int
    progress: float  # the share of the run for a built-in recipe, else the step
    metrics: dict[str, float]
    time: float = 0.0
    weights: str | None = None  # the checkpoint that was asked for with this report
    settled: bool = True  # false until that checkpoint is whole, so that no score appears before its weights


@dataclass(slots=True)
class Checkpoint:
    name: str
    step: int
    reports: int  # how many reports the trial had made
    resumable: bool


@dataclass(slots=True)
class Span:
    """One stretch of a trial on a slot."""

    slot: int
    start: float
    end: float | None = None


@dataclass(slots=True, eq=False)
class TrialRecord:
    id: str
    group: str = ""
    lineage: str | None = None
    seed: int = 0
    place: int = 0
    params: dict[str, Any] = field(default_factory=dict)
    written: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    state: str = "pending"
    reason: str | None = None
    verdict: Any = None  # what a prune or a cancellation was decided under
    error: str | None = None
    attempts: int = 0
    starts: int = 0
    seconds: float = 0.0
    clock: float = 0.0  # the seconds since it last started from nothing, which limits.trial_time bounds
    saves: bool = False  # whether its code has offered a way to save
    device: str | None = None
    precision: str | None = None
    modules: dict[str, str] = field(default_factory=dict)
    reports: list[Report] = field(default_factory=list)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    changes: list[dict[str, Any]] = field(default_factory=list)  # PBT's exploits
    spans: list[Span] = field(default_factory=list)
    artifacts: dict[str, None] = field(default_factory=dict)

    @property
    def progress(self) -> float:
        return self.reports[-1].progress if self.reports else 0.0

    @property
    def resume_point(self) -> Checkpoint | None:
        return next((item for item in reversed(self.checkpoints.values()) if item.resumable), None)


class History:
    def __init__(self) -> None:
        self.trials: dict[str, TrialRecord] = {}
        self.runs: list[Record] = []
        self.pins: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    @property
    def members(self) -> list[TrialRecord]:
        """The trials that lay inside the space of the latest run."""
        return [self.trials[name] for name in self.runs[-1]["members"]] if self.runs else []

    def find(self, start: str) -> TrialRecord:
        """The trial whose id begins so."""
        found = [trial for name, trial in self.trials.items() if start and name.startswith(start)]
        if len(found) != 1:
            raise SpecError(f"{len(found) or 'No'} trials of this sweep have an id that begins with {start!r}.")
        return found[0]

    def apply(self, record: Record) -> None:
        kind = record["kind"]
        if kind == "run":
            self.runs.append({**record, "members": dict.fromkeys(record["members"])})
        elif kind == "end":
            self.runs[-1]["end"] = record
        elif kind == "pin":
            self.pins[record["name"]] = record["commit"]
        elif kind == "trial":
            if record["id"] not in self.trials:
                self.trials[record["id"]] = TrialRecord(record["id"])
                self.counts["pending"] += 1
            for name in ("group", "lineage", "seed", "place", "params", "written", "config", "inputs"):
                setattr(self.trials[record["id"]], name, record[name])
            if self.runs:
                self.runs[-1]["members"][record["id"]] = None
        elif kind != "log":
            trial = self.trials[record["id"]]
            self.counts[trial.state] -= 1
            _change(trial, record)
            self.counts[trial.state] += 1


def _change(trial: TrialRecord, record: Record) -> None:
    match record["kind"]:
        case "start":
            # Reports past the checkpoint will be made again.
            del trial.reports[record["reports"] :]
            for report in trial.reports:
                report.settled = True
            trial.changes = [item for item in trial.changes if item["reports"] < record["reports"]]
            if record.get("change"):
                trial.changes.append({**record["change"], "reports": record["reports"]})
            trial.attempts += not (trial.state == "paused" and trial.reason == SCHEDULER)
            trial.starts += 1
            trial.clock = trial.clock if record["resumed"] else 0.0
            trial.state, trial.reason, trial.error, trial.verdict = "running", None, None, None
            trial.spans.append(Span(record["slot"], record["time"]))
            trial.device, trial.precision = record["device"], record["precision"]
        case "report":
            metrics = {name: float(value) for name, value in record["metrics"].items()}
            weights = record.get("weights")
            trial.reports.append(
                Report(record["step"], record["progress"], metrics, record["time"], weights, not weights)
            )
            trial.saves |= record.get("saves", False)
        case "checkpoint":
            name = record["name"]
            trial.checkpoints[name] = Checkpoint(name, record["step"], record["reports"], record["resumable"])
            trial.saves |= record["resumable"]
            for report in trial.reports[max(record["reports"] - 1, 0) : record["reports"]]:
                report.settled |= report.weights == name
        case "drop":
            trial.checkpoints.pop(record["name"], None)
        case "artifact":
            trial.artifacts[record["name"]] = None
        case "state":
            trial.state, trial.reason = record["state"], record.get("reason")
            trial.error, trial.verdict = record.get("error"), record.get("verdict")
            trial.seconds += record.get("seconds", 0.0)
            trial.clock += record.get("seconds", 0.0)
            trial.modules = record.get("modules") or trial.modules
            if trial.spans and trial.spans[-1].end is None:
                trial.spans[-1].end = record["time"]
            if trial.state in ENDED and not any(report.settled for report in trial.reports):
                for report in trial.reports:
                    report.settled = True
