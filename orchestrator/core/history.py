"""What a sweep's ledger says. Applying its records in order is the only way that this state changes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from orchestrator.core import records
from orchestrator.core.errors import SpecError
from orchestrator.core.records import Checkpoint, Definition, Exploit, Reason, Record, Report, Run, State
from orchestrator.core.values import is_number

STATES: tuple[State, ...] = get_args(State)
ENDED: tuple[State, ...] = ("completed", "pruned", "diverged", "cancelled")
DEVICE_AXES = frozenset(("resources.accelerator", "resources.accelerator_type", "train.precision"))
UNFINISHED = ("pending", "running", "paused")
MIXED = "mixed"  # in place of a digest, where a trial has run two versions of a module


def device_text(device: str | None, precision: str | None) -> str:
    """Stored micro batches and fork points are found again by it."""
    return " in ".join(filter(None, (device, precision)))


@dataclass(slots=True)
class Span:
    """When and where one attempt ran."""

    slot: int
    start: float
    end: float | None = None
    number: int = 0  # of the record that began it


class Part(NamedTuple):
    """A file of a trial's logged metrics."""

    name: str
    rows: int
    first: int  # the numbers of its first and last records
    last: int


class Usage(NamedTuple):
    device_hours: float = 0.0
    cost: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        return cls(*map(sum, zip(*parts, strict=True)))


