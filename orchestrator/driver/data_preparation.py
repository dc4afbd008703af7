"""Has the data of trials that need an accelerator prepared on CPUs first, so that no accelerator waits for it.

Trials with the same data key are taken to use the same data. Where that is wrong, or where a task cannot run, the
trial finds nothing in the store's cache and prepares its data itself.
"""

import enum
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from orchestrator.core.assignment import Assignment, AttemptOptions
from orchestrator.core.data_task import DataOutcome
from orchestrator.core.messages import Failed
from orchestrator.core.values import digest, flatten, is_within
from orchestrator.driver.assignments import FileTransfer, build_assignment
from orchestrator.driver.background import BackgroundTasks
from orchestrator.driver.capacity import Capacity, Shape
from orchestrator.driver.coordinator import Coordinator
from orchestrator.driver.events import DataPrepared
from orchestrator.recipes.recipe import Recipe
from orchestrator.search.planner import Planner
from orchestrator.spec.trials import TrialSpec
from orchestrator.store.backends.factory import open_files
from orchestrator.store.backends.protocol import LONGEST_OUTAGE
from orchestrator.store.cache import ROOT, SharedCache

log = logging.getLogger(__name__)
DATA_KEYS = ("data", "model.name", "model.revision", "model.trust_remote_code", "train.load", "fold", "folds")
KEYS_WITHOUT_BEARING_ON_FAULTS = ("optimizer", "seed")
KEY_DIGEST_LENGTH = 32
# Lines of progress come less often as a preparation goes on.
MIN_SECONDS_BETWEEN_LINES = 3.0
MAX_SECONDS_BETWEEN_LINES = 30.0
LINES_PER_ELAPSED_TIME = 20


class DataTask(NamedTuple):
    """The preparation of one trial's data."""

    trial: TrialSpec
    shape: Shape  # of the trial's group, whose variables and packages the task gets
    assignment: Assignment
    stall_limit: float  # in seconds


RunDataTask = Callable[[DataTask, Callable[[str], None]], DataOutcome]  # blocks, and passes on lines of progress


class DataState(enum.Enum):
    """Whether a trial's data lets it start."""

    READY = enum.auto()
    PENDING = enum.auto()
    FAULTY = enum.auto()


class _Request(NamedTuple):
    trial: TrialSpec
    since: float


class ProgressLines:
    """Shows some of the lines of progress that arrive, each only once."""

    def __init__(self) -> None:
        self._last_line = ""
        self._began = -math.inf
        self._shown_at = -math.inf

    def show(self, line: str) -> None:
        """Log a line, unless another was shown a moment ago."""
        now = time.monotonic()
        if now - self._shown_at > 2 * MAX_SECONDS_BETWEEN_LINES:  # this is another preparation
            self._began = now
        pause = (now - self._began) / LINES_PER_ELAPSED_TIME
        pause = min(max(pause, MIN_SECONDS_BETWEEN_LINES), MAX_SECONDS_BETWEEN_LINES)
        if line != self._last_line and now - self._shown_at >= pause:
            log.info(line)
            self._last_line = line
            self._shown_at = now


