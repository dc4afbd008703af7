"""Holds all that the ledger says about one trial.

The "ledger" is the sweep's append-only log of records. An "attempt" is one stay of a trial in a "slot", the place of
one worker group. A "bill" is a stretch of a trial's time at one count of devices and one price. A "refresh" makes a
trial begin anew, and archives what it did before.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from orchestrator.core import records
from orchestrator.core.reads import Ranges, merge_ranges
from orchestrator.core.records import Checkpoint, Definition, Exploit, Reason, Report, State, StateChange
from orchestrator.core.series import SeriesChoice
from orchestrator.core.usage import Bill, Usage
from orchestrator.core.values import is_number

STATES: tuple[State, ...] = get_args(State)
ENDED: tuple[State, ...] = ("completed", "pruned", "diverged", "cancelled")  # a rerun tries a failed trial again
UNFINISHED: tuple[State, ...] = ("pending", "running", "paused")
MIXED = "mixed"  # stands in place of a module's digest, when a trial has run two versions of that module


def describe_device(device: str | None, precision: str | None) -> str:
    """Return a text such as "H100 in bf16".

    The text is stored, as part of the key that finds a lowered micro batch size or a checkpoint that trials can share.
    So keep its form.
    """
    return " in ".join(part for part in (device, precision) if part)


@dataclass(slots=True)
class Span:
    """When and where one attempt ran."""

    slot: int
    start: float
    end: float | None = None
    number: int = 0  # of the record that began the attempt


class MetricsFile(NamedTuple):
    """One Parquet file of a trial's logged metrics."""

    name: str
    rows: int
    first: int  # the number of its first record
    last: int  # the number of its last record


class LoggedParam(NamedTuple):
    """A param that the trial's code gave to its own tracker."""

    number: int  # of the record that brought it
    value: str


class Status(NamedTuple):
    """A trial's state, with what explains it."""

    state: State
    reason: Reason | None
    error: str | None