@dataclass(slots=True, eq=False)
class TrialRecord(Definition):
    state: State = "pending"
    reason: Reason | None = None
    verdict: Any = None
    error: str | None = None
    attempts: int = 0  # as the results count them: going on after a scheduler's pause is not a new one
    starts: int = 0
    seconds: float = 0.0
    clock: float = 0.0  # the seconds since it last started from nothing, which limits.trial_time bounds
    saves: bool = False
    device: str | None = None
    precision: str | None = None
    modules: dict[str, str] = field(default_factory=dict)
    revision: int = 0  # of its recipe, when it last started from nothing
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    failed_at: float = -1.0  # the furthest progress at which it has failed, or had to start again
    retractions: int = 0
    origin: records.Origin | None = None
    scale: list[float] = field(default_factory=list)  # a built-in recipe's steps in an epoch, and tokens in a step
    step: int = 0  # that its latest attempt is known to have come to
    trained: int = 0  # steps in all its attempts, without those that it took over
    micro_batches: dict[str, int] = field(default_factory=dict)  # by shape, where lowered to fit. The latest is last
    attributions: dict[str, int | None] = field(default_factory=dict)
    judged: records.Verdict | None = None  # in the attempt that runs
    asides: list[str] = field(default_factory=list)  # the sweeps that hold what it did before each refresh
    bills: list[list[Any]] = field(default_factory=list)  # seconds, devices and price, from before those changed
    old_bills: list[list[Any]] = field(default_factory=list)  # the same, from before a refresh
    reports: list[Report] = field(default_factory=list)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    changes: list[Exploit] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    logs: list[records.Log] = field(default_factory=list)  # those that are not in a part yet
    # The trial's records are numbered, so that a tracker can note how far it has come.
    count: int = 0
    artifacts: dict[str, int] = field(default_factory=dict)  # the number of each one's latest record
    logged_params: dict[str, list[Any]] = field(default_factory=dict)  # the number and the value
    void_reports: int = 0  # the number of the last record that took reports back
    void_logs: int = 0  # and of the last that took logs back too
    memo: dict[Any, Any] = field(default_factory=dict)  # of what is costly to derive. It is not stored
    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    @property
    def progress(self) -> float:
        return self.reports[-1].progress if self.reports else 0.0

    @property
    def resume_point(self) -> Checkpoint | None:
        return next((item for item in reversed(self.checkpoints.values()) if item.resumable), None)

    @property
    def shared_steps(self) -> int:
        """How many of its steps another trial has trained. A scheduler may have stopped it before the fork."""
        if not self.origin:
            return 0
        stopped = self.state == "pruned" and self.reports
        return min(self.origin["step"], self.reports[-1].step) if stopped else self.origin["step"]

    @property
    def last_heard(self) -> float:
        """The latest time at which a trial that has started is known to have run."""
        return self.spans[-1].end or max([self.spans[-1].start, *(report.time for report in self.reports[-1:])])

    @property
    def busy_seconds(self) -> float:
        """In slots, with the attempt that runs."""
        return self.seconds + (self.last_heard - self.spans[-1].start if self.state == "running" else 0)

    @property
    def ran_on(self) -> str:
        return device_text(self.device, self.precision)

    def resource(self, name: str) -> float:
        """A count under `resources`. One from the environment is not stored, and is taken as one."""
        value = self.config.get("resources", {}).get(name)
        return value if is_number(value) else 1

    @property
    def devices(self) -> float:
        """A CPU worker counts as one."""
        return self.resource("workers") * (1 if self.device == "cpu" else self.resource("devices"))

    @property
    def price(self) -> float | None:
        price = self.config.get("resources", {}).get("price")
        return price if is_number(price) else None

    def open_bill(self, seconds: float) -> list[Any]:
        """For as much of its `seconds` as no earlier bill covers."""
        return [seconds - sum(bill[0] for bill in self.bills), self.devices, self.price]

    def usage(self, price: float | None, ever: bool = False, now: float | None = None) -> Usage:
        """`price` is for time that had none. `ever` adds what a refresh has set aside. A run counts up to `now`."""
        running = now is not None and self.state == "running"
        seconds = self.seconds + (now or 0) - self.spans[-1].start if running else self.busy_seconds
        bills = [*self.old_bills * ever, *self.bills, self.open_bill(seconds)]
        hours = [(time * devices / 3600, (price or 0) if own is None else own) for time, devices, own in bills]
        return Usage.total(Usage(amount, amount * rate) for amount, rate in hours)

    @property
    def ending(self) -> records.StateChange | None:
        """What the scheduler has decided, once the checkpoints that go with it are stored."""
        if not self.judged or not self.reports[-1].settled:
            return None
        if self.judged.state == "pruned":
            return records.StateChange(self.id, "pruned", verdict=self.judged.settings)
        saved = self.resume_point and self.resume_point.reports == len(self.reports)
        return records.StateChange(self.id, "paused", "scheduler") if saved else None

    def weights_step(self, report: Report, saves_unasked: bool = False) -> int | None:
        """The step that a report's weights are of. None if that is unknown."""
        return self.attributions.get(report.weights or "", None if saves_unasked else report.step)

    def add_modules(self, modules: dict[str, str]) -> None:
        self.modules |= {name: x if self.modules.get(name, x) == x else MIXED for name, x in modules.items()}

    def _reach(self, step: int) -> None:
        self.trained += max(step - self.step, 0)
        self.step = max(step, self.step)

    def _set_out(self, start: records.Start) -> None:
        if self.starts == 1 or not start.resumed or start.origin:
            self.clock, self.modules, self.warnings, self.revision = 0.0, {}, {}, start.revision
            self.origin = start.origin
        if start.origin:
            self.step, self.clock = start.origin["step"], start.origin["seconds"]
        elif start.change:
            self.step = start.change["step"]
        else:
            self.step = self.resume_point.step if start.resumed and self.resume_point else 0

    def apply(self, record: Record) -> None:
        self.count += 1
        match record:
            case records.Log():
                record.number, record.attempt = self.count, self.starts
                self.logs += [record] * bool(record.metrics)
            case records.Start():
                del self.reports[record.reports :]
                for report in self.reports:
                    report.settled = True
                self.changes = [item for item in self.changes if item["reports"] < record.reports]
                if record.change:
                    self.changes.append({**record.change, "reports": record.reports, "attempt": self.starts + 1})
                self.attempts += not (self.state == "paused" and self.reason == "scheduler")
                self.starts += 1
                self.micro_batches = {} if self.state == "failed" else self.micro_batches
                self._set_out(record)
                self.state, self.reason, self.error, self.verdict = "running", None, None, None
                self.spans.append(Span(record.slot, record.time, None, self.count))
                self.device, self.precision = record.device, record.precision
            case Report():
                record.settled, record.number = not record.weights, self.count
                self.reports.append(record)
                self.saves |= record.saves
                self._reach(record.step)
            case records.Measured():
                self.scale, self.step = [record.steps_per_epoch, record.tokens_per_step], record.step
            case Checkpoint():
                self.checkpoints[record.name] = record
                self.saves |= record.resumable
                self._reach(record.step)
                for report in self.reports[max(record.reports - 1, 0) : record.reports]:
                    report.settled |= report.weights == record.name
            case records.Drop():
                self.checkpoints.pop(record.name, None)
            case records.Artifact():
                self.artifacts[record.name] = self.count
            case records.Params():
                self.logged_params = {name: [self.count, x] for name, x in record.values.items()} | self.logged_params
            case records.Verdict():
                self.judged = record
            case records.Imported():
                self.add_modules(record.modules)
            case records.Warned():
                self.warnings.setdefault(record.topic or record.text, record.text)
            case records.MicroBatch():
                self.micro_batches.pop(record.shape, None)
                self.micro_batches[record.shape] = record.size
            case records.Attribution():
                self.attributions |= record.steps
            case records.Retraction():
                self.failed_at = max(self.failed_at, self.progress) if record.restarted else -1.0
                self.reports, self.retractions = [], self.retractions + 1
                self.trained = self.trained if record.restarted else max(self.trained - self.step, 0)
                self.step, self.origin = 0, None
                self.void_reports, self.void_logs = self.count, self.count if record.restarted else self.void_logs
            case records.StateChange():
                self.judged = None
                self._reach(record.step)
                self.failed_at = max(self.failed_at, self.progress) if record.state == "failed" else self.failed_at
                self.state, self.reason = record.state, record.reason
                self.error, self.verdict = record.error, record.verdict
                self.seconds += record.seconds
                self.clock += record.seconds
                self.add_modules(record.modules or {})
                if self.spans and self.spans[-1].end is None:
                    self.spans[-1].end = record.time
                if self.state in ENDED and not any(report.settled for report in self.reports):
                    for report in self.reports:
                        report.settled = True


