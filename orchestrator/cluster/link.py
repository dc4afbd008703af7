"""A Train worker: it joins its group, and then talks to the driver through the mailbox."""

import contextlib
import dataclasses
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.hooks import sessions
from orchestrator.core.assignment import Assignment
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
    Reported,
    RunWarning,
    SyncRequest,
    WroteOutside,
)
from orchestrator.core.records import Checkpoint, Imported, Log, Params, Warned
from orchestrator.core.redaction import Redactor
from orchestrator.store.backends.files import LONGEST_OUTAGE, open_files
from orchestrator.store.cache import SharedCache
from orchestrator.training.devices import DEVICES
from orchestrator.trial.ranks import Ranks
from orchestrator.trial.reporter import TrialStopped
from orchestrator.worker.output import TrialOutput
from orchestrator.worker.process_group import Member, Peer
from orchestrator.worker.runner import Worker
from orchestrator.worker.stacks import StackFile

FLUSH_EVERY = 0.25
MOST_UNANSWERED = 2000  # logs and reports, after which the trial waits for the driver


def serve(mailbox: Any, group: int, device: str, preload: list[str], launches: bool) -> None:
    # Ray adds the folder of the driver's script, and there our `data` would hide the user's.
    sys.path[:] = [entry for entry in sys.path if not os.path.isfile(os.path.join(entry, "core", "usercode.py"))]
    output, train, runtime = TrialOutput(), ray.train.get_context(), ray.get_runtime_context()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sessions.install()
    rank, size, asked = train.get_world_rank(), train.get_world_size(), DEVICES[device]
    own = [str(item) for item in runtime.get_accelerator_ids().get(asked.resource, [])]

    def join(me: Peer) -> list[Peer]:
        return ray.get(mailbox.join.remote(group, rank, size, runtime.current_actor, me)) or sys.exit()

    stacks = StackFile()
    me = Peer(runtime.get_node_id(), ray.util.get_node_ip_address(), own, stack_file=stacks.path)
    member = Member(rank, size, me, asked, join, launches)
    for module in preload:
        with contextlib.suppress(ImportError):  # the trial will report it
            importlib.import_module(module)
    link = MailboxLink(mailbox, group, member.ranks)
    worker = Worker(member, link, output, stacks)
    link.pulse = worker.pulse
    ready = GroupReady(group, member.kind.name, member.kind.description(), member.kind.has_bf16(), member.nodes)
    while assignment := link.take(ready):
        worker.work(assignment)


def _build_entry(store: str, folder: str | None, key: str, build: Callable[[Path], None]) -> None:
    SharedCache(open_files(store, patience=LONGEST_OUTAGE), folder).entry(key, build)


class MailboxLink:
    """Logs, and reports that need no answer, are sent in batches by a side thread, which also hears of stops."""

    def __init__(self, mailbox: Any, group: int, ranks: Ranks) -> None:
        self._mailbox, self._group, self._ranks = mailbox, group, ranks
        self._lock = threading.Lock()  # held while posting, because calls to an async actor may overtake
        self._notice: Notice | None = None
        self._assignment, self._redact, self._waiting = Assignment(""), Redactor({}), list[Message]()
        self._taken, self._next, self._unanswered = 0, None, 0
        self.pulse: Callable[[], object] = bool
        self._last_pulse, self._posted_at = object(), 0.0
        threading.Thread(target=self._attend, name="link", daemon=True).start()

    def take(self, ready: GroupReady) -> Assignment | None:
        """Waits for the next assignment. None ends the worker."""
        asked = self._next or self._mailbox.take.remote(self._group, self._taken, None if self._taken else ready)
        assignment: Assignment | None = ray.get(asked)
        with self._lock:
            self._taken, self._next, self._waiting = self._taken + 1, None, []
            if assignment:
                self._assignment, self._redact = assignment, Redactor(assignment.environment.secrets)
        return assignment

    def _attend(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            while True:
                heard, published = self._mailbox.listen.remote(self._group, self._notice), 0.0
                while not ray.wait([heard], timeout=FLUSH_EVERY)[0]:
                    self._post(*self._sign_of_life())
                    if time.monotonic() - published > 2:
                        published = time.monotonic()
                        self._ranks.publish_position()
                if not (notice := ray.get(heard)):
                    return
                self._notice = notice

    def _sign_of_life(self) -> list[Alive]:
        if time.monotonic() - self._posted_at < self._assignment.options.pulse_every or not self._taken:
            return []
        before, self._last_pulse = self._last_pulse, self.pulse()
        return [Alive()] * (before != self._last_pulse)

    def _post(self, *messages: Message) -> Any:
        with self._lock:
            if not (batch := [*map(self._clean, (*self._waiting, *messages))]):
                return None
            posted, self._waiting = Posted(self._assignment.attempt_id, batch), []
            self._posted_at, self._unanswered = time.monotonic(), 0 if posted.waits else self._unanswered
            if not isinstance(batch[-1], AttemptEnded):
                return ray.get(self._mailbox.post.remote(self._group, posted))
            self._next = self._mailbox.take.remote(self._group, self._taken, posted)  # one call for both
            return None

    def _clean(self, message: Message) -> Message:
        """The names of the objective and of files stay as they are, since both are looked up by name."""
        if isinstance(message, Warned | RunWarning | Cancelled | Failed):
            return dataclasses.replace(message, text=self._redact(message.text))
        if isinstance(message, AttemptEnded) and message.returned:
            message.returned = self._redact(message.returned)
        if isinstance(message, WroteOutside):
            message.path = self._redact(message.path)
        if isinstance(message, Params):
            message.values = {self._redact(name): self._redact(value) for name, value in message.values.items()}
        if self._redact and isinstance(message, Reported | Log):
            record = message.report if isinstance(message, Reported) else message
            record.metrics = self._renamed(record.metrics)
        if self._redact and isinstance(message, Checkpoint) and (unreported := message.reader_state.get("unreported")):
            message.reader_state = message.reader_state | {"unreported": [(x, self._renamed(y)) for x, y in unreported]}
        return message

    def _renamed(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {
            x if x in self._assignment.judging.objectives else self._redact(x): value for x, value in metrics.items()
        }

    def tell(self, message: Message) -> None:
        if isinstance(message, Reported | Log) or (isinstance(message, Imported) and self._ranks.rank == 0):
            with self._lock:
                self._waiting.append(message)
                self._unanswered += self._ranks.rank == 0
            if self._unanswered >= MOST_UNANSWERED:
                self._post(SyncRequest())
        else:
            self._post(message)

    def ask(self, message: Reported | SyncRequest) -> Answer:
        if not (answer := self._post(message)):
            raise TrialStopped
        return answer

    def _own_notice(self) -> Notice:
        notice = self._notice
        return notice if notice and notice.attempt_id == self._assignment.attempt_id else Notice()

    def notice(self) -> Action:
        return self._own_notice().action

    def forks(self) -> frozenset[int]:
        return self._own_notice().forks

    def build(self, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
        if (packages := self._assignment.storage.prepare_with) is not None and not cache.has(key):
            # This worker's CPU is idle meanwhile, and the inputs are on its node.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            task = ray.remote(num_cpus=0, runtime_env={"pip": packages} if packages else {}, scheduling_strategy=here)
            try:
                ray.get(
                    task(_build_entry).remote(
                        self._assignment.storage.store, self._assignment.storage.cache_folder, key, build
                    )
                )
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
        return cache.entry(key, build)