class DataPreparation:
    """Knows whose data is prepared, and runs one task at a time for the rest, since each uses all of a node's cores.

    Attributes:
        run_task: Runs a task on the cluster. Without it, every trial prepares its own data.
    """

    def __init__(self, coordinator: Coordinator, background: BackgroundTasks) -> None:
        self.run_task: RunDataTask | None = None
        self.progress = ProgressLines()
        self._coordinator = coordinator
        self._background = background
        self._data_keys: dict[str, str] = {}  # by the trial's id
        self._ready: set[str] = set()  # data keys
        self._faults: dict[str, Failed] = {}  # by `_fault_key`
        self._requests: dict[str, _Request] = {}  # by data key, in the order in which they run
        self._up_front: set[str] = set()  # the data keys of those that come before any accelerator
        self._running: str | None = None  # the data key of the task that runs

    def applies_to(self, trial: TrialSpec, capacity: Capacity) -> bool:
        """Tell whether a trial's data is prepared before the trial gets a group on this cluster."""
        has_preparer = type(trial.recipe).data_preparer is not Recipe.data_preparer  # a call would import libraries
        return self.run_task is not None and has_preparer and capacity.shape(trial).device != "cpu"

    @property
    def has_ready_data(self) -> bool:
        """Whether any trial's data lets it start."""
        return bool(self._ready) and not self._up_front

    def request_up_front(self, trials: Iterable[TrialSpec]) -> None:
        """Ask for the data of these trials. No trial's data counts as ready until all of it has been seen to."""
        for trial in trials:
            self.request(trial)
        self._up_front = set(self._requests)

    def request(self, trial: TrialSpec) -> DataState:
        """Return the state of a trial's data, and ask for it to be prepared if nothing is known of it."""
        data_key = self._data_key(trial)
        if data_key in self._ready:
            return DataState.PENDING if self._up_front else DataState.READY
        if self._faults and _fault_key(trial) in self._faults:
            return DataState.FAULTY
        self._requests.setdefault(data_key, _Request(trial=trial, since=time.monotonic()))
        return DataState.PENDING

    def forget_requests(self) -> None:
        """Forget the data that no task has begun with, since an edited spec may have no use for it."""
        self._requests = {key: request for key, request in self._requests.items() if key == self._running}
        self._up_front &= self._requests.keys()

    def seconds_pending(self, trial: TrialSpec) -> float:
        """Return how long ago a trial's data was asked for, or 0 if it is not being waited for."""
        request = self._requests.get(self._data_key(trial))
        return time.monotonic() - request.since if request else 0.0

    def fault(self, trial: TrialSpec) -> Failed:
        """Return the error of a trial whose data is faulty."""
        return self._faults[_fault_key(trial)]

    def next_trial(self) -> TrialSpec | None:
        """Return the trial whose data is to be prepared next, or None if there is none or a task is running."""
        if self._running or not self._requests:
            return None
        return next(iter(self._requests.values())).trial

    def start(self, trial: TrialSpec, shape: Shape, uploads: dict[str, tuple[str, str]]) -> None:
        """Begin to prepare the data of `next_trial`, whose names must be pinned. DataPrepared follows."""
        coordinator = self._coordinator
        pins = coordinator.journal.history.pins
        assignment = build_assignment(
            trial,
            coordinator.spec,
            trial_id=trial.id,
            store=coordinator.journal.store,
            pins=pins,
            judge_every_report=False,
            options=AttemptOptions(),
            files=FileTransfer(uploads=uploads),
        )
        task = DataTask(
            trial=trial, shape=shape, assignment=assignment, stall_limit=coordinator.limits.stall or math.inf
        )
        commits = [pins.get(name.pin) for name in trial.config.hub_names()]
        versions = [trial.recipe.name, trial.recipe.revision, trial.recipe.data_revision]
        receipt = f"{ROOT}/prepared/{digest([self._data_key(trial), commits, versions], KEY_DIGEST_LENGTH)}.txt"
        self._running = self._data_key(trial)
        self._background.run(functools.partial(self._run_unless_cached, task, receipt))

    def _run_unless_cached(self, task: DataTask, receipt: str) -> DataPrepared:
        """Run a task, unless the entries that an earlier one has listed in the file `receipt` all exist still."""
        assert self.run_task
        cache = SharedCache(open_files(task.assignment.storage.store, patience=LONGEST_OUTAGE))
        listed = cache.files.read(receipt)
        if listed and all(cache.has(entry) for entry in listed.decode(errors="replace").split("\n")):
            return DataPrepared(trial=task.trial, outcome=DataOutcome())
        log.info(f"Preparing the data on CPUs, before a {task.shape.device} is taken for it.")
        outcome = self.run_task(task, self.progress.show)
        if outcome.entries:
            cache.files.write(receipt, "\n".join(outcome.entries).encode())
        return DataPrepared(trial=task.trial, outcome=outcome)

    def finish(self, event: DataPrepared) -> None:
        """Take in how a task has ended."""
        data_key = self._data_key(event.trial)
        self._running = None
        del self._requests[data_key]
        self._up_front.discard(data_key)
        if event.outcome.fault:
            self._faults[_fault_key(event.trial)] = event.outcome.fault
            return
        self._ready.add(data_key)
        if event.outcome.obstacle:
            self._coordinator.warnings.warn_once(
                f"The data could not be prepared on CPUs, so the trial prepares it. {event.outcome.obstacle}"
            )

    def _data_key(self, trial: TrialSpec) -> str:
        if trial.id not in self._data_keys:
            self._data_keys[trial.id] = _digest_of_keys(trial, lambda key: is_within(key, DATA_KEYS))
        return self._data_keys[trial.id]


def _fault_key(trial: TrialSpec) -> str:
    """Return a digest that trials share only if a fault in the data of one is certain to be the other's too."""
    return _digest_of_keys(trial, lambda key: not is_within(key, KEYS_WITHOUT_BEARING_ON_FAULTS))


def _digest_of_keys(trial: TrialSpec, counts: Callable[[str], bool]) -> str:
    """Return a digest of some of a trial's dotted keys: their values, and the content of the files that they name."""
    values = {key: value for key, value in flatten(trial.shown()).items() if counts(key)}
    contents = {key: file.identity for key, file in trial.inputs.items() if counts(key)}
    return digest([values, contents], KEY_DIGEST_LENGTH)


def known_trials(planner: Planner) -> list[TrialSpec]:
    """Return trials that stand for all the data that the sweep is known to need: queued ones, and unfinished cells'.

    A cell whose data the sampler chooses has none, since the data of its example may never be drawn.
    """
    examples = [cell.planned.first for cell in planner.cells.values() if cell.left]
    with_fixed_data = [trial for trial in examples if not any(is_within(key, DATA_KEYS) for key in trial.point)]
    return [*(trial.spec for trial in planner.ready), *with_fixed_data]
