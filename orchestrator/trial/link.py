"""A trial's way to the driver."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import Action, Answer, Message, Pacing, Reported
from orchestrator.store.cache import SharedCache


class Link(Protocol):
    """A worker has one, for all its trials."""

    def tell(self, message: Message) -> None:
        """Send without waiting. Messages arrive in order."""

    def ask(self, message: Reported | Pacing) -> Answer:
        """Send a report, and learn what to do and whether its weights are wanted."""

    def notice(self) -> Action:
        """What the driver has asked for between reports. It does not wait."""

    def forks(self) -> frozenset[int]:
        """The steps at which it has been asked to save since it began. It does not wait either."""

    def build(self, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
        """An entry of the shared cache."""


class AttemptLink:
    """The same for one attempt. Once it is closed, nothing sent through it can count for the next trial."""

    def __init__(self, link: Link, trial: str) -> None:
        self._link, self._trial, self._process = link, trial, os.getpid()
        self._lock, self._open = threading.RLock(), True

    def require_open(self) -> None:
        if os.getpid() != self._process:
            raise TrialError("A Trial works only in the process that was given it. Send the values there to report.")
        if not self._open:
            raise TrialError(f"Trial {self._trial} has ended. Use the Trial that the running function was given.")

    def tell(self, message: Message) -> None:
        self.require_open()  # a fork may have copied the lock while it was held
        with self._lock:
            self.require_open()
            self._link.tell(message)

    def ask(self, message: Reported | Pacing) -> Answer:
        with self._lock:
            self.require_open()
            return self._link.ask(message)

    def close(self) -> None:
        with self._lock:
            self._open = False
