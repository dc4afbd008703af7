"""Connects one attempt to the driver and to its other ranks."""

import os
import threading

from orchestrator.core.errors import TrialError
from orchestrator.core.messages import Answer, Message, ReadsSeen, Reported, RunWarning, SyncRequest
from orchestrator.core.reads import Read
from orchestrator.trial.folds import without_folds
from orchestrator.trial.inputs import InputGuard
from orchestrator.trial.link import Link
from orchestrator.trial.ranks import Ranks


class Channel:
    """One attempt's use of the worker's link. Once it is closed, nothing sent through it can count for the next trial.

    Attributes:
        link: The worker's own link, for what must still arrive after the trial's code has ended.
        inputs: Checked before anything is sent that a result could rest on. The worker sets it before the recipe runs.
    """

    def __init__(self, trial_id: str, link: Link, ranks: Ranks) -> None:
        self.trial_id = trial_id
        self.link = link
        self.ranks = ranks
        self.inputs = InputGuard()
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._is_open = True

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that speaks for the group."""
        return self.ranks.rank == 0

    def require_open(self) -> None:
        """Raise TrialError if the trial has ended, or if this is another process than the one that was given it."""
        if os.getpid() != self._process_id:
            raise TrialError("A Trial works only in the process that was given it. Send the values there to report.")
        if not self._is_open:
            raise TrialError(f"Trial {self.trial_id} has ended. Use the Trial that the running function was given.")

    def tell(self, message: Message) -> None:
        """Send a message to the driver without waiting, from whichever rank this is."""
        self.require_open()  # before the lock too, since a fork may have copied it while it was held
        with self._lock:
            self.require_open()
            self.link.tell(message)

    def tell_from_rank_zero(self, message: Message) -> None:
        """Send a message to the driver if this is rank 0, and do nothing on the other ranks."""
        if self.is_rank_zero:
            self.tell(message)

    def ask(self, message: Reported | SyncRequest) -> Answer:
        """Send a message to the driver, and wait for its answer."""
        with self._lock:
            self.require_open()
            return self.link.ask(message)

    def verify_inputs(self) -> None:
        """Raise InputChanged if an input file has changed, and tell the driver what the trial has read."""
        self.inputs.check()
        recording = self.inputs.recording
        for message in self._news(recording.news() if recording else []):
            self.tell(message)

    def close(self) -> None:
        """Refuse all further messages, and tell the driver of the last things that the trial read."""
        with self._lock:
            self._is_open = False
        recording = self.inputs.recording
        for message in self._news(recording.finish() if recording else []):
            self.link.tell(message)

    def _news(self, reads: list[Read]) -> list[Message]:
        """Return the messages about these reads, and about the files that were edited since the last call."""
        reads = without_folds(reads)
        messages: list[Message] = [ReadsSeen(reads)] if reads else []
        while self.inputs.reads.edited:
            path = self.inputs.reads.edited.pop()
            messages.append(RunWarning(f"{path} has been edited. This run goes on with the copy from its start."))
        return messages