def _defining(trial: Definition) -> dict[str, Any]:
    return {name: getattr(trial, name) for name in Definition.__match_args__}


class History:
    def __init__(self) -> None:
        self.trials: dict[str, TrialRecord] = {}
        self.runs: list[Run] = []
        self.pins: dict[str, str] = {}
        self.notes: dict[str, list[dict[str, Any]]] = {}  # the schedulers', by trial
        self.counts: Counter[State] = Counter()
        self.count = 0  # of all records

    @property
    def members(self) -> list[TrialRecord]:
        """The trials that lay inside the space of the latest run."""
        return [self.trials[name] for name in self.runs[-1].trials] if self.runs else []

    def find(self, start: str) -> TrialRecord:
        """The trial whose id begins so."""
        found = [trial for name, trial in self.trials.items() if start and name.startswith(start)]
        if len(found) != 1:
            raise SpecError(f"{len(found) or 'No'} trials of this sweep have an id that begins with {start!r}.")
        return found[0]

    def apply(self, record: Record) -> None:
        self.count += 1
        if isinstance(record, Run):
            record.trials = dict.fromkeys(record.members)
            self.runs.append(record)
        elif isinstance(record, records.RunEnd):
            self.runs[-1].end = record
        elif isinstance(record, records.Pin):
            self.pins[record.name] = record.commit
        elif isinstance(record, Definition):
            fields = _defining(record)
            if record.id not in self.trials:
                self.trials[record.id] = TrialRecord(**fields)
                self.counts["pending"] += 1
            trial = self.trials[record.id]
            bill = trial.open_bill(trial.seconds)
            for name, value in fields.items():
                setattr(trial, name, value)
            if bill[0] > 0 and bill != trial.open_bill(trial.seconds):
                trial.bills.append(bill)
            trial.count += 1
            if self.runs:
                self.runs[-1].trials[record.id] = None
        elif isinstance(record, records.Note):
            self.notes.setdefault(record.id, []).append(record.facts)
        elif isinstance(record, records.Refresh):
            old = self.trials[record.id]
            bills = [*old.old_bills, *old.bills, old.open_bill(old.seconds)]
            self.trials[old.id] = TrialRecord(**_defining(old), asides=[*old.asides, record.aside], old_bills=bills)
            self.notes.pop(old.id, None)
            self.counts[old.state] -= 1
            self.counts["pending"] += 1
        else:
            trial = self.trials[record.id]
            self.counts[trial.state] -= 1
            trial.apply(record)
            self.counts[trial.state] += 1
            if isinstance(record, records.Start) and (taken := record.change or record.origin):
                if donor := self.trials.get(taken["donor"]):  # its weights came from its code
                    trial.add_modules(donor.modules)
                    trial.revision, trial.scale = min(trial.revision, donor.revision), donor.scale

    def abandoned(self) -> list[Record]:
        """The records that end the running attempts, for when their driver has died."""
        found: list[Record] = []
        for trial in (x for x in self.trials.values() if x.state == "running"):
            ending = trial.ending or records.Abandoned(trial.id, "paused", "interrupt")
            ending.time, ending.seconds = trial.last_heard, trial.last_heard - trial.spans[-1].start
            found.append(ending)
        return found
