"""A worker's way to the driver."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from orchestrator.core.redaction import Redactor
from orchestrator.engine.assignment import Assignment
from orchestrator.engine.cluster import on_node
from orchestrator.store.cache import SharedCache
from orchestrator.store.files import open_files
from orchestrator.trial import Action, Event, TrialStopped
from orchestrator.trial.ranks import Ranks

FLUSH_EVERY = 0.25
CAN_WAIT = ("log", "report")


def _build_entry(store: str, folder: str | None, key: str, build: Callable[[Path], None]) -> None:
    SharedCache(open_files(store), folder).entry(key, build)


class MailboxLink:
    """Logs are sent in batches by a side thread, which also hears of stops."""

    assignment: Assignment
    cache: SharedCache

    def __init__(self, mailbox: Any, number: int, ranks: Ranks) -> None:
        self._mailbox, self._number, self._ranks = mailbox, number, ranks
        self._lock = threading.Lock()  # held while posting, because calls to an async actor may overtake
        self._waiting: list[Event] = []
        self._notice: Any = None
        self._redact = Redactor({})
        threading.Thread(target=self._attend, name="link", daemon=True).start()

    def begin(self, assignment: Assignment, cache: SharedCache, redact: Redactor) -> None:
        with self._lock:
            self.assignment, self.cache, self._redact, self._waiting = assignment, cache, redact, []

    def _attend(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            while self._notice != "closed":
                heard = self._mailbox.listen.remote(self._number, self._notice)
                published = 0.0
                while not ray.wait([heard], timeout=FLUSH_EVERY)[0]:
                    self._post()
                    if time.monotonic() - published > 2:
                        published = time.monotonic()
                        self._ranks.publish_position()
                self._notice = ray.get(heard)

    def _post(self, *events: Event) -> Any:
        with self._lock:
            batch, self._waiting = [*self._waiting, *events], []
            if batch:
                return ray.get(
                    self._mailbox.post.remote(self._number, self.assignment.ticket, [*map(self._clean, batch)])
                )
        return None

    def _clean(self, event: Event) -> Event:
        """The names of the objective and of files stay as they are, since both are looked up by name."""
        cleaned = {**event, "text": self._redact(event["text"])} if "text" in event else dict(event)
        if "metrics" in event and self._redact:
            exempt = self.assignment.brief.objectives
            cleaned["metrics"] = {x if x in exempt else self._redact(x): value for x, value in event["metrics"].items()}
        return cleaned

    def tell(self, event: Event) -> None:
        if event["kind"] in CAN_WAIT:
            with self._lock:
                self._waiting.append(event)
        else:
            self._post(event)

    def ask(self, event: Event) -> tuple[Action, bool]:
        answer = self._post({**event, "asks": True})
        if answer is None:
            raise TrialStopped
        return Action(answer[0]), answer[1]

    def notice(self) -> Action:
        notice = self._notice
        return Action(notice[1]) if notice and notice[0] == self.assignment.ticket else Action.CONTINUE

    def build(self, key: str, build: Callable[[Path], None]) -> Path:
        options = self.assignment.cache
        if options.prepare_remotely and not self.cache.has(key):
            task = ray.remote(
                num_cpus=0,  # this worker's CPU is idle meanwhile
                runtime_env={"pip": options.packages} if options.packages else {},
                scheduling_strategy=on_node(ray.get_runtime_context().get_node_id()),  # the inputs are here
            )(_build_entry)
            try:
                ray.get(task.remote(self.assignment.store, options.folder, key, build))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
        return self.cache.entry(key, build)
