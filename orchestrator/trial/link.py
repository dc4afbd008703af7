"""Defines a worker's way to the driver."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from orchestrator.core.messages import Action, Answer, Message, Reported, SyncRequest
from orchestrator.store.cache import SharedCache


class Link(Protocol):
    """A worker has one link, which serves all its trials in turn."""

    def tell(self, message: Message) -> None:
        """Send a message without waiting. Messages arrive in order."""

    def ask(self, message: Reported | SyncRequest) -> Answer:
        """Send a message, and wait to learn what to do and whether a report's weights are wanted."""

    def notice(self) -> Action:
        """Return what the driver has asked for between reports, without waiting."""

    def forks(self) -> frozenset[int]:
        """Return the steps at which the driver has asked this attempt to save for other trials, without waiting."""

    def lent_cores(self) -> int:
        """Return how many cores of idle slots the attempt may use for now, without waiting."""

    def build(self, cache: SharedCache, key: str, build: Callable[[Path], None]) -> Path:
        """Return the folder of an entry of the shared cache, which `build` fills if it does not exist yet."""