@dataclass(slots=True, eq=False)
class TrialRecord(Definition):
    """One trial's definition, with the state that its records have given it.

    Snapshots store these fields by name and in this order, so they are part of the store's format. In a History,
    `state`, `reason` and `error` are those under the present objectives, and `ledger_status` gives the stored ones.
    """

    state: State = "pending"
    reason: Reason | None = None
    verdict: Any = None  # the settings under which it was pruned, or the time limit that cancelled it
    error: str | None = None
    attempts: int = 0  # as the results count them: going on after a scheduler's pause is not a new one
    starts: int = 0  # every start, also after a scheduler's pause
    seconds: float = 0.0  # in all attempts that have ended
    clock: float = 0.0  # the seconds since it last started from nothing, which limits.trial_time bounds
    saves: bool = False  # whether its code has offered a way to save
    device: str | None = None
    precision: str | None = None
    modules: dict[str, str] = field(default_factory=dict)  # what formats 1 and 2 have in place of `reads`
    reads: Ranges = field(default_factory=list)  # its rows of the sweep's ReadTable
    revision: int = 0  # of its recipe, when it last started from nothing
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    failed_at: float = -1.0  # the furthest progress at which it has failed, or had to start again
    retractions: int = 0
    origin: records.Origin | None = None  # the trial that trained its first steps
    scale: list[float] = field(default_factory=list)  # the steps in an epoch, and the tokens in a step, once measured
    step: int = 0  # the furthest that its latest attempt is known to have reached
    trained: int = 0  # the steps in all its attempts, without those that it took over from another trial
    micro_batches: dict[str, int] = field(default_factory=dict)  # by shape, where lowered to fit. The latest is last
    attributions: dict[str, int | None] = field(default_factory=dict)  # the step of each copied checkpoint
    judged: records.Verdict | None = None  # the scheduler's decision in the attempt that runs
    archived_sweeps: list[str] = field(default_factory=list)  # these hold what it did before each refresh
    bills: list[Bill] = field(default_factory=list)  # its time before each change of its devices or their price
    old_bills: list[Bill] = field(default_factory=list)  # its time before a refresh
    reports: list[Report] = field(default_factory=list)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)  # by name, oldest first
    set_aside: list[str] = field(default_factory=list)  # checkpoints that are kept although their reports are void
    changes: list[Exploit] = field(default_factory=list)  # the new values that PBT gave it
    spans: list[Span] = field(default_factory=list)
    parts: list[MetricsFile] = field(default_factory=list)
    logs: list[records.Log] = field(default_factory=list)  # those that are not in a metrics file yet
    count: int = 0  # of its records. They are numbered so that a tracker can note how far it has come
    artifacts: dict[str, int] = field(default_factory=dict)  # the number of each one's latest record
    logged_params: dict[str, LoggedParam] = field(default_factory=dict)
    void_reports: int = 0  # the number of the last record that took reports back
    void_logs: int = 0  # the number of the last record that took logs back too
    scored_at_last: bool = False  # it has said that its program is scored by its last value
    sweep_scores_last: bool = False  # what all trials together show of that. The history sets it. Not stored
    series: dict[str, SeriesChoice] = field(default_factory=dict)  # how its latest attempt read each objective
    last_logged: records.Metrics = field(default_factory=dict)  # the latest value of each metric that it has logged
    evaluations: dict[str, records.Evaluation] = field(default_factory=dict)  # by name
    past_evaluations: list[records.Evaluation] = field(default_factory=list)  # those that were replaced or set aside
    cache: dict[str, Any] = field(default_factory=dict)  # for what is costly to derive. It is not stored
    stored_status: Status | None = None  # the ledger's, only while the present objectives give another. Not stored

    # Records are compared and hashed by identity, unlike the Definition that they extend.
    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]

    @property
    def ledger_status(self) -> Status:
        """The status that the trial's records gave it, under the objectives of their time."""
        return self.stored_status or Status(state=self.state, reason=self.reason, error=self.error)

    def show_status(self, status: Status) -> None:
        """Take on the status that the present objectives give, and remember the ledger's if that is another."""
        stored = self.ledger_status
        self.stored_status = None if status == stored else stored
        self.state = status.state
        self.reason = status.reason
        self.error = status.error

    @property
    def pruned_itself(self) -> bool:
        """Whether a rule in the trial's own code has pruned it, which holds under any scheduler."""
        return self.state == "pruned" and self.reason == "request"

    @property
    def progress(self) -> float:
        """The progress of the latest report, or zero before the first."""
        return self.reports[-1].progress if self.reports else 0.0

    @property
    def resume_point(self) -> Checkpoint | None:
        """The latest checkpoint that the trial could continue from."""
        return next((saved for saved in reversed(self.checkpoints.values()) if saved.resumable), None)

    @property
    def shared_steps(self) -> int:
        """The number of this trial's first steps that it took over from another trial's checkpoint.

        If a scheduler pruned it at one of the reports that it took over, only the steps up to that report count.
        """
        if not self.origin:
            return 0
        if self.state == "pruned" and self.reports:
            return min(self.origin["step"], self.reports[-1].step)
        return self.origin["step"]

    @property
    def last_heard(self) -> float:
        """The latest time at which the trial is known to have run. It must have started."""
        latest = self.spans[-1]
        if latest.end:
            return latest.end
        return max(latest.start, self.reports[-1].time) if self.reports else latest.start

    @property
    def busy_seconds(self) -> float:
        """The time that the trial has spent in slots, including the attempt that is running."""
        if self.state != "running":
            return self.seconds
        return self.seconds + (self.last_heard - self.spans[-1].start)

    @property
    def could_save(self) -> bool:
        """Whether the trial's code has saved weights or offered to, so that training it again would give some."""
        return self.saves or any(report.weights for report in self.reports)

    @property
    def evaluation_seconds(self) -> float:
        """The time for which evaluations of its weights have held a slot."""
        return sum(result["seconds"] for result in (*self.evaluations.values(), *self.past_evaluations))

    def evaluations_of(self, report: Report | None) -> dict[str, records.Evaluation]:
        """Return the trial's evaluations that are of a report's weights, by name."""
        if report is None:
            return {}
        return {
            name: result for name, result in self.evaluations.items() if result["weights"] == (report.weights or "")
        }

    def metrics_of(self, report: Report | None) -> records.Metrics:
        """Return a report's metrics, together with those of the evaluations of its weights."""
        metrics = report.metrics if report else {}
        for result in self.evaluations_of(report).values():
            metrics = metrics | result["metrics"]
        return metrics

    @property
    def ran_on(self) -> str:
        """The device and the precision of its latest attempt, as one text."""
        return describe_device(self.device, self.precision)

    def resource(self, name: str) -> float:
        """Return the number under `resources.NAME` in the trial's configuration, or 1 if none is stored.

        A value that came from an environment variable is not stored, so it gives 1 too.
        """
        value = self.config.get("resources", {}).get(name)
        return value if is_number(value) else 1

    @property
    def devices(self) -> float:
        """The number of devices that the trial holds while it runs. A CPU worker counts as one."""
        per_worker = 1 if self.device == "cpu" else self.resource("devices")
        return self.resource("workers") * per_worker

    @property
    def price(self) -> float | None:
        """The price of a device hour in its stored configuration, if there is one."""
        price = self.config.get("resources", {}).get("price")
        return price if is_number(price) else None

    def open_bill(self, total_seconds: float) -> Bill:
        """Return a bill at the present devices and price, for the part of `total_seconds` that `bills` do not cover."""
        billed_seconds = sum(bill.seconds for bill in self.bills)
        return Bill(seconds=total_seconds - billed_seconds, devices=self.devices, price=self.price)

    def usage(self, price: float | None, ever: bool = False, now: float | None = None) -> Usage:
        """Return the device hours and the money that the trial has used.

        Args:
            price: The price of a device hour, for time that had none.
            ever: Also count the time that a refresh has archived.
            now: Count a running attempt up to this time, and not only up to its latest report.
        """
        if now is not None and self.state == "running":
            seconds = self.seconds + now - self.spans[-1].start
        else:
            seconds = self.busy_seconds
        archived = self.old_bills if ever else []
        bills = [*archived, *self.bills, self.open_bill(seconds + self.evaluation_seconds)]
        return Usage.total(bill.usage(price) for bill in bills)

    @property
    def ending(self) -> StateChange | None:
        """The state change that the scheduler's verdict calls for, or None if there is no verdict or it must wait.

        A prune waits until the last report's weights are stored. A pause also waits for a checkpoint at that report
        from which the trial can resume.
        """
        if not self.judged or not self.reports[-1].settled:
            return None
        if self.judged.state == "pruned":
            return StateChange(id=self.id, state="pruned", verdict=self.judged.settings)
        saved = self.resume_point
        if saved and saved.reports == len(self.reports):
            return StateChange(id=self.id, state="paused", reason="scheduler")
        return None

    def weights_step(self, report: Report, saves_unasked: bool = False) -> int | None:
        """Return the step at which a report's weights were saved, or None if that is unknown.

        `saves_unasked` says that the program saves on its own schedule. Its weights may then be older than the report,
        and their step is known only if an Attribution record gave it.
        """
        if report.weights in self.attributions:
            return self.attributions[report.weights]
        return None if saves_unasked else report.step

    def add_reads(self, rows: Ranges) -> None:
        """Note that the trial's result also rests on these rows of the sweep's ReadTable."""
        self.reads = merge_ranges([*self.reads, *rows])

    def add_modules(self, modules: dict[str, str]) -> None:
        """Note the digests of local modules that the trial ran. A module that it ran in two versions becomes MIXED."""
        for name, content in modules.items():
            is_consistent = self.modules.get(name, content) == content
            self.modules[name] = content if is_consistent else MIXED
