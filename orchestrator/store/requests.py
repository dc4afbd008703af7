"""Carries other commands' requests to a running driver. They go through the store, so they reach any machine."""

import json
import time
import uuid
from typing import Any

from orchestrator.core.errors import SweepError
from orchestrator.store.sweeps import SweepStore

# A request's name is STOP, or begins with UPDATE, or is the id of a trial to cancel.
STOP = "stop"
UPDATE = "update-"
REPLY_TIMEOUT = 600.0  # seconds. It is long, since a driver reads its requests only once its cluster is up
POLL_INTERVAL = 0.2


class Requests:
    """The requests to one driver, and its replies. `epoch` is the number of that driver's claim on the sweep."""

    def __init__(self, store: SweepStore, epoch: int) -> None:
        self.store = store
        self.files = store.files
        self.epoch = epoch
        self._request_folder = f"{store.name}/requests/{epoch}"
        self._reply_folder = f"{store.name}/requests/replies"

    def send(self, name: str, content: bytes = b"") -> None:
        """Leave a request for the driver, without waiting for it."""
        self.files.write(f"{self._request_folder}/{name}", content)

    def names(self) -> list[str]:
        """Return the names of all requests. The updates among them are in the order in which they were sent."""
        return sorted(self.files.list(self._request_folder))

    def content(self, name: str) -> bytes | None:
        """Return what was sent with a request, or None if it has been withdrawn."""
        return self.files.read(f"{self._request_folder}/{name}")

    def reply(self, name: str, answer: dict[str, Any]) -> None:
        """Store the driver's answer to a request."""
        self.files.write(f"{self._reply_folder}/{name}", json.dumps(answer).encode())

    def update(self, edit: bytes) -> dict[str, Any]:
        """Send an edited spec, wait for the driver's answer, and return that. Raise SweepError if none comes.

        The request and the reply are removed from the store either way.
        """
        name = f"{UPDATE}{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        deadline = time.monotonic() + REPLY_TIMEOUT
        self.send(name, edit)
        try:
            return self._wait_for_reply(name, deadline)
        finally:
            self.files.remove([f"{self._request_folder}/{name}", f"{self._reply_folder}/{name}"])

    def _wait_for_reply(self, name: str, deadline: float) -> dict[str, Any]:
        while time.monotonic() < deadline:
            # The holder is read first, so that a driver which answers and then ends is not taken for a silent one.
            holder = self.store.holder()
            answer = self.files.read(f"{self._reply_folder}/{name}")
            if answer:
                return dict(json.loads(answer))
            if not holder or holder["epoch"] != self.epoch:
                raise SweepError(f"{self.store.name} ended before it took the update. `sweep run` takes it too.")
            time.sleep(POLL_INTERVAL)
        raise SweepError(f"{self.store.name} has not answered for {REPLY_TIMEOUT:g} s, so the update is withdrawn.")
