"""Connects a Train worker to the driver, through the mailbox actor.

An assignment tells a worker group which attempt of a trial to run. A notice is what the driver asks of that attempt
between its reports: to stop, to pause, or to save at certain steps (its `forks`) for other trials to start from.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, cast

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster import trial_tasks
from orchestrator.core.assignment import Assignment, Storage
from orchestrator.core.evaluation import Measurements
from orchestrator.core.messages import (
    Action,
    Alive,
    Answer,
    AttemptEnded,
    Cancelled,
    Failed,
    GroupReady,
    Message,
    Notice,
    Posted,
    ReadsSeen,
    Reported,
    RunWarning,
    SyncRequest,
    WroteOutside,
)
from orchestrator.core.records import Checkpoint, Log, LogBatch, Params, Warned
from orchestrator.core.redaction import Redactor
from orchestrator.store.backends.factory import open_files
from orchestrator.store.backends.protocol import LONGEST_OUTAGE
from orchestrator.store.cache import SharedCache
from orchestrator.trial.ranks import Ranks
from orchestrator.trial.reporter import TrialStopped

Value = TypeVar("Value")

FLUSH_EVERY = 0.25  # seconds between two batches
PUBLISH_POSITION_EVERY = 2.0  # seconds
MIN_LOGS_IN_BATCH = 100
MAX_UNANSWERED = 2000  # logs and reports, after which the trial waits for the driver


class MailboxLink:
    """A worker's `Link` on Ray.

    Logs, and reports that need no answer, are sent in batches by a side thread, which also listens for notices.

    Attributes:
        pulse: A function whose value changes whenever the trial does something. `train_worker.serve` sets it.
    """

    def __init__(self, mailbox: ActorHandle, group: int, ranks: Ranks, tasks: trial_tasks.TrialTasks | None) -> None:
        """`tasks` is told when each attempt begins, fails and ends, if this worker shows them in Ray's dashboard."""
        self.pulse: Callable[[], object] = lambda: False
        self._mailbox = mailbox
        self._group = group
        self._ranks = ranks
        self._tasks = tasks
        self._report_delay = trial_tasks.REPORT_DELAY if trial_tasks.are_wanted() else 0.0
        self._lock = threading.Lock()  # held while posting, because calls to an async actor may overtake each other
        self._assignment = Assignment("")
        self._use_secrets({})
        self._assignments_taken = 0
        self._requested_assignment: ray.ObjectRef | None = None  # the end of an attempt asks for the next at once
        self._notice: Notice | None = None
        self._batch: list[Message] = []
        self._unanswered = 0
        self._last_pulse = object()
        self._last_post_time = 0.0
        threading.Thread(target=self._listen_and_flush, name="link", daemon=True).start()

    def next_assignment(self, ready: GroupReady) -> Assignment | None:
        """Wait for the next assignment, or return None if the group is closed. The first call also sends `ready`."""
        request = self._requested_assignment
        if request is None:
            news = None if self._assignments_taken else ready
            request = self._mailbox.take.remote(self._group, self._assignments_taken, news)
        assignment: Assignment | None = ray.get(request)
        with self._lock:
            self._assignments_taken += 1
            self._requested_assignment = None
            self._batch = []
            if assignment:
                self._assignment = assignment
                self._use_secrets(assignment.environment.secrets)
        if assignment and self._tasks:
            self._tasks.begin(assignment)
        return assignment

    def _use_secrets(self, secrets: Mapping[str, str]) -> None:
        """Hide these secrets from now on, beside those in this worker's own environment."""
        self._redact = Redactor(secrets)
        self._redact_name = functools.cache(self._redact.data)  # the same few names come with every step

    def tell(self, message: Message) -> None:
        """Send a message, or add it to the next batch if it is of a frequent kind.

        After MAX_UNANSWERED batched messages without an answer, rank 0 blocks until the driver answers, so that a trial
        cannot log faster than the driver reads.
        """
        if self._tasks and isinstance(message, Failed):
            self._tasks.fail(self._redact(message.text))
        if isinstance(message, AttemptEnded):
            self._end_task(message)
        is_first_rank = self._ranks.rank == 0
        may_be_batched = isinstance(message, (Log, Reported)) or (isinstance(message, ReadsSeen) and is_first_rank)
        if not may_be_batched:
            self._post(message)
            return
        with self._lock:
            self._batch.append(message)
            if is_first_rank:
                self._unanswered += 1
        if self._unanswered >= MAX_UNANSWERED:
            self._post(SyncRequest())

    def _end_task(self, ended: AttemptEnded) -> None:
        """End the attempt's task. The driver kills a broken group at once, so any rank lets Ray hear of that first."""
        if self._tasks:
            self._tasks.end()
        if ended.group_broken:
            time.sleep(self._report_delay)

    def ask(self, message: Reported | SyncRequest) -> Answer:
        """Send a message and wait for the driver's answer. Raise TrialStopped if the group is closed instead."""
        answer = self._post(message)
        if not answer:  # the group was closed
            raise TrialStopped
        return answer

    def notice(self) -> Action:
        return self._current_notice().action

    def forks(self) -> frozenset[int]:
        return self._current_notice().forks

    def lent_cores(self) -> int:
        return self._current_notice().loan.cores

    def build(self, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
        return build_entry(self._assignment.storage, cache, key, build)

    def _current_notice(self) -> Notice:
        """Return the latest notice if it is meant for the running attempt, and an empty one otherwise."""
        notice = self._notice
        if notice and notice.attempt_id == self._assignment.attempt_id:
            return notice
        return Notice()

    # The side thread

    def _listen_and_flush(self) -> None:
        """Take in each new notice until the group is closed."""
        with contextlib.suppress(ray.exceptions.RayError):
            while notice := self._wait_for_notice():
                self._notice = notice

    def _wait_for_notice(self) -> Notice | None:
        """Wait for the next notice and return it, or return None once the group is closed.

        While it waits, this sends the batches. It also publishes this rank's position, which is its count of collective
        calls, so that the other ranks can see if it is stuck.
        """
        request = self._mailbox.listen.remote(self._group, self._notice)
        position_published = 0.0
        while True:
            arrived, _ = ray.wait([request], timeout=FLUSH_EVERY)
            if arrived:
                return ray.get(request)
            self._post(*self._sign_of_life())
            if time.monotonic() - position_published > PUBLISH_POSITION_EVERY:
                position_published = time.monotonic()
                self._ranks.publish_position()

    def _sign_of_life(self) -> list[Alive]:
        """Return `[Alive()]` if the trial has posted nothing for a while but its pulse has changed, and else `[]`."""
        has_posted_lately = time.monotonic() - self._last_post_time < self._assignment.options.pulse_every
        if has_posted_lately or not self._assignments_taken:
            return []
        previous_pulse = self._last_pulse
        self._last_pulse = self.pulse()
        return [Alive()] if self._last_pulse != previous_pulse else []

    # Posting

    def _post(self, *messages: Message) -> Answer | None:
        """Send the batch and then these messages. Return the driver's answer, if the last message waits for one."""
        with self._lock:
            outgoing = [self._without_secrets(message) for message in (*_with_log_batches(self._batch), *messages)]
            if not outgoing:
                return None
            self._batch = []
            self._last_post_time = time.monotonic()
            posted = Posted(attempt_id=self._assignment.attempt_id, messages=outgoing)
            if posted.waits:
                self._unanswered = 0
            if isinstance(outgoing[-1], AttemptEnded):  # one call both posts this and asks for the next assignment
                grace = 0.0 if outgoing[-1].group_broken else self._report_delay
                self._requested_assignment = self._mailbox.take.remote(
                    self._group, self._assignments_taken, posted, grace
                )
                return None
            return ray.get(self._mailbox.post.remote(self._group, posted))

    def _without_secrets(self, message: Message) -> Message:
        """Return a message with its secrets hidden. It may be the same object, changed in place.

        The names of objectives and of stored files are not redacted, since both are looked up by name.
        """
        redact = self._redact
        if isinstance(message, Warned | RunWarning | Cancelled | Failed):
            return dataclasses.replace(message, text=redact(message.text))
        if isinstance(message, AttemptEnded) and message.returned:
            message.returned = redact(message.returned)
        elif isinstance(message, WroteOutside):
            message.path = redact(message.path)
        elif isinstance(message, Params):
            message.values = {redact(name): redact(value) for name, value in message.values.items()}
        elif isinstance(message, Measurements):
            message.metrics = self._with_redacted_names(message.metrics)
            message.intervals = self._with_redacted_names(message.intervals)
        else:
            self._redact_metric_names(message)
        return message

    def _redact_metric_names(self, message: Message) -> None:
        """Hide secrets in the metric names of a report, a log or a checkpoint's unreported metrics, in place."""
        if isinstance(message, Reported):
            message.report.metrics = self._with_redacted_names(message.report.metrics)
        elif isinstance(message, Log):
            message.metrics = self._with_redacted_names(message.metrics)
        elif isinstance(message, LogBatch):
            names = {name for _, metrics, _ in message.logs for name in metrics}
            if any(self._redact_name(name) != name for name in names):
                message.logs = [(step, self._with_redacted_names(metrics), at) for step, metrics, at in message.logs]
        elif isinstance(message, Checkpoint) and message.reader_state.get("unreported"):
            unreported = [
                (step, self._with_redacted_names(metrics)) for step, metrics in message.reader_state["unreported"]
            ]
            message.reader_state = message.reader_state | {"unreported": unreported}

    def _with_redacted_names(self, metrics: dict[str, Value]) -> dict[str, Value]:
        evaluation = self._assignment.task.evaluation
        objectives = evaluation.required if evaluation else self._assignment.judging.objectives
        return {name if name in objectives else self._redact_name(name): value for name, value in metrics.items()}


def _with_log_batches(messages: list[Message]) -> Iterator[Message]:
    """Yield the messages, with each long run of logs as one batch."""
    for kind, group in itertools.groupby(messages, type):
        run = list(group)
        if kind is Log and len(run) >= MIN_LOGS_IN_BATCH:
            logs = cast(list[Log], run)
            yield LogBatch(id=logs[0].id, logs=[(log.step, log.metrics, log.time) for log in logs])
        else:
            yield from run


def build_entry(storage: Storage, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
    """Return the folder of a cache entry, which `build` fills if the entry is missing.

    If the spec has data prepared remotely, `prepare_with` is a list of pip packages, which may be empty. Then `build`
    runs in a Ray task with those packages, and otherwise in this process.
    """
    packages = storage.prepare_with
    if packages is not None and not cache.has(key):
        _build_in_task(storage, key, build, runtime_env={"pip": packages} if packages else {})
    return cache.entry(key, build)


def _build_in_task(
    storage: Storage, key: str, build: Callable[[Path], None], runtime_env: Mapping[str, object]
) -> None:
    """Build a cache entry in another process on this node, where the inputs are and this worker's CPU is idle."""
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    task = ray.remote(num_cpus=0, runtime_env=runtime_env, scheduling_strategy=this_node)(_build_here)
    try:
        ray.get(task.remote(storage.store, storage.cache_folder, key, build))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _build_here(store: str, cache_folder: str | None, key: str, build: Callable[[Path], None]) -> None:
    """Build an entry of a store's cache. This runs as a Ray task."""
    cache = SharedCache(open_files(store, patience=LONGEST_OUTAGE), cache_folder)
    cache.entry(key, build)
