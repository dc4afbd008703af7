"""Shows each attempt in Ray's dashboard, as a task that has the trial's name and the trial's output as its log.

The task is a call that rank 0 makes to its own actor. It computes nothing, and lasts as long as the attempt. Ray notes
the size of the worker's log when a task begins and when it ends, and shows what lies between as the task's log.
"""

import contextlib
import os
import queue
import threading
from dataclasses import dataclass, field

import ray

from orchestrator.cluster import hooks
from orchestrator.cluster.hooks import task_events
from orchestrator.core.assignment import Assignment
from orchestrator.core.errors import TrialError
from orchestrator.core.formatting import printable
from orchestrator.core.redaction import Redactor
from orchestrator.tracking import naming
from orchestrator.worker.descriptor_filter import STDERR, STDOUT, DescriptorFilter

PATIENCE = 10.0  # seconds for which a trial waits for its task to begin or to end
# A worker tells Ray's head of its tasks once a second. If it is killed sooner, its last task stays failed or unknown.
REPORT_DELAY = 1.25
MAX_ERROR_CHARACTERS = 3000  # Ray's head keeps the error of each task in memory


@dataclass
class _Signals:
    """What an attempt and its task tell each other."""

    has_begun: threading.Event = field(default_factory=threading.Event)
    has_ended: threading.Event = field(default_factory=threading.Event)
    error: str | None = None


_awaiting_their_tasks: queue.SimpleQueue[_Signals] = queue.SimpleQueue()


def are_wanted() -> bool:
    """Tell whether this cluster records its tasks. An embedded one without a dashboard does not."""
    return os.environ.get("RAY_task_events_report_interval_ms") != "0" and hooks.TRIAL_TASKS.on  # noqa: SIM112


def task_name(assignment: Assignment) -> str:
    """Return a name such as `demo/9c092e364e20 depth=2 lr=0.001`, without secrets."""
    redact = Redactor(assignment.environment.secrets)
    values = {key: redact(value) for key, value in assignment.varied_values.items()}  # before any is shortened
    words = [f"{assignment.storage.sweep}/{assignment.id}", naming.describe_values(values, list(values))]
    if assignment.task.evaluation:
        words.append(f"(evaluation {assignment.task.evaluation.name})")
    elif assignment.start_count > 1:
        words.append(f"(start {assignment.start_count})")
    return _encodable(printable(redact(" ".join(word for word in words if word))))


def _encodable(text: str) -> str:
    """Escape what UTF-8 cannot hold, such as the undecodable bytes of a file's name. Ray would refuse that."""
    return text.encode(errors="backslashreplace").decode()


class TrialTasks:
    """The tasks of one worker, one after another. Making this joins the worker's standard error to its output.

    Attributes:
        descriptor_filter: The filter through which all of the worker's output goes.
    """

    def __init__(self) -> None:
        # A task's page opens on its standard error, and `ray logs task` gives its output. Both are to show everything.
        os.dup2(STDOUT, STDERR)
        task_events.record_one_log_for_each_task()
        self.descriptor_filter = DescriptorFilter()
        self._actor = ray.get_runtime_context().current_actor
        self._signals = _Signals()
        self._task: ray.ObjectRef | None = None

    def begin(self, assignment: Assignment) -> None:
        """Start an attempt's task, and wait until it runs, so that its log holds the attempt's first line."""
        self._signals = _Signals()
        _awaiting_their_tasks.put(self._signals)
        self._task = task_events.call_beside_other_calls(self._actor, _last_for_one_attempt, task_name(assignment))
        self._signals.has_begun.wait(PATIENCE)

    def fail(self, error: str) -> None:
        """Add an error that holds no secrets to the log, and let the task fail with it when it ends."""
        error = _encodable(error)
        with contextlib.suppress(OSError):
            os.write(STDOUT, f"{error}\n".encode())
        self._signals.error = self._signals.error or error[-MAX_ERROR_CHARACTERS:]

    def end(self) -> None:
        """End the task once the log has all that was printed, and wait until it has ended."""
        self.descriptor_filter.drain()
        self._signals.has_ended.set()
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._task, timeout=PATIENCE)


def _last_for_one_attempt(worker: object) -> None:
    """Wait until the attempt has ended, and raise its error if it has one. This runs as the task."""
    signals = _awaiting_their_tasks.get()
    signals.has_begun.set()
    signals.has_ended.wait()
    if signals.error:
        raise TrialError(signals.error)
