"""What other commands ask of a running driver. It goes through the store, so it reaches a job or another machine."""

import json
import time
import uuid
from typing import Any

from orchestrator.core.errors import SweepError
from orchestrator.store.sweeps import SweepStore

STOP, UPDATE = "stop", "update-"  # any other name is the id of a trial to cancel
PATIENCE = 600.0  # seconds, since a driver reads its requests only once its cluster is up


class Requests:
    """Those for the driver that holds the claim of this epoch."""

    def __init__(self, store: SweepStore, epoch: int) -> None:
        self.store, self.files, self.epoch = store, store.files, epoch
        self._folder, self._replies = f"{store.name}/requests/{epoch}", f"{store.name}/requests/replies"

    def send(self, name: str, content: bytes = b"") -> None:
        self.files.write(f"{self._folder}/{name}", content)

    def names(self) -> list[str]:
        """Updates come in the order in which they were sent."""
        return sorted(self.files.list(self._folder))

    def content(self, name: str) -> bytes | None:
        return self.files.read(f"{self._folder}/{name}")

    def reply(self, name: str, answer: dict[str, Any]) -> None:
        self.files.write(f"{self._replies}/{name}", json.dumps(answer).encode())

    def update(self, edit: bytes) -> dict[str, Any]:
        """Waits for the driver's answer."""
        name, deadline = f"{UPDATE}{time.time_ns()}-{uuid.uuid4().hex[:8]}", time.monotonic() + PATIENCE
        self.send(name, edit)
        try:
            while time.monotonic() < deadline:
                held = (self.store.holder() or {}).get("epoch") == self.epoch
                if answer := self.files.read(f"{self._replies}/{name}"):
                    return dict(json.loads(answer))
                if not held:
                    raise SweepError(f"{self.store.name} ended before it took the update. `sweep run` takes it too.")
                time.sleep(0.2)
            raise SweepError(f"{self.store.name} has not answered for {PATIENCE:g} s, so the update is withdrawn.")
        finally:
            self.files.remove([f"{self._folder}/{name}", f"{self._replies}/{name}"])
